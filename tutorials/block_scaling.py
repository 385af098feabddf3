"""Block scaling, three times over: what `quantize` makes, `gemm` on it, and the same GEMM written by you.

It runs on an NVIDIA GPU if there is one, else on the CPU.
"""

import numpy as np
import tvm
from tvm.script import tirx as T

import tvm_fp8

M, N, K, BLOCK = 200, 384, 1040, 128  # K ends in a partial block
K_BLOCKS = -(-K // BLOCK)

target = tvm_fp8.target()
device = tvm.device("cuda" if target.kind.name == "cuda" else "cpu")
random = np.random.default_rng(0)
x = random.standard_normal((M, K), np.float32)
weight = random.standard_normal((N, K), np.float32)
x[:, 5] *= 1e5  # one feature is an outlier


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


# 1. A scale maps the largest value that it covers to 448. An outlier pushes all that shares its scale towards
# e4m3's smallest value, 2^-9. With a scale for every 128 elements, it harms only its own block.
errors = {}
for block in (None, (1, -1), (1, BLOCK)):
    q, scale = tvm_fp8.quantize(tvm.runtime.tensor(x, device), block=block)
    errors[block] = distance(tvm_fp8.dequantize(q, scale).numpy()[:, BLOCK:], x[:, BLOCK:])
    print(
        f"block {block!s:<9} scales {tuple(scale.shape)!s:<9} error in the other blocks {errors[block]:.3f}"
    )
assert errors[1, BLOCK] < 0.03 < errors[None]

# 2. DeepSeek-V3's recipe: 1x128 blocks for activations, and 128x128 for weights. `gemm` reads that off the
# scales' shapes. Tensor cores sum one block of K, and the sum is scaled as it moves to float32.
a, scale_a = tvm_fp8.quantize(tvm.runtime.tensor(x, device), block=(1, BLOCK))
b, scale_b = tvm_fp8.quantize(tvm.runtime.tensor(weight, device), block=(BLOCK, BLOCK))
wide_a, wide_b = (
    tvm_fp8.dequantize(*pair).numpy().astype("float64") for pair in ((a, scale_a), (b, scale_b))
)
exact = wide_a @ wide_b.T
error = distance(tvm_fp8.gemm(a, b, scale_a, scale_b, out_dtype="float32").numpy(), exact)
print(f"gemm: {error:.1e} from the exact product of the quantized values")
assert error < 1e-3


# 3. Your own layer, spelled as one thinks of it: dequantize, multiply, and apply a ReLU.
@T.prim_func(s_tir=True)
def layer(
    a: T.Buffer((M, K), "float8_e4m3fn"),
    b: T.Buffer((N, K), "float8_e4m3fn"),
    scale_a: T.Buffer((M, K_BLOCKS), "float32"),
    scale_b: T.Buffer((N // BLOCK, K_BLOCKS), "float32"),
    out: T.Buffer((M, N), "float32"),
):
    total = T.sblock_alloc_buffer((M, N), "float32")
    for i, j, k in T.grid(M, N, K):
        with T.sblock("sum"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                total[vi, vj] = T.float32(0)
            left: T.let = T.Cast("float32", a[vi, vk]) * scale_a[vi, vk // BLOCK]
            right: T.let = T.Cast("float32", b[vj, vk]) * scale_b[vj // BLOCK, vk // BLOCK]
            total[vi, vj] += left * right
    for i, j in T.grid(M, N):
        with T.sblock("relu"):
            vi, vj = T.axis.remap("SS", [i, j])
            out[vi, vj] = T.max(total[vi, vj], T.float32(0))


# No tensor core can scale each term. `compile` sees that the scales change only every 128 of K, and rewrites
# the sum into the two stages that `gemm` has. docs/spellings.md lists what else it sees through.
out = tvm.runtime.tensor(np.full((M, N), np.nan, np.float32), device)
tvm_fp8.compile(layer, target)["layer"](a, b, scale_a, scale_b, out)
error = distance(out.numpy(), np.maximum(exact, 0))
print(f"your layer on {target.kind.name}: {error:.1e}")
assert error < 1e-3

ptx = tvm_fp8.assembly(layer, "sm_90a")
print("on Hopper it uses", next(word for word in ptx.split() if word.startswith("wgmma.mma_async")))
