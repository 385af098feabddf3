"""Why ops/cache.py declares the alignment of a CPU kernel's arguments again."""

import re

import tvm
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def double(x: T.Buffer((16,), "float32")):
    for i in T.vectorized(16):
        x[i] = x[i] * 2


def test_loads_assume_64_bytes_and_nothing_checks_the_pointer():
    source = tvm.compile(double, "llvm").mod.inspect_source("ll")
    assert re.search(r"load <16 x float>, .* align 64", source)
    assert "Misaligned" not in source
