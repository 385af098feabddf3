"""The benchmark's method and its reports. Nothing here asserts a speed."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tvm_fp8 import cli, timing
from tvm_fp8.bench import basic, report, shapes
from tvm_fp8.bench.case import Candidate, Case, Result, measure

SMALL = Case("basic", "block", "chosen", (16, 128, 256))


def test_a_run_writes_a_table_json_and_a_chart(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    files = f"--json {tmp_path}/out.json --chart {tmp_path}/out.png"
    assert cli.main(f"bench basic --mode precise block --shape 16x128x256 {files}".split()) == 0
    assert capsys.readouterr().out.count("16×128×256") == 2
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["case"]["mode"] for result in results] == ["precise", "block"]
    assert all(result["seconds"] > 0 and 0 < result["error"] < 0.01 for result in results)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_wrong_result_fails_the_run_and_is_not_timed(capsys, monkeypatch, tmp_path, value):
    setup, wrong = basic.setup, Candidate(lambda _: np.full((16, 128), value))
    monkeypatch.setattr(basic, "setup", lambda case: replace(setup(case), ours=wrong))
    assert cli.main(f"bench basic --mode block --shape 16x128x256 --json {tmp_path}/out.json".split()) == 1
    assert "FAILED: the result is wrong" in capsys.readouterr().out
    document = json.loads((tmp_path / "out.json").read_text())
    assert not document["results"] and len(document["failures"]) == 1


def test_a_peer_that_is_absent_or_wrong_is_skipped_with_the_reason(monkeypatch):
    setup = basic.setup
    peers = {"absent": Candidate(lambda _: __import__("no_such_peer")), "wrong": Candidate(lambda _: 0)}
    monkeypatch.setattr(basic, "setup", lambda case: replace(setup(case), peers=peers))
    result = measure(SMALL)
    assert result.speedup is None
    assert "no_such_peer" in result.skipped["absent"] and "wrong by" in result.skipped["wrong"]


def test_means_are_geometric_and_against_the_best_peer():
    def result(group, ours):
        return Result(replace(SMALL, group=group), 1, 1, 0, ours, {"slow": 9.0, "quick": 1.0})

    means = report.means([result("a", 0.5), result("a", 2.0), result("b", 0.125)])
    found = {mean["group"]: (mean["mean"], mean["lowest"]) for mean in means}
    assert found == {"a": pytest.approx((1, 0.5)), "b": pytest.approx((8, 8)), "all": pytest.approx((2, 0.5))}


def test_candidates_take_turns_and_the_median_ignores_warming_up():
    order = []

    def replay(name, times):
        def start():
            order.append(name)
            return next(times).__float__

        return start

    replays = {"a": replay("a", iter([99, 99, 1, 50, 2])), "b": replay("b", iter([99, 99, 7, 5, 6]))}
    assert timing.compare(replays, rounds=3) == {"a": 2, "b": 6}
    assert "".join(order) == "ab" * 5

    order.clear()
    timing.compare({name: replay(name, iter([1] * 6)) for name in "abc"}, rounds=4)
    assert len({"".join(order[at : at + 3]) for at in range(0, 18, 3)}) == 6  # every order, once


@pytest.mark.parametrize("nbytes", [10**6, 16 * 10**6, 149 * 10**6, 10**9])
def test_launches_rotate_over_more_than_the_cache_holds(nbytes):
    turns = timing.rotation(range(timing.set_count(nbytes)), flops=1e12)
    assert len(turns) >= 8 and len(set(turns)) * nbytes >= 150e6


@pytest.mark.gpu
@pytest.mark.parametrize("suite", ["gemm", "grouped", "swiglu", "quantize", "reduce", "weights", "attention"])
def test_each_torch_suite_runs(capsys, suite):
    pytest.importorskip("torch")
    assert cli.main(f"bench {suite} --shape 64x512x256 --no-peers".split()) == 0
    assert "×256" in capsys.readouterr().out


def test_random_shapes_follow_their_seed_and_keep_their_bounds():
    drawn = shapes.random_shapes(7, 400)
    assert drawn == shapes.random_shapes(7, 400) != shapes.random_shapes(8, 400)
    m, n, k = np.array(drawn).T
    assert m.min() == 1 and m.max() <= 16384 and 64 < np.median(m) < 256
    assert not (n % 128).any() and not (k % 128).any() and (n * k).max() <= 300e6
    assert min(n.min(), k.min()) >= 1024 and max(n.max(), k.max()) <= 32768


def test_apart_every_candidate_has_the_other_kernel_after_each_launch(monkeypatch):
    setup, calls = basic.setup, []
    monkeypatch.setattr(basic, "setup", lambda case: replace(setup(case), between=lambda: calls.append(1)))
    result = measure(SMALL)
    assert set(result.apart) == {"tvm_fp8", *result.peers}
    assert len(calls) >= len(result.apart) * timing.ROUNDS


def test_unlisted_shapes_stay_out_of_the_overall_mean():
    def result(group, ours):
        return Result(
            replace(SMALL, group=group), 1, 1, 0, ours, {"x": 1.0}, apart={"tvm_fp8": 4.0, "x": 2.0}
        )

    means = {x["group"]: x for x in report.means([result("a", 1), result("random", 0.1), result("b", 0.25)])}
    assert means["all"]["mean"] == pytest.approx(2) and means["random"]["mean"] == pytest.approx(10)
    assert means["all"]["mean_apart"] == pytest.approx(0.5)
