"""Every natural spelling of a narrow matmul is recognised, and keeps its meaning."""

import numpy as np
import pytest
from tvm import s_tir, te
from tvm.script import tirx as T

import tvm_fp8
from tests.support.spellings import (
    E4M3,
    F32,
    SPELLINGS,
    A,
    B,
    C,
    K,
    M,
    N,
    Spelling,
    f32,
    func,
    matmul,
    of_term,
    tensor,
)
from tvm_fp8.hardware.targets import Feature
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.match.normalize import normalize

each_spelling = pytest.mark.parametrize("name", SPELLINGS)


@each_spelling
def test_is_recognised_with_narrow_operands(name):
    spelling = SPELLINGS[name]()
    normal = normalize(spelling.func)
    found = recognize(normal)
    assert "8" in found.b.dtype and found.a.dtype != F32
    assert found.scale_block == spelling.scale_block
    assert spelling.epilogues in (None, len(found.epilogue.elementwise))
    assert normalize(normal).same_as(normal)


@each_spelling
def test_keeps_its_meaning(name):
    SPELLINGS[name]().check()


@pytest.mark.gpu.with_args(Feature.MMA_FP8)
@each_spelling
def test_keeps_its_meaning_on_tensor_cores(name):
    SPELLINGS[name]().check("cuda")


@pytest.mark.parametrize(
    "name", ["dequantized_then_multiplied", "weight_first", "symbolic_m_beside_int32_extents"]
)
def test_reaches_wgmma(name):
    assert "wgmma.mma_async" in tvm_fp8.assembly(SPELLINGS[name]().func, "sm_90a")


def test_a_batch_of_single_tokens_gives_the_rows():
    assert recognize(normalize(SPELLINGS["shared_weight_one_token"]().func)).rows == M


def test_producers_that_were_looked_through_are_gone():
    normal = normalize(SPELLINGS["casts_and_transposes_in_producers"]().func)
    assert not normal.body.block.alloc_buffers


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("m", "n", "k"), [(4, 8, 0), (0, 8, 32), (4, 0, 32)])
def test_extents_of_zero(target, m, n, k):
    a, b, bias = tensor(m, k), tensor(n, k), tensor(n, dtype=F32)
    c = matmul(a, b)
    out = te.compute((m, n), lambda i, j: c[i, j] + bias[j])
    Spelling(func(a, b, bias, out), lambda a, b, bias, _: np.broadcast_to(bias, (m, n))).check(target)


@T.prim_func(s_tir=True)
def _running_sums(a: A, b: B, c: C, before: T.Buffer((M, N, K), F32)):
    for i, j, k in T.grid(M, N, K):
        before[i, j, k] = c[i, j]
        c[i, j] += T.Cast(F32, a[i, k]) * T.Cast(F32, b[j, k])


@T.prim_func(s_tir=True)
def _recurrence(a: A, b: B, c: C):
    for i, j in T.grid(M, N):
        c[i, j] = c[T.max(i - 1, 0), j]
        for k in range(K):
            c[i, j] += T.Cast(F32, a[i, k]) * T.Cast(F32, b[j, k])


def _tiled_by_hand():
    sch = s_tir.Schedule(SPELLINGS["bfloat16_sum"]().func)
    sch.split(sch.get_loops("compute")[0], [None, 8])
    return sch.mod["main"]


def _term(term, **options):
    return lambda: of_term(term, **options).func


@pytest.mark.parametrize(
    "make",
    [
        lambda: gemm_func(GemmSpec(256, 256, scale_a="row", bias=F32)),
        lambda: gemm_func(
            GemmSpec(200, 272, scale_a="1x128", scale_b="128x128", grouping="contiguous", groups=2)
        ),
        lambda: gemm_func(GemmSpec(256, 256, "int8", "int8", scale_a="1x128", grouping="batched")),
        lambda: gemm_func(GemmSpec(256, 256, "bfloat16", m=1)),
        lambda: SPELLINGS["bfloat16_sum"]().func.with_attr("tirx.is_scheduled", True),
        lambda: _running_sums,
        lambda: _recurrence,
        _tiled_by_hand,
        _term(lambda a, b, i, j, k: a[i, k] * b[j, k], dtypes=(F32, F32)),
        _term(lambda a, b, i, j, k: f32(a[i, k] * b[j, k])),
        _term(lambda a, b, i, j, k: te.abs(f32(a[i, k]) - f32(b[j, k]))),
        _term(lambda a, b, i, k: f32(a[i, k]) * f32(b[i, k]), out=(M,)),
        _term(lambda a, b, i, k: f32(a[0, i + k]) * f32(b[0, k]), out=(M,), depth=3),
    ],
)
def test_all_else_is_left_alone(make):
    original = make()
    assert normalize(original).same_as(original)


def test_a_producer_whose_input_changes_is_not_looked_through():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        wide = T.sblock_alloc_buffer((M, K), F32)
        for i, k in T.grid(M, K):
            with T.sblock("widen"):
                vi, vk = T.axis.remap("SS", [i, k])
                wide[vi, vk] = T.Cast(F32, a[vi, vk])
        for i, k in T.grid(M, K):
            with T.sblock("clear"):
                vi, vk = T.axis.remap("SS", [i, k])
                a[vi, vk] = T.Cast(E4M3, T.float32(0))
        for i, j, k in T.grid(M, N, K):
            with T.sblock("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    c[vi, vj] = T.float32(0)
                c[vi, vj] += wide[vi, vk] * T.Cast(F32, b[vj, vk])

    assert normalize(main).same_as(main)
