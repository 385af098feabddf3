"""Replays a chain of small GEMMs as a CUDA graph, with no torch. On the CPU the wrapper just calls it."""

import numpy as np
import tvm

import tvm_fp8
from tvm_fp8 import graph

E4M3, WIDTH, LENGTH = "float8_e4m3fn", 128, 8
on_gpu = tvm_fp8.target().kind.name == "cuda"
device = tvm.cuda() if on_gpu else tvm.cpu()

rng = np.random.default_rng(0)
weight = tvm.runtime.tensor(np.roll(np.eye(WIDTH), 1, axis=0).astype(E4M3), device)  # rolls the columns
x = tvm.runtime.empty((16, WIDTH), E4M3, device)


def chain(y):
    for _ in range(LENGTH):
        y = tvm_fp8.gemm(y, weight, out_dtype=E4M3)
    return y


def check(run):
    """New values go into the same tensor, since a graph holds addresses."""
    values = rng.integers(-8, 9, x.shape)
    x.copyfrom(values.astype(E4M3))
    assert np.array_equal(run().numpy().astype("float32"), np.roll(values, LENGTH, axis=1))


# The wrapper makes two calls directly, captures the third, and replays the rest.
fast = graph.cached(chain)
for _ in range(6):
    check(lambda: fast(x))
print(f"calls on {device}:", dict(fast.counts))

# The same by hand.
if on_gpu:
    with graph.capture() as captured:
        result = chain(x)
    with captured.instantiate() as executable:
        check(lambda: executable.launch() or result)
    print("a captured graph gives the same")
