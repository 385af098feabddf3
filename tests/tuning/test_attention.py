"""Attention's tiles are tuned as a matmul's config is, and later calls take the winner."""

from dataclasses import replace

import numpy as np
import pytest

import tvm_fp8
from tests.support import attention_cases
from tests.support.attention_oracle import assert_close, batched, normal
from tests.support.places import NUMPY, TVM_GPU, Place
from tvm_fp8.ops.program import rehearsal
from tvm_fp8.records import attention, folders, shipped
from tvm_fp8.records.record import Record
from tvm_fp8.runtime import cache
from tvm_fp8.tuning import measure, session

Q, K, V = (normal((1, 150, heads, 64), at) for at, heads in enumerate((2, 1, 1)))
CPU = tvm_fp8.target("llvm")


def launched(function):
    """Attention's kernel, and its target."""
    with rehearsal() as kernels:
        function()
    (found,) = [x for x in kernels if x[0].call]
    return found


def causal(q=Q, k=K, v=V):
    return tvm_fp8.attention(q, k, v, causal=True)


@pytest.mark.parametrize("place", [NUMPY, TVM_GPU])
def test_the_winner_serves_later_calls_of_about_that_size(place, records):
    q, k, v = map(place.put, (Q, K, V))
    tvm_fp8.tune(lambda: causal(q, k, v), trials=2 if place.device == "cpu" else 6, quiet=True)
    trials = folders.read(records)
    assert len({x.record for x in trials}) >= 2 and not any(x.failure for x in trials)
    winner = folders.ranked(trials)[0].config(attention.FAMILY)
    for tokens, source in ((150, "user"), (129, "user"), (128, "heuristic")):
        (choice,) = tvm_fp8.explain(causal, *(place.put(x[:, :tokens]) for x in (Q, K, V)))
        assert choice.source == source and (source == "heuristic" or choice.config == winner)
    assert_close(place.call(causal, Q, K, V), batched(Q, K, V, causal=True)[0], V)


@pytest.fixture
def ship(nothing_shipped):
    """Gives `causal` a record with these settings."""

    def with_settings(**settings):
        call = launched(causal)[0].call
        config = replace(attention.Config(*call.spec.tiling), **settings)
        shipped.update([Record.of(call.problem(CPU), attention.FAMILY, config)])
        cache.forget()

    yield with_settings
    cache.forget()


def test_a_record_of_format_1_decides_the_kernel(ship):
    problem = "attention batch=1 rows=256 keys=256 heads=2/1 d=64 causal; bfloat16"
    settings = "warpgroups=1 rows=32 keys=64 width=64 stages=2 skew=0"
    machine = launched(causal)[0].call.problem(CPU).machine
    shipped.update([Record.parse(f"v1; {machine}; {problem}; attention; {settings}")])
    assert launched(causal)[0].arguments[0].tiling[:4] == (1, 32, 64, 64)


def test_a_record_that_does_not_fit_is_passed_over(ship):
    ship(keys=7)
    with pytest.warns(RuntimeWarning, match="skipped the tuning record .* a multiple of 32"):
        kernel, _ = launched(causal)
    assert kernel.arguments[0] == kernel.call.spec


def test_and_so_is_one_that_does_not_build(ship, monkeypatch):
    def load(kernel, target, real=cache.load):
        if kernel.call and kernel.arguments[0].tiling.rows == 64:
            raise tvm_fp8.Error("no room")
        return real(kernel, target)

    ship(rows=64)
    monkeypatch.setattr(cache, "load", load)
    with pytest.warns(RuntimeWarning, match="a tuning record does not build: no room"):
        assert_close(causal(), batched(Q, K, V, causal=True)[0], V)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.exhaustive) for x in ("ragged", "decode_from_small_pages")] + [""],
)
def test_a_trial_passes_another_tiling_and_fails_another_mask(name, monkeypatch):
    calls, recorded = [], attention.Call.recorded

    def noted(call, *arguments, **options):
        calls.append(call)
        return recorded(call, *arguments, **options)

    monkeypatch.setattr(attention.Call, "recorded", noted)
    cache.forget()
    attention_cases.CASES[name](Place("numpy", "cpu")) if name else causal()
    spec, task = calls[0].spec, session.attention_task(calls[0], CPU)

    def built(spec):
        return cache.compile_entry(cache.Kernel(session.attention.attention_func, (spec,)), CPU)

    measure.prepare(task.signature, built(spec))
    other = spec.tiling._replace(rows=8, keys=32 if calls[0].is_split else 128)
    assert len(measure.measure([built(replace(spec, tiling=other))], 1)) == 2
    with pytest.raises(measure.Failure, match="is wrong in"):
        measure.measure([built(replace(spec, window=20))], 1)


@pytest.mark.exhaustive
def test_the_gemms_of_a_function_are_tuned_too(records):
    a, b = np.ones((20, 64), Q.dtype), np.ones((32, 64), Q.dtype)
    tvm_fp8.tune(lambda: tvm_fp8.gemm(a, b), trials=1, quiet=True)
    assert [x.source for x in tvm_fp8.explain(tvm_fp8.gemm, a, b)] == ["user"]


def test_refusals():
    with pytest.raises(tvm_fp8.Error, match="calls a function with no arguments"):
        tvm_fp8.tune(tvm_fp8.attention)
    with pytest.raises(tvm_fp8.Error, match="cannot tune for sm_89 and llvm"):
        tvm_fp8.tune(causal, "sm_89")
