"""One matmul's configs, as the search sees them: where to start, and what lies near a config."""

import threading
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..records import attention, lookup, shipped
from ..records.record import Problem, Record
from ..schedule.family import Family

_MOST_SEEDS = 96
_MOST_REMEMBERED = 256
_UNKNOWN_PENALTY = 0.05  # with no estimate, what each difference from the heuristic's config is taken to cost


class Space:
    """A config is known by its index here. The heuristic's is 0."""

    def __init__(self, family: Family, matmul: Any, target: Target) -> None:
        """Of a `Matmul`, or of attention's `Call`."""
        self.family, self.matmul, self.target = family, matmul, target
        if isinstance(matmul, attention.Call):
            self.problem, (_, known) = matmul.problem(target), matmul.recorded(target, users=False)
        else:
            self.problem = Problem.of(matmul, target)
            _, known = lookup.recorded([("shipped", shipped.read())], family, matmul, target)
        first = list(dict.fromkeys([family.heuristic(matmul, target), known]))
        self.known = len(first)  # the configs that `compile` might take, which any result has to beat
        self.configs = list(dict.fromkeys([*first, *family.space(matmul, target)]))
        self.values = np.array([[*vars(config).values()] for config in self.configs], "int64")
        self._indices = {tuple(row): at for at, row in enumerate(self.values.tolist())}
        self._distances = (self.values != self.values[0]).sum(axis=1)
        if family.estimate is None:
            estimates = 1 + _UNKNOWN_PENALTY * self._distances
        else:
            estimates = family.estimates(matmul, self.configs, target)
        self.estimates = estimates / estimates.min()
        self.is_detail = np.array([name in family.details for name in vars(first[0])])
        self.seeds = self._seeds()

    def __len__(self) -> int:
        return len(self.configs)

    def record(self, index: int) -> Record:
        return Record.of(self.problem, self.family, self.configs[index])

    def index(self, record: Record) -> int | None:
        try:
            return self._indices.get(tuple(map(int, vars(record.config(self.family)).values())))
        except ValueError:
            return None

    def neighbour(self, index: int, random: np.random.Generator) -> int:
        """Changes one field, and as few others as it takes to fit."""
        own = self.values[index]
        if not len(fields := np.flatnonzero((self.values != own).any(axis=0))):
            return index
        field = random.choice(fields)
        column = self.values[:, field]
        others = np.setdiff1d(column, own[field])
        nearness = 1 / (1 + np.argsort(np.argsort(np.abs(others - own[field])))) ** 1.5
        (candidates,) = np.nonzero(column == random.choice(others, p=nearness / nearness.sum()))
        changes = (self.values[candidates] != own).sum(axis=1)
        nearest = candidates[changes == changes.min()]
        weights = (self.estimates[nearest].min() / self.estimates[nearest]) ** 16
        return int(random.choice(nearest, p=weights / weights.sum()))

    def _seeds(self) -> list[int]:
        """The known configs, then the most promising config of each other tiling."""
        order = [*range(self.known), *np.lexsort((self._distances, self.estimates)).tolist()]
        tilings = self.values[:, ~self.is_detail].tolist()
        best: dict[tuple[int, ...], int] = {}
        for at in order:
            best.setdefault(tuple(tilings[at]), at)
        return list(dict.fromkeys([*range(self.known), *best.values()]))[:_MOST_SEEDS]


_remembered: dict[Any, list[Space]] = {}
_lock = threading.Lock()  # MetaSchedule calls from many threads


def spaces(func: tirx.PrimFunc, target: Target) -> list[Space]:
    """One for each different matmul of the function. The rule, the mutator and the rest share them."""
    key = tvm_ffi.structural_hash(func), str(target)
    with _lock:
        if key not in _remembered:
            if len(_remembered) >= _MOST_REMEMBERED:
                del _remembered[next(iter(_remembered))]
            _remembered[key] = [Space(*x, target) for x in _subjects(func, target)]
        return _remembered[key]


def _subjects(func: tirx.PrimFunc, target: Target) -> list[tuple[Family, Any]]:
    if text := func.attrs.get(attention.CALL):
        return [(attention.FAMILY, attention.Call.from_json(str(text)))]
    return [*{Problem.of(x[1], target): x for x in lookup.matmuls(func, target)}.values()]
