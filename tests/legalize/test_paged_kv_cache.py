"""TVM's own paged KV-cache kernels, with a cache in e4m3."""

import numpy as np
from tvm.relax.frontend.nn.llm import _decode_kernels

import tvm_fp8
from tests.support.narrow_floats import CPU, E4M3, NATIVE, backends, poisoned, wide

KV_HEADS, HEADS, D, PAGE, KEYS = 1, 2, 64, 16, 21


def decode(target):
    if target.kind.name == "llvm":
        return _decode_kernels._attention_decode_cpu(KV_HEADS, HEADS, D, E4M3, False, {})
    return _decode_kernels._attention_decode(KV_HEADS, HEADS, D, E4M3, False, {}, target)


@backends(CPU, NATIVE)
def test_decode(backend):
    random = np.random.default_rng(0)
    q = random.standard_normal((1, HEADS, D)).astype(E4M3)
    pages = random.standard_normal((3, 2, KV_HEADS, PAGE, D)).astype(E4M3)
    tables = [np.array(x, "int32") for x in ([0, 2], [2, 0], [KEYS - PAGE], [0], [KEYS - 1])]
    tensors = [
        *map(backend.tensor, (q, pages, *tables, poisoned(q.shape, E4M3), poisoned((1, HEADS), "float32")))
    ]
    backend.compile(decode(backend.target))(*tensors, 0, 1.0, 1e4, D**-0.5)
    k, v = (wide(pages[[2, 0], side]).reshape(-1, D)[:KEYS] for side in range(2))
    weights = np.exp(wide(q) @ k.T * D**-0.5)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(wide(tensors[-2].numpy()), expected, rtol=2**-4, atol=2**-9)


def test_decode_assembles_with_its_rotary_embedding():
    assert "cvt.rn.satfinite.e4m3x2" in tvm_fp8.assembly(decode(tvm_fp8.target("sm_90a")), "sm_90a")
