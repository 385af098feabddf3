"""Which config `compile` and `gemm` take, and what becomes of records that are old, foreign or damaged."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from tvm.s_tir import meta_schedule as ms

import tvm_fp8
from tests.support import gemm_oracle
from tests.support.tuning_cases import SMALL, assert_multiplies, task_of, write
from tvm_fp8 import tir
from tvm_fp8.api.tune import ship
from tvm_fp8.codegen import build
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.records import dispatch, folders, lookup, shipped
from tvm_fp8.records.record import Record
from tvm_fp8.runtime import cache
from tvm_fp8.schedule import WarpConfig
from tvm_fp8.schedule.default import FAMILIES
from tvm_fp8.tuning.shipped import main as ship_folder

FIXTURE = Path(__file__).parent / "data" / "records-v1"
ROWS = GemmSpec(512, 1024, scale_a="row", scale_b="row", expected_rows=128)


@pytest.fixture(scope="module")
def task():
    return task_of(SMALL, "llvm")


def choice(spec=SMALL, target="llvm"):
    (found,) = tvm_fp8.explain(gemm_func(spec), target)
    return found.source, found.config


def test_the_user_comes_before_the_shipped_and_those_before_the_heuristic(task, records, nothing_shipped):
    heuristic, first, second, third = task.space.configs[:4]
    assert choice() == ("heuristic", heuristic)
    ship([(SMALL, first)], "llvm")
    assert choice() == ("shipped", first)
    write(records, task, (third, 2e-5), (second, 1e-5))
    assert choice() == ("user", second)
    assert choice(replace(SMALL, expected_rows=20)) == ("user", second)  # the same bucket
    assert choice(replace(SMALL, m=32)) == ("user", second)
    assert choice(replace(SMALL, bias="float32", out_dtype="bfloat16")) == ("user", second)
    for other in ({"expected_rows": 64}, {"accumulate": "fast"}, {"b_dtype": "float8_e5m2"}):
        assert choice(replace(SMALL, **other))[0] == "heuristic"
    assert_multiplies(tvm_fp8.compile(gemm_func(SMALL), "llvm"))


def test_a_finals_winner_beats_a_lucky_time_and_one_failure_rules_a_config_out(task, records):
    lucky, old, new = task.space.configs[1:4]
    write(records, task, (lucky, 1e-6), (new, 3e-5, None, 200.0), (old, 2e-5, None, 100.0))
    assert choice() == ("user", new)
    write(records, task, (new, folders.FAILED, "is wrong"))
    assert choice() == ("user", old)


def test_folders_are_searched_in_order(task, records, monkeypatch):
    write(records / "a", task, (task.space.configs[1], 9e-5))
    write(records / "b", task, (task.space.configs[2], 1e-5))
    monkeypatch.setenv("TVM_FP8_RECORDS", os.pathsep.join(str(records / x) for x in ("absent", "a", "b")))
    assert choice() == ("user", task.space.configs[1])


def test_a_database_in_scope_serves_compile_and_never_the_kernel_cache(task, records, tmp_path, monkeypatch):
    write(tmp_path / "elsewhere", task, (task.space.configs[1], 1e-5))
    kernel, target = cache.Kernel(gemm_func, (SMALL,)), task.space.target
    a, b = (gemm_oracle.integers((rows, SMALL.k)) for rows in (32, SMALL.n))
    real, sources = tir.compile, []
    monkeypatch.setattr(tir, "compile", lambda *args: sources.append(choice()[0]) or real(*args))
    with ms.database.JSONDatabase(work_dir=str(next((tmp_path / "elsewhere").iterdir()))):
        assert choice() == ("user", task.space.configs[1])
        assert [x.source for x in tvm_fp8.explain(tvm_fp8.gemm, a, b, out_dtype="float32")] == ["heuristic"]
        cache.compile_entry(kernel, target)
    assert sources == ["heuristic"]


def test_gemm_follows_the_records_through_its_cache(task, records):
    kernel, other = (cache.Kernel(gemm_func, (x,)) for x in (SMALL, replace(SMALL, k=1024)))
    target, (_, slow, fast, *_) = task.space.target, task.space.configs
    paths, unrelated = [cache.path(kernel, target)], cache.path(other, target)
    for trial in ((slow, 2e-5), (fast, 1e-5), (slow, 3e-5)):
        write(records, task, trial)
        paths.append(cache.path(kernel, target))
    assert len(set(paths[:3])) == 3 and paths[3] == paths[2]
    assert cache.path(other, target) == unrelated

    (a, b, *_), wide = gemm_oracle.problem((20, SMALL.k), (SMALL.n, SMALL.k))
    cache.forget()
    np.testing.assert_array_equal(tvm_fp8.gemm(a, b, out_dtype="float32"), gemm_oracle.product(*wide))
    assert [x.config for x in tvm_fp8.explain(tvm_fp8.gemm, a, b, out_dtype="float32")] == [fast]

    code = """import sys, numpy as np, tvm_fp8
