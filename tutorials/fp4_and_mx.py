"""FP4 and the MX formats: what they cost in accuracy, and what they compile to.

It runs on the CPU. The last part needs the `cuda` extra, but no GPU.
"""

import re

import numpy as np
from tvm import te

import tvm_fp8

FP8, FP6, FP4 = "float8_e4m3fn", "float6_e2m3fn", "float4_e2m1fn"
M, N, K = 64, 256, 512
random = np.random.default_rng(0)
x = random.standard_normal((M, K), np.float32)
weight = random.standard_t(2, (N, K)).astype("float32")  # with outliers, as real weights have
expected = x @ weight.T


def error(x_dtype, weight_dtype, block):
    a, scale_a = tvm_fp8.quantize(x, x_dtype, block)
    b, scale_b = tvm_fp8.quantize(weight, weight_dtype, block)
    got = tvm_fp8.gemm(a, b, scale_a, scale_b, out_dtype="float32")
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


# 1. FP4 has eight magnitudes, so under one scale an outlier flushes most weights to zero. MX gives every 32
# values a power of two of their own, for a quarter of a bit each. The two operands may differ in format.
MX = (1, 32)
errors = {
    "FP4, one scale": error(FP4, FP4, None),
    "MXFP4": error(FP4, FP4, MX),
    "MXFP8 by MXFP4": error(FP8, FP4, MX),
    "MXFP6": error(FP6, FP6, MX),
    "MXFP8": error(FP8, FP8, MX),
}
for name, value in errors.items():
    print(f"{name:<15} error {value:.3f}")
assert errors["MXFP8"] < errors["MXFP4"] < errors["FP4, one scale"] / 2

# 2. The same product in TIR, written as its definition reads.
a, b = te.placeholder((M, K), FP4, "a"), te.placeholder((N, K), FP4, "b")
scale_a, scale_b = (te.placeholder((rows, K // 32), "float8_e8m0fnu") for rows in (M, N))
k = te.reduce_axis((0, K), "k")


def scaled(q, scale, row):
    return q[row, k].astype("float32") * scale[row, k // 32].astype("float32")


out = te.compute((M, N), lambda i, j: te.sum(scaled(a, scale_a, i) * scaled(b, scale_b, j), k), "out")
func = te.create_prim_func([a, b, scale_a, scale_b, out])

# 3. The tensor cores of a B200 or an RTX 5090 apply the scales themselves. An H100 decodes the values first.
for target in ("sm_100a", "sm_120a", "sm_90a"):
    try:
        ptx = tvm_fp8.assembly(func, target)
    except tvm_fp8.Error as problem:
        if "`cuda` extra" not in str(problem):
            raise
        print(problem)
        break
    print(f"{target:<8}", re.search(r"(tcgen05\.mma|mma\.sync|wgmma\.mma_async)\S+", ptx)[0])
