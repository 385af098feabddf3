"""Proposes one matmul's next configs, by MetaSchedule's evolutionary search."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.target import Target

from ..records import annotations
from ..records.folders import CONFIG, Trial
from ..records.record import Record
from ..schedule import stages
from .model import SEEDS, CostModel
from .rules import MatmulMutator, MatmulPostproc, sample
from .space import spaces

_POPULATION = 128
_GENERATIONS = 2
_UNLIMITED = 2**30


class Search:
    def __init__(self, func: tirx.PrimFunc, target: Target, number: int, trials: int, batch: int) -> None:
        """For that matmul of a function with static shapes."""
        self.mod, self.key = tvm.IRModule({"main": func}), f"{CONFIG}{number}"
        self.space = spaces(func, target)[number]
        self.database, self.model = ms.database.MemoryDatabase(), CostModel(min(3 * trials // 8, 2 * SEEDS))
        self.workload = self.database.commit_workload(self.mod)
        self.batch = batch
        self._learned: set[Record] = set()

        population = max(min(_POPULATION, 2 * len(self.space)), 2 * batch)
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=population, init_min_unmeasured=1, genetic_num_iters=_GENERATIONS, eps_greedy=0.0
        )
        generator = ms.space_generator.ScheduleFn(
            self._sample, [], [MatmulPostproc()], {MatmulMutator(): 1.0}
        )
        # Its own constructor imports all of TVM's tensor intrinsics, which takes half a minute or more.
        self.context = _ffi_api.TuneContext(self.mod, target, generator, strategy, "main", 1, -1, _discard)
        _ffi_api.TuneContextInitialize(self.context)
        self.context.pre_tuning(_UNLIMITED, batch, None, self.database, self.model)

    def propose(self, tried: Mapping[Record, Trial]) -> list[Record]:
        """Up to a batch of configs that have not been tried, the most promising first."""
        self._learn([trial for record, trial in tried.items() if record not in self._learned])
        done = {self.space.index(record) for record in tried} - {None}
        found: list[Record] = []
        # The strategy avoids only what it has proposed itself, not the trials of other runs.
        while len(found) < min(self.batch // 2 + 1, len(self.space) - len(done)):
            if (candidates := self.context.generate_measure_candidates()) is None:
                by_estimate = (int(at) for at in self.space.estimates.argsort() if at not in done)
                rest = (self.space.record(at) for at, _ in zip(by_estimate, range(self.batch), strict=False))
                return list(dict.fromkeys([*found, *rest]))[: self.batch]
            records = [annotations.records(stages.function(x.sch))[0] for x in candidates]
            found += [x for x in records if self.space.index(x) not in done and x not in found]
        return found

    def _learn(self, trials: list[Trial]) -> None:
        self._learned.update(trial.record for trial in trials)
        candidates, results = [], []
        for trial in (x for x in trials if self.space.index(x.record) is not None):
            sch = s_tir.Schedule(self.mod)
            sch.annotate(self._reserve(sch), self.key, str(trial.record))
            candidates.append(ms.MeasureCandidate(sch, []))
            results.append(ms.runner.RunnerResult(None if trial.failure else [trial.seconds], trial.failure))
            self.database.commit_tuning_record(
                ms.database.TuningRecord(sch.trace, self.workload, [trial.seconds])
            )
        self.model.update(self.context, candidates, results)

    def _sample(self, sch: s_tir.Schedule) -> None:
        sample(sch, self._reserve(sch), self.key, self.space)

    @staticmethod
    def _reserve(sch: s_tir.Schedule) -> Any:
        root = stages.root(sch)
        sch.annotate(root, annotations.RESERVED, 1)
        return root


def _discard(*_message: Any) -> None:
    pass
