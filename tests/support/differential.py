"""Compares what `compile` makes of a random program with NumPy's evaluation of it."""

import tvm

import tvm_fp8
from tests.support import random_relax, random_tir

FAMILIES = ("sm_90a", "sm_89", "sm_100a", "gfx1201")
RELAX_EVERY = 5  # seeds


def program(seed):
    return (random_tir if seed % RELAX_EVERY else random_relax).Program(seed)


def run(seed, device="cpu"):
    drawn = program(seed)
    drawn.check(tvm_fp8.compile(drawn.module(), "llvm" if device == "cpu" else None), tvm.device(device))


def assemble(seed, target):
    return tvm_fp8.assembly(program(seed).module(), target)
