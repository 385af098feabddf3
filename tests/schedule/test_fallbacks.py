"""A matmul that misses its schedule gets the next one, with one warning, and `explain` says the same."""

import math
import warnings
from dataclasses import replace

import pytest
from tvm import s_tir, te, tirx
from tvm.script import tirx as T

import tvm_fp8
from tests.support.spellings import (
    E4M3,
    F32,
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
    summed,
    tensor,
)
from tvm_fp8 import Error
from tvm_fp8.codegen import build
from tvm_fp8.ir import find
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.match.matmul import ACCUMULATE
from tvm_fp8.records import lookup
from tvm_fp8.runtime import cache
from tvm_fp8.schedule import TileConfig, WarpConfig, default, hopper, schedule_matmul
from tvm_fp8.tuning.signature import Signature

HOPPER = "sm_90a"


def said_by(function, *args):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        return function(*args), [str(warning.message) for warning in said]


@T.prim_func(s_tir=True)
def _bare_loops(a: A, b: B, c: C):
    for i, j in T.grid(M, N):
        c[i, j] = T.float32(0)
        for k in range(K):
            c[i, j] += T.Cast(F32, a[i, k] * b[j, k])


def _scales_of_16(a, b, s, i, j, k):
    return f32(a[i, k]) * s[i, k // 16] * f32(b[j, k]) * s[j, k // 16]


SLOW = {
    "each product is rounded to FP8: cast": lambda: Spelling(_bare_loops, lambda a, b, _: a @ b.T),
    "it sums in float64: sum in float32": lambda: of_term(
        lambda a, b, i, j, k: a[i, k].astype("float64") * b[j, k].astype("float64")
    ),
    "no instruction for float32 by float8_e4m3fn: convert": lambda: of_term(
        lambda a, b, i, j, k: a[i, k] * f32(b[j, k]), dtypes=(F32, E4M3)
    ),
    "no instruction for float32 by float32": lambda: of_term(
        lambda a, b, i, j, k: a[i, k] * b[j, k], dtypes=(F32, F32)
    ),
    "with a scale every 16 of K": lambda: of_term(
        _scales_of_16,
        lambda a, b, s, _: a * s[:M].repeat(16, 1) @ (b * s.repeat(16, 1)).T,
        ((M, K), (N, K), (N, K // 16)),
        (F32, E4M3),
    ),
    "fold the rest into an operand": lambda: of_term(
        lambda a, b, s, i, j, k: f32(a[i, k]) * s[k] * f32(b[j, k]),
        lambda a, b, s, _: a * s @ b.T,
        ((M, K), (N, K), (K,)),
    ),
}


@pytest.mark.parametrize("reason", SLOW)
def test_a_matmul_with_no_tensor_cores_warns_once_and_explain_agrees(reason):
    function = SLOW[reason]().func
    text, (message,) = said_by(tvm_fp8.assembly, function, "sm_89")
    (choice,), silence = said_by(tvm_fp8.explain, function, "sm_89")
    assert reason in message and "%ctaid" in text and "mma" not in text
    assert (choice.source, choice.config, choice.warning, silence) == ("fallback", None, message, [])


@pytest.mark.filterwarnings("ignore:the matmul")
@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reason", SLOW)
def test_and_is_right(reason, target):
    SLOW[reason]().check(target)


def test_partial_sums_that_no_family_takes_are_not_stored():
    function = SLOW["with a scale every 16 of K"]().func
    scheduled, _ = said_by(default.schedule_function, function, tvm_fp8.target("sm_89"))
    allocated = [x for block in find(scheduled.body, s_tir.SBlock) for x in block.alloc_buffers]
    sums, blocks = math.prod(map(int, function.params[-1].shape)), int(function.params[0].shape[-1]) // 16
    assert max(math.prod(map(int, x.shape)) for x in allocated) < sums * blocks


def test_other_sums_get_no_warning():
    a = tensor(M, K)
    norms = func(a, summed((M,), K, lambda i, k: f32(a[i, k]) * f32(a[i, k])))
    assert said_by(tvm_fp8.assembly, norms, HOPPER)[1] == []


def _plain():
    a, b = tensor(M, K), tensor(N, K)
    return func(a, b, matmul(a, b))


def test_a_family_whose_schedule_fails_gives_way_to_the_next(monkeypatch):
    def fail(sch, *_):
        sch.compute_inline("compute")

    monkeypatch.setattr(default, "FAMILIES", (replace(hopper.FAMILY, apply=fail), *default.FAMILIES[1:]))
    text, (message,) = said_by(tvm_fp8.assembly, _plain(), HOPPER)
    (choice,) = tvm_fp8.explain(_plain(), HOPPER)
    assert "mma.sync" in text and "failed: ScheduleError" in message and "\n" not in message
    assert isinstance(choice.config, WarpConfig) and choice.warning == message


def test_a_config_that_fails_only_when_it_is_built_gives_way_to_a_smaller_one(monkeypatch):
    real, (first,) = build.build, tvm_fp8.explain(_plain(), HOPPER)

    def refuse_deep_pipelines(mod, target):
        if f'"fp8.stages": {first.config.stages}' in mod.script():
            raise Error("too much shared memory")
        return real(mod, target)

    monkeypatch.setattr(build, "build", refuse_deep_pipelines)
    text, (message,) = said_by(tvm_fp8.assembly, _plain(), HOPPER)
    assert "wgmma" in text and "too much shared memory" in message
    assert f"falls back to {replace(first.config, stages=first.config.stages // 2)}" in message


def test_matmuls_of_two_routes_share_the_one_that_takes_both():
    a, b, s = tensor(M, 256), tensor(N, 256), tensor(N, 8, dtype=F32)
    scaled = summed((M, N), 256, lambda i, j, k: f32(a[i, k]) * f32(b[j, k]) * s[j, k // 32])
    function = func(a, b, s, matmul(a, b), scaled)
    assert "mma" in said_by(tvm_fp8.assembly, function, HOPPER)[0]
    assert len({isinstance(x.config, TileConfig) for x in tvm_fp8.explain(function, HOPPER)}) == 1


def test_an_error_of_tvm_becomes_ours():
    x = tensor(8, dtype=F32)
    stray = te.compute((8,), lambda i: x[i] + f32(tirx.Var("nowhere", "int32")))
    with pytest.raises(Error, match=r"TVM cannot build this function .*nowhere"):
        tvm_fp8.compile(func(x, stray), "llvm")


def test_one_thread_for_a_long_nest_warns():
    @T.prim_func(s_tir=True)
    def histogram(x: T.Buffer((1 << 20,), E4M3), to: T.Buffer((1 << 20,), "int32"), h: T.Buffer((4,), F32)):
        for i in range(1 << 20):
            with T.sblock("h"):
                v = T.axis.spatial(1 << 20, i)
                h[to[v]] += T.Cast(F32, x[v])

    text, (message,) = said_by(tvm_fp8.assembly, histogram, "sm_89")
    assert "one GPU thread computes all of h" in message and "%ctaid" not in text


@pytest.mark.parametrize("target", [HOPPER, "sm_89"])
def test_a_schedule_by_hand_must_promote_if_it_says_precise(target):
    def by_hand(accumulate):
        sch = schedule_matmul(gemm_func(GemmSpec(256, 512, accumulate=accumulate, m=128)), target)
        return sch.mod["main"].with_attr(ACCUMULATE, "precise")

    assert tvm_fp8.explain(by_hand("precise"), target) == []
    with pytest.raises(Error, match='is "precise", but the schedule leaves more than 128 of K'):
        tvm_fp8.compile(by_hand("fast"), target)


def test_schedule_matmul_takes_one_of_two_that_share_an_input():
    x, gate, up = tensor(M, K), tensor(N, K), tensor(N, K)
    sch = schedule_matmul(func(x, gate, up, matmul(x, gate), matmul(x, up)), "llvm")
    assert isinstance(sch, s_tir.Schedule) and len(tvm_fp8.explain(sch.mod, "llvm")) == 1
    Spelling(sch.mod["main"], lambda x, gate, up, *_: (x @ gate.T, x @ up.T)).check()


def test_a_kernel_for_the_cache_is_refused_since_its_warning_would_come_only_once():
    kernel = cache.Kernel(gemm_func, (GemmSpec(64, 64, "float8_e4m3fnuz", "float8_e4m3fnuz"),))
    with pytest.raises(Error, match="no instruction for float8_e4m3fnuz by float8_e4m3fnuz"):
        cache.compile_entry(kernel, tvm_fp8.target("sm_89"))


def test_the_tuner_sees_the_function_s_own_table_of_groups():
    function = gemm_func(GemmSpec(64, 64, grouping="contiguous", groups=2, expected_rows=8))
    matmuls = [matmul for _, matmul in lookup.matmuls(function, tvm_fp8.target("llvm"))]
    assert [0, 8, 16] in [x.values for x in Signature.of(function, matmuls, "llvm").arguments]


@T.prim_func(s_tir=True)
def _stores_nothing(a: A, b: B, c: C):
    T.func_attr({"tirx.noalias": True})
    sums = T.sblock_alloc_buffer((M, N), F32)
    for i, j, k in T.grid(M, N, K):
        with T.sblock("sums"):
            row, column, along = T.axis.remap("SSR", [i, j, k])
            with T.init():
                sums[row, column] = T.float32(0)
            sums[row, column] += f32(a[row, along]) * f32(b[column, along])
    for i, j in T.grid(M, N):
        with T.sblock("result"):
            row, column = T.axis.remap("SS", [i, j])
            if row < 0:
                c[row, column] = sums[row, column]


@pytest.mark.parametrize(("target", "store"), [("sm_89", "st.global"), ("gfx1201", "global_store")])
def test_a_result_whose_guard_is_never_true_needs_no_fallback(target, store):
    code, said = said_by(tvm_fp8.assembly, _stores_nothing, target)
    assert (code.count(store), said) == (0, [])