tvm_fp8.gemm(np.ones((20, 128), "float8_e4m3fn"), np.ones((64, 128), "float8_e4m3fn"), out_dtype="float32")
print(*sys.modules)"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"xgboost", "tvm_fp8.tir", "tvm_fp8.records.lookup", "tvm_fp8.tuning.rules"} & {
        *loaded.split()
    }


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda line: line[:-40], "is cut short"),
        (lambda line: b"\xff\x00" + line, "is cut short"),
        (lambda line: b'{"a": 1, "b": 2}', "is not a tuning record"),
        (lambda line: b"[0, [[[], []], [0.001], null, null]]", "has no tvm_fp8 config"),
        (lambda line: line.replace(b"v1;", b"v2;"), "has format v2"),
        (lambda line: line.replace(b"rows=", b"rows:"), "is damaged"),
    ],
)
def test_a_bad_line_is_reported_skipped_and_kept(task, records, damage, reason):
    write(records, task, (task.space.configs[1], 1e-5), (task.space.configs[2], 2e-5))
    (file,) = records.glob("*/*record.json")
    best, second = file.read_bytes().splitlines()
    file.write_bytes(damaged := second + b"\n" + damage(best))
    with pytest.warns(RuntimeWarning, match=f"skipped line 2 of .*record.json, which {reason}"):
        assert choice() == ("user", task.space.configs[2])
        write(records, task, (task.space.configs[3], 1.5e-5))
        assert choice() == ("user", task.space.configs[3])
    assert file.read_bytes() == damaged


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"fields": (("stages", 99),)}, "bytes of shared memory"),
        ({"fields": (("hyperdrive", 1),)}, "has no setting 'hyperdrive'"),
        ({"family": "tcgen05"}, "it is for the tcgen05 schedule"),
    ],
)
def test_a_record_that_cannot_serve_gives_way(records, nothing_shipped, change, reason):
    task = task_of(ROWS, "sm_90a")
    write(records, task, (replace(task.space.record(0), **change), 1e-5))
    with pytest.warns(RuntimeWarning, match=reason):
        assert choice(ROWS, "sm_90a") == ("heuristic", task.space.configs[0])


def test_a_record_that_does_not_build_gives_way(task, records, monkeypatch):
    write(records, task, (task.space.configs[1], 1e-5))
    real, refusals = build.build, ["ptxas gave up"]

    def refuse_once(*args):
        if refusals:
            raise tvm_fp8.Error(refusals.pop())
        return real(*args)

    monkeypatch.setattr(build, "build", refuse_once)
    with pytest.warns(RuntimeWarning, match="used the heuristic, since a tuning record does not build"):
        assert_multiplies(tvm_fp8.compile(gemm_func(SMALL), "llvm"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", json.loads((FIXTURE / "expected.json").read_text()), ids=lambda x: x["id"])
def test_records_of_format_1_replay(case, records):
    """Never rewrite this fixture. Some of its configs lack fields, as they would after those were added."""
    shutil.copytree(FIXTURE, records)
    spec = GemmSpec(**case["spec"])
    source, config = choice(spec, case["target"])
    assert source == "user" and asdict(config).items() >= case["config"].items()
    if case["instruction"]:
        assert case["instruction"] in tvm_fp8.assembly(gemm_func(spec), case["target"])


def test_the_shipped_records_are_small_and_well_formed():
    families, found = {family.name: family for family in FAMILIES}, shipped.read()
    assert shipped.FILE.stat().st_size < 200_000
    assert len({record.problem for record in found}) == len(found)
    for record in found:
        assert isinstance(record.config(families[record.family]), families[record.family].config)
        assert Record.parse(str(record)) == record


def test_shipping_replaces_one_problems_record_and_refuses_a_misfit(task, nothing_shipped):
    first, second = task.space.configs[1:3]
    wider = replace(SMALL, n=128)
    ship([(SMALL, first), (wider, first)], "llvm")
    ship([(SMALL, second)], "llvm")
    assert [choice(), choice(wider)] == [("shipped", second), ("shipped", first)]
    with pytest.raises(ValueError, match="not in the search space"):
        ship([(SMALL, replace(first, rows=3))], "llvm")


def test_a_folders_winners_can_be_shipped(task, tmp_path, nothing_shipped):
    write(tmp_path / "fresh", task, (task.space.configs[1], 2e-5), (task.space.configs[2], 1e-5))
    ship_folder([str(tmp_path / "fresh")])
    assert choice() == ("shipped", task.space.configs[2]) and len(shipped.read()) == 1


@pytest.mark.filterwarnings("error")
def test_a_record_for_mma_sync_is_still_used_where_wgmma_now_serves(records):
    spec = GemmSpec(512, 1024, "int8", "int8", "int32", expected_rows=128)
    task, config = task_of(spec, "sm_90a"), WarpConfig(64, 64, 64, 2, 2)
    (warp,) = [family for family in FAMILIES if family.config is WarpConfig]
    write(records, task, (Record.of(task.space.problem, warp, config), 1e-5))
    assert choice(spec, "sm_90a") == ("user", config)
    assert "mma.sync.aligned.m16n8k32" in tvm_fp8.assembly(gemm_func(spec), "sm_90a")
    table = dispatch.table(gemm_func(spec), task.space.target, lookup.sources)
    planned = next(rows for most, rows in table if most >= 100)
    assert choice(replace(spec, expected_rows=planned), "sm_90a") == ("user", config)
