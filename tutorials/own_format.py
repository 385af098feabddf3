"""A weight format of your own: NF4, decoded by a table. It needs the `cuda` extra, but no GPU."""

import re

import numpy as np
import tvm
from tvm import te, tirx

import tvm_fp8

M, N, K, GROUP = 16, 256, 512, 64
NEGATIVE = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911]  # QLoRA's values, to four places
NF4 = np.array([*NEGATIVE, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1], "float32")

# The decode is one elementwise stage. A word holds eight codes, and 64 values share a scale.
x, table = te.placeholder((M, K), "bfloat16", "x"), te.placeholder((16,), "float32", "table")
words, scale = te.placeholder((N, K // 8), "uint32", "words"), te.placeholder((N, K // GROUP), name="scale")


def decode(j, k):
    code = words[j, k // 8] >> (k % 8 * 4).astype("uint32") & tirx.const(15, "uint32")
    return (table[code] * scale[j, k // GROUP]).astype("bfloat16")


w, k = te.compute((N, K), decode, "w"), te.reduce_axis((0, K), "k")
y = te.compute((M, N), lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k), "y")
func = te.create_prim_func([x, words, scale, table, y])
ptx = tvm_fp8.assembly(func, "sm_90a")
print(f"On Hopper it is {ptx.count('.entry')} kernel, with", re.search(r"wgmma\.mma_async\S+", ptx)[0])

random, device = np.random.default_rng(0), tvm.cuda() if tvm.cuda().exist else tvm.cpu()
codes, scales = random.integers(0, 16, (N, K), "uint8"), random.random((N, K // GROUP), "float32")
a, packed = (
    random.standard_normal((M, K)).astype("bfloat16"),
    (codes[:, ::2] | codes[:, 1::2] << 4).view("u4"),
)
arrays = [tvm.runtime.tensor(v, device) for v in (a, packed, scales, NF4, np.zeros((M, N), "float32"))]
tvm_fp8.compile(func)(*arrays)
weight = (NF4[codes] * scales.repeat(GROUP, 1)).astype("bfloat16").astype("float64")
np.testing.assert_allclose(arrays[-1].numpy(), a.astype("float64") @ weight.T, atol=1e-3)
