"""From float weights to FP8 GEMMs on arrays: scales, a mixture of experts, and what a call costs.

It runs on the GPU if torch has one, else on the CPU with NumPy. The calls are the same.
"""

import importlib.util
import time

import numpy as np

import tvm_fp8

M, N, K = 64, 1024, 1024
random = np.random.default_rng(0)

on_gpu = False
if importlib.util.find_spec("torch"):
    import torch

    on_gpu = torch.cuda.is_available()


def to_device(x):
    return torch.from_numpy(x).cuda() if on_gpu else x


def error(got, expected):
    got = got.float().cpu().numpy() if on_gpu else got.astype("float32")
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


# 1. A linear layer. `quantize` gives FP8 values and their scales, and a scale's shape tells `gemm` what it
# covers. FP8 has its own exponent, so on tame data one scale does as well as many. Finer scales pay off when
# magnitudes differ by more than e4m3's range: here one block of features is huge, and has no weight.
x = random.standard_normal((M, K), np.float32)
weight = random.standard_normal((N, K), np.float32)
x[:, :128] *= 1e5
weight[:, :128] = 0
expected = x @ weight.T

errors = {}
for name, x_block, weight_block in (
    ("tensor", None, None),
    ("row", (1, -1), (1, -1)),
    ("block", (1, 128), (128, 128)),
):
    a, scale_a = tvm_fp8.quantize(to_device(x), block=x_block)
    b, scale_b = tvm_fp8.quantize(to_device(weight), block=weight_block)
    errors[name] = error(tvm_fp8.gemm(a, b, scale_a, scale_b), expected)
    print(f"{name:<6} scales {tuple(scale_a.shape)} and {tuple(scale_b.shape)}: error {errors[name]:.3f}")
assert errors["block"] < 0.05 < errors["tensor"]

# 2. A mixture of experts: rows sorted by expert, and the row where each expert starts. The second has none.
experts = random.standard_normal((3, N, K), np.float32)
tokens = random.standard_normal((M, K), np.float32)
offsets = np.int32([0, 50, 50, M])
a, scale_a = tvm_fp8.quantize(to_device(tokens), block=(1, 128))
stack, scale_stack = tvm_fp8.quantize(to_device(experts), block=(128, 128))
out = tvm_fp8.grouped_gemm(a, stack, scale_a, scale_stack, offsets=to_device(offsets))
grouped_error = error(out, np.concatenate([tokens[:50] @ experts[0].T, tokens[50:] @ experts[2].T]))
print(f"experts: error {grouped_error:.3f}")
assert grouped_error < 0.05

# 3. What a call costs the host. The first call of a kind compiles a kernel, or reads it from disk: run this
# script twice. A server calls `tvm_fp8.warm(tvm_fp8.gemm, a, b, ...)` as it starts, and no M compiles later.
start = time.perf_counter()
tvm_fp8.gemm(a, b, scale_a, scale_b, out_dtype="float16")
first = time.perf_counter()
for _ in range(100):
    tvm_fp8.gemm(a, b, scale_a, scale_b, out_dtype="float16")
later = (time.perf_counter() - first) / 100
print(f"first call {first - start:.2f} s, later calls {later * 1e6:.0f} µs", "to queue" * on_gpu)
