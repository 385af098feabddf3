"""The search, on made-up times."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from tests.support.tuning_cases import SMALL, task_of
from tvm_fp8.api.tune import ship
from tvm_fp8.kernels.gemm import GemmSpec
from tvm_fp8.records import annotations
from tvm_fp8.records.folders import FAILED, Trial
from tvm_fp8.schedule import cpu, default, stages
from tvm_fp8.tuning.search import Search

DECODE = GemmSpec(4096, 7168, scale_a="row", scale_b="row", expected_rows=128)


@dataclass(frozen=True)
class Toy:
    width: int = 1
    height: int = 1
    flip: bool = False
    stages: int = 2


TOYS = [Toy(*x) for x in product(range(1, 13), range(1, 9), (False, True), (2, 3, 4, 5)) if x[0] * x[1] <= 48]


def estimate(toy):
    return 1 + 0.1 * np.log(toy.width * toy.height / 24) ** 2 + 0.02 * np.log(toy.width / toy.height) ** 2


def seconds(toy):
    """The estimate knows nothing of flips and stages. Some configs fail."""
    cost = estimate(toy) * (0.95 if toy.flip else 1) * (1 + 0.015 * abs(toy.stages - 4))
    return FAILED if toy.width == 5 else 1e-5 * cost


@pytest.fixture
def toy_task(monkeypatch):
    family = replace(
        cpu.FAMILY,
        name="toy",
        config=Toy,
        space=lambda *_: TOYS,
        heuristic=lambda *_: Toy(8, 2),
        estimate=lambda _, toy, __: estimate(toy),
        why_unfit=None,
        apply=lambda sch, matmul, _, target: cpu.apply(sch, matmul, cpu.heuristic(matmul, target), target),
    )
    monkeypatch.setattr(default, "FAMILIES", (family,))
    return task_of(replace(SMALL, n=48), "llvm")


def test_it_starts_from_the_heuristic_and_finds_the_best_of_any_family(toy_task):
    space, tried = toy_task.space, {}
    search = Search(toy_task.static, space.target, 0, trials=48, batch=8)
    while len(tried) < 48:
        for record in search.propose(tried):
            assert record not in tried
            time = seconds(record.config(space.family))
            tried[record] = Trial(record, time, "crashed" if time == FAILED else None)
    assert next(iter(tried)).config(space.family) == Toy(8, 2)
    assert min(x.seconds for x in tried.values()) <= 1.02 * min(map(seconds, TOYS)) < seconds(Toy(8, 2))
    assert search.model._trees.booster.num_boosted_rounds() > 0


def test_a_resumed_search_finds_the_last_config_and_then_stops():
    task = task_of(SMALL, "llvm")
    *done, last = map(task.space.record, range(len(task.space)))
    tried = {record: Trial(record, 1e-5) for record in done}
    search = Search(task.static, task.space.target, 0, trials=64, batch=4)
    assert search.propose(tried) == [last]
    assert search.propose(tried | {last: Trial(last, 1e-5)}) == []


def test_the_shipped_config_is_one_to_beat(nothing_shipped):
    spec = replace(SMALL, n=80)
    config = task_of(replace(spec, k=256), "llvm").space.configs[-1]
    ship([(spec, config)], "llvm")
    space = task_of(spec, "llvm").space
    assert (space.known, space.configs[space.seeds[1]]) == (2, config)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_mutation_reaches_every_field_and_only_configs_that_fit(target):
    task = task_of(
        replace(DECODE, a_dtype=(dtype := "float8_e4m3fn" + "uz" * ("gfx" in target)), b_dtype=dtype), target
    )
    space, search = task.space, Search(task.static, task.space.target, 0, trials=8, batch=4)
    (postproc,), (mutator,) = (
        search.context.space_generator.postprocs,
        search.context.space_generator.mutator_probs,
    )
    assert len({tuple(row) for row in space.values[space.seeds[space.known :]][:, ~space.is_detail]}) > 20

    def replay(trace):
        sch = s_tir.Schedule(search.mod)
        trace.apply_to_schedule(sch, remove_postproc=True)
        sch.enter_postproc()
        return sch, postproc.apply(sch)

    sch, fits = replay(search.context.generate_design_space()[0].trace)
    seen = []
    for _ in range(30):
        sch, fits = replay(ms.Mutator.apply(mutator, sch.trace))
        (record,) = annotations.records(stages.function(sch))
        assert fits and record.problem == space.problem and "precise" in record.problem.product
        assert space.family.why_unfit(space.matmul, record.config(space.family), space.target) is None
        seen.append(space.index(record))
    assert len(set(seen)) > 15

    random = np.random.default_rng(0)
    walk = [0]
    for _ in range(300):
        walk.append(space.neighbour(walk[-1], random))
    assert (np.ptp(space.values[walk], axis=0) > 0).tolist() == (np.ptp(space.values, axis=0) > 0).tolist()

    misfit = replace(record, fields=(("stages", 99),))
    sch = s_tir.Schedule(search.mod)
    sch.annotate(stages.root(sch), search.key, str(misfit))
    assert not replay(sch.trace)[1]
