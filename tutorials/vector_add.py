"""One FP8 vector add in TVMScript, compiled natively and legalized. It needs no GPU."""

import re
from collections import Counter

import ml_dtypes
import numpy as np
import tvm
from tvm.script import tirx as T

import tvm_fp8
from tvm_fp8.legalize import ComputeLegalize, forced

N = 256 * 256


# The definition has no schedule: `compile` gives it one, with 16 elements a thread.
@T.prim_func(s_tir=True)
def add(
    A: T.Buffer((N,), "float8_e4m3fn"), B: T.Buffer((N,), "float8_e4m3fn"), C: T.Buffer((N,), "float8_e4m3fn")
):
    for i in range(N):
        with T.sblock("C"):
            v = T.axis.spatial(N, i)
            C[v] = A[v] + B[v]


# An FP8 sum is the exact sum, rounded once. Compute legalization spells that out as wide arithmetic between
# casts. The `reinterpret`s change nothing: they keep TVM's simplifier from folding a rounding away.
print(ComputeLegalize()(tvm.IRModule({"add": add}))["add"].script())

# The target decides what becomes of the casts. sm_89 and gfx1201 have instructions that convert pairs of
# values. sm_80 has none, so storage legalization emits integer arithmetic. `forced` asks for that anywhere.
targets = {"sm_89": "sm_89", "gfx1201": "gfx1201", "sm_80": "sm_80", "sm_89, forced": forced("sm_89")}
for name, target in targets.items():
    native = re.findall(r"cvt\S*e4m3x2\S*|v_cvt_pk_\w*fp8\w*", tvm_fp8.assembly(add, target))
    print(f"{name:14} {dict(Counter(native)) or 'no FP8 instruction'}")


# The same sum as a CUDA programmer would write it: four values a thread, added as halves.
@T.prim_func(s_tir=True)
def add_by_fours(
    A: T.Buffer((N,), "float8_e4m3fn"), B: T.Buffer((N,), "float8_e4m3fn"), C: T.Buffer((N,), "float8_e4m3fn")
):
    for block in T.thread_binding(N // 256, "blockIdx.x"):
        for thread in T.thread_binding(64, "threadIdx.x"):
            for lane in T.vectorized(4):
                with T.sblock("C"):
                    v = T.axis.spatial(N, block * 256 + thread * 4 + lane)
                    C[v] = T.Cast("float8_e4m3fn", T.Cast("float16", A[v]) + T.Cast("float16", B[v]))


def kernel(target):
    source = tvm_fp8.compile(add_by_fours, target).mod.imports[0].inspect_source("cuda")
    return source[source.rindex("__global__") :].strip().splitlines()


# With the instructions, the source has CUDA's own vector types. Without them it has words, shifts and masks.
native, legalized = kernel("sm_89"), kernel(forced("sm_89"))
print("\nnative:", *native, sep="\n")
print("\nlegalized:", *legalized[:16], f"  // and {len(legalized) - 16} more lines\n", sep="\n")
assert "__nv_fp8x4_e4m3" in "".join(native) and "fp8" not in "".join(legalized)

# Every pair of codes, against the rule in docs/numerics.md.
codes = np.arange(256, dtype="uint8").view(ml_dtypes.float8_e4m3fn)
a, b = np.repeat(codes, 256), np.tile(codes, 256)
expected = np.clip(a.astype("float32") + b.astype("float32"), -448, 448).astype(ml_dtypes.float8_e4m3fn)

local = tvm_fp8.target()  # the GPU if there is one, else the CPU
device = tvm.cuda() if local.kind.name == "cuda" else tvm.cpu()
runs = [(add, local), (add, forced(local))] + ([(add_by_fours, local)] if local.kind.name == "cuda" else [])
results = []
for func, target in runs:
    c = tvm.runtime.empty((N,), "float8_e4m3fn", device)
    tvm_fp8.compile(func, target)(tvm.runtime.tensor(a, device), tvm.runtime.tensor(b, device), c)
    np.testing.assert_array_equal(c.numpy().astype("float32"), expected.astype("float32"))
    results.append(c.numpy().tobytes())
assert len(set(results)) == 1
print(f"all {N} sums are right on {device}, with the same bits when legalization is forced")
