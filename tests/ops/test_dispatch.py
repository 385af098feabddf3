"""Which of a weight's kernels each M gets on Hopper. Needs no GPU."""

from dataclasses import replace

import pytest

import tvm_fp8
from tvm_fp8.bench.modes import spec_for
from tvm_fp8.kernels.gemm import gemm_func
from tvm_fp8.match.matmul import recognize
from tvm_fp8.ops import dispatch
from tvm_fp8.records import dispatch as planning
from tvm_fp8.runtime import cache
from tvm_fp8.schedule import hopper
from tvm_fp8.schedule.buckets import STEPS, half_step, step

HOPPER = tvm_fp8.target("sm_90a")


def choice(spec, rows):
    (found,) = tvm_fp8.explain(dispatch.kernel_for(spec, rows, HOPPER).func(), HOPPER)
    return found


def test_a_step_covers_its_rows_and_wastes_little():
    for rows in range(1, STEPS[-1] + 1):
        assert step(rows) in STEPS and rows <= step(rows) < max(rows + 16, rows * 17 / 16)
        assert half_step(rows) in STEPS and rows <= half_step(rows) <= step(half_step(rows)) == step(rows)


@pytest.mark.parametrize("mode", ["fast", "precise", "block"])
def test_few_kernels_bring_every_m_near_its_own_best_config(mode):
    spec = spec_for(mode, 1, 4224, 14336)
    kernels = dispatch.all_kernels(spec, HOPPER)
    assert len(kernels) <= 48
    assert {dispatch.kernel_for(spec, rows, HOPPER) for rows in (0, *STEPS, 10**6)} == set(kernels)
    for rows in (130, 260, 1030, 2100):
        matmul = recognize(gemm_func(replace(spec, expected_rows=half_step(rows))))
        configs = choice(spec, rows).config, hopper.heuristic(matmul, HOPPER)
        ours, best = (hopper.estimate(matmul, config, HOPPER) for config in configs)
        assert ours <= 1.021 * best


@pytest.mark.parametrize(
    ("n", "k", "shares"), [(4096, 14336, False), (4096, 4096, False), (1408, 5248, True)]
)
def test_only_a_short_kernel_leaves_room_for_a_second_block(n, k, shares):
    matmul = recognize(gemm_func(replace(spec_for("block", 1, n, k), m=1)))
    config = hopper.heuristic(matmul, HOPPER)
    assert config.resident == 1
    assert (hopper.why_unfit(matmul, replace(config, resident=2), HOPPER) is None) == shares


def test_a_record_serves_its_bucket_only_where_its_tiles_fit():
    spec = spec_for("fast", 1, 4096, 4096)  # a record ships for M = 4096
    assert [choice(spec, rows).source for rows in (4096, 4000, 2100)] == ["shipped", "shipped", "heuristic"]


def test_the_table_is_kept_on_disk_and_a_damaged_one_is_planned_again(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    spec = spec_for("fast", 1, 256, 512)
    kernels = dispatch.all_kernels(spec, HOPPER)
    (file,) = tmp_path.glob("*.json")
    file.write_bytes(file.read_bytes()[:-3])
    cache.forget()
    assert dispatch.all_kernels(spec, HOPPER) == kernels
    cache.forget()
    monkeypatch.delattr(planning, "table")
    assert dispatch.all_kernels(spec, HOPPER) == kernels
