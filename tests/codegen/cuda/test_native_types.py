"""Kernels that only convert and compute have CUDA's own FP8 types. The others do without the header."""

import re

import numpy as np
import pytest
from tvm import tirx
from tvm.script import tirx as T

import tvm_fp8
from tests.support.narrow_floats import (
    E4M3,
    E5M2,
    LANES,
    assert_same,
    codes,
    elementwise,
    narrowed,
    on_gpu,
    with_lanes,
)
from tvm_fp8 import tir
from tvm_fp8.codegen.build import build
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.legalize import forced

HALF = "float16"


def in_halves(dtype):
    return lambda a, b: (a.astype(HALF) * b.astype(HALF) + a.astype(HALF)).astype(dtype)


def built(func, target="sm_90a"):
    target = tvm_fp8.target(target)
    result = build(tir.scheduled(func, target), target)
    return result.source[result.source.rindex("__global__") :], result


@pytest.mark.parametrize(
    ("dtype", "lanes", "size", "names"),
    [
        (E4M3, 1, 1024, ["__nv_fp8_e4m3"]),
        (E5M2, 2, 1024, ["__nv_fp8x2_e5m2", "half2"]),
        (E4M3, 4, 1001, ["__nv_fp8x4_e4m3", "half4"]),
        (E5M2, 16, 1024, ["__nv_fp8x4_e5m2", "half4", "uint4"]),
    ],
)
def test_the_kernel_names_them_and_computes_in_pairs(dtype, lanes, size, names):
    kernel, result = built(with_lanes(elementwise([in_halves(dtype)], [dtype] * 2, size), lanes, True))
    assert [name for name in names if name not in kernel] == []
    assert len(re.findall(r"(add|mul)\.rn\.f16x2", result.binary.ptx)) == lanes // 2 * 2


def test_buffers_of_vectors():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((64,), "float8_e4m3fnx4"), B: T.Buffer((64,), "float32x4")):
        for thread in T.thread_binding(64, "threadIdx.x"):
            B[thread] = T.Cast("float32x4", A[thread])

    assert "__nv_fp8x4_e4m3* __restrict__ A" in built(main)[0]


@pytest.mark.parametrize(
    ("func", "target"),
    [
        (gemm_func(GemmSpec(256, 256, m=128, out_dtype=E4M3)), "sm_90a"),
        (gemm_func(GemmSpec(256, 256, m=128)), "sm_89"),
        (elementwise([in_halves(E4M3)], [E4M3] * 2, 1024), forced("sm_90a")),
        (elementwise([lambda a, b: tirx.max(a, b)], [E4M3] * 2, 1024), "sm_90a"),
    ],
    ids=["wgmma", "mma.sync", "forced", "select"],
)
def test_other_kernels_have_no_header(func, target):
    assert "cuda_fp8.h" not in built(func, target)[1].source


@on_gpu
@pytest.mark.parametrize("lanes", LANES[1:])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_pair_of_codes(backend, dtype, lanes):
    a, b = np.repeat(codes(dtype), 256), np.tile(codes(dtype), 256)
    operations = [in_halves(dtype), lambda a, b: a - b.source[77], lambda a, b: a.astype("bfloat16")]
    fused, difference, widened = backend.map(operations, a, b, lanes=lanes)
    with np.errstate(all="ignore"):
        x, y = a.astype(HALF), b.astype(HALF)
        assert_same(difference, narrowed(x.astype("float64") - y[77], dtype))
        assert_same(widened, a.astype("float32").astype("bfloat16"))
        if backend.name == "native":  # elsewhere ptxas may fuse the product and the sum
            assert_same(fused, narrowed(x * y + x, dtype))
