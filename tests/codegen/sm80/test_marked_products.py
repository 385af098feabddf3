"""Kernels that mark their products, on GPUs without wgmma. To run, their code is assembled for this card."""

import re

import numpy as np
import pytest
from tvm.script import tirx as T

import tvm_fp8
from tests.support import attention_cases, warp_kernels
from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, product
from tests.support.places import Place
from tvm_fp8 import tir
from tvm_fp8.codegen.cuda import nvrtc
from tvm_fp8.hardware import targets
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.attention.kernel import attention_func
from tvm_fp8.kernels.attention.spec import AttentionSpec, Tiling
from tvm_fp8.runtime import cache
from tvm_fp8.schedule.attention import tiling

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ON_GPU = [
    pytest.param("sm_80", marks=pytest.mark.gpu(Feature.MMA_SYNC)),
    pytest.param("sm_89", marks=pytest.mark.gpu(Feature.MMA_FP8)),
    pytest.param("sm_120", marks=pytest.mark.gpu(Feature.TMA)),
]
# For each architecture: its MMA's shape and types, and what fills shared memory.
USES = {
    "sm_80": ("m16n8k16.row.col.f32.f16.f16.f32", "cg"),
    "sm_86": ("m16n8k16.row.col.f32.f16.f16.f32", "cg"),
    "sm_89": ("m16n8k32.row.col.f32.e4m3.e4m3.f32", "cg"),
    "sm_100a": ("m16n8k32.row.col.f32.e4m3.e4m3.f32", "bulk"),
    "sm_120a": ("m16n8k32.row.col.f32.e4m3.e4m3.f32", "bulk"),
}


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Makes the operations lower for another architecture."""

    def to_be(arch):
        local, compile_source = targets.architecture(targets.local_gpu()).name, nvrtc.compile_source
        monkeypatch.setattr("tvm_fp8.ops.program.target_of", lambda _: tvm_fp8.target(arch))
        monkeypatch.setattr(nvrtc, "compile_source", lambda source, _: compile_source(source, local))
        monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
        cache.forget()

    yield to_be
    cache.forget()


@pytest.mark.memcheck
@pytest.mark.parametrize("arch", ON_GPU)
@pytest.mark.parametrize("name", attention_cases.CASES)
def test_attention_matches_float64(pretend, arch, name):
    pretend(arch)
    attention_cases.CASES[name](Place("tvm", "cuda"))


@pytest.mark.parametrize(
    ("arch", "d", "paged"),
    [
        pytest.param(*x, marks=[] if x == ("sm_89", 128, False) else pytest.mark.exhaustive)
        for x in [(arch, d, paged) for arch in USES for d in (64, 128, 256) for paged in (False, True)]
    ],
)
def test_attention_assembles_with_tensor_cores(arch, d, paged):
    tiles = Tiling(*tiling(d, 4096, paged, False, tvm_fp8.target(arch)))
    spec = AttentionSpec(8, 2, d, 0.1, tiles, causal=True, token_scales=paged, page_size=16 * paged or None)
    ptx = tvm_fp8.assembly(attention_func(spec), arch)
    assert {*re.findall(r"mma\.sync\.aligned\.(\S+)", ptx)} == {USES[arch][0]}
    assert {*re.findall(r"cp\.async\.(cg|bulk)", ptx)} == {USES[arch][1]}


M, N, K = 80, 48, 320  # a ragged tile along each


def matmul(a_dtype, b_dtype, sums="float32", transposed=False, rows=64, width=32):
    def read(x, row, k):
        first, second = (k, row) if transposed else (row, k)
        inside = T.And(first < x.shape[0], second < x.shape[1])
        return T.if_then_else(inside, x[first, second], T.Cast(x.dtype, 0))

    first, second = (T.Buffer((K, n) if transposed else (n, K), x) for n, x in ((M, a_dtype), (N, b_dtype)))

    @T.prim_func(s_tir=True)
    def main(A: first, B: second, C: T.Buffer((M, N), sums)):
        T.func_attr({"tirx.is_scheduled": True})
        for down in T.serial(-(-M // rows), annotations={"fp8.tile": 1}):
            for across in range(-(-N // width)):
                c = T.alloc_buffer((rows, width), sums, scope="local")
                for _w in T.serial(1, annotations={"fp8.warpgroup": 1}):
                    for i, j in T.grid(rows, width):
                        c[i, j] = T.Cast(sums, 0)
                for step in T.serial(-(-K // 128), annotations={"fp8.stages": 2}):
                    a = T.alloc_buffer((rows, 128), a_dtype, scope="shared.dyn")
                    b = T.alloc_buffer((width, 128), b_dtype, scope="shared.dyn")
                    for i, k in T.grid(rows, 128):
                        a[i, k] = read(A, down * rows + i, step * 128 + k)
                    for j, k in T.grid(width, 128):
                        b[j, k] = read(B, across * width + j, step * 128 + k)
                    for _w in T.serial(1, annotations={"fp8.warpgroup": 1}):
                        for i in T.serial(rows, annotations={"fp8.mma": 1}):
                            for j, k in T.grid(width, 128):
                                c[i, j] += T.Cast(sums, a[i, k]) * T.Cast(sums, b[j, k])
                for _w in T.serial(1, annotations={"fp8.warpgroup": 1}):
                    for i, j in T.grid(rows, width):
                        if down * rows + i < M and across * width + j < N:
                            C[down * rows + i, across * width + j] = c[i, j]

    return main


MATMULS = {
    "mixed_fp8": ((E4M3, E5M2), {"width": 24}),
    "int8": (("int8", "uint8", "int32"), {}),
    "float16": (("float16",) * 2, {}),
    "transposed": (("bfloat16",) * 2, {"transposed": True}),
}


@pytest.mark.memcheck
@pytest.mark.parametrize("arch", ON_GPU)
@pytest.mark.parametrize("name", MATMULS)
def test_any_product_that_wgmma_has_is_exact(arch, name):
    dtypes, options = MATMULS[name]
    func = matmul(*dtypes, **options)
    a, b = (warp_kernels.extremes((n, K), x) for n, x in zip((M, N), dtypes, strict=False))
    inputs = [np.ascontiguousarray(x.T if "transposed" in options else x) for x in (a, b)]
    got = warp_kernels.on_gpu(tir.as_module(func), arch, inputs, (M, N), str(func.params[-1].dtype))
    assert_equal(got, product(a, b), str(func.params[-1].dtype))


@pytest.mark.parametrize("name", MATMULS)
def test_each_assembles(name):
    dtypes, options = MATMULS[name]
    ptx = tvm_fp8.assembly(matmul(*dtypes, **options), "sm_89")
    loads = {*re.findall(r"ldmatrix\.sync\.aligned\.m8n8\.x\d(\.trans)?", ptx)}
    assert loads == {".trans" * ("transposed" in options)}


def test_a_product_that_no_wgmma_fits_still_builds_and_says_why_it_is_slow():
    with pytest.warns(RuntimeWarning, match="get no tensor cores: .*no wgmma is a 16x32x128 product"):
        ptx = tvm_fp8.assembly(matmul(E4M3, E4M3, rows=16), "sm_89")
    assert not re.findall(r"mma\.sync|ldmatrix", ptx)
