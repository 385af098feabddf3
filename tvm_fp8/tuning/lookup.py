"""Chooses each matmul's config: from the user's records, else the shipped ones, else by the heuristic."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.s_tir.meta_schedule import Database
from tvm.target import Target

from ..errors import Error
from ..schedule.default import schedule_function
from ..schedule.family import Family
from ..schedule.matmul import Matmul
from . import folders, marks, shipped
from .records import Problem, Record

Source = tuple[str, list[Record]]  # its name, and its records with the best first
Sources = Callable[[], Iterable[Source]]


@dataclass(frozen=True)
class Choice:
    """The config that a matmul gets, and where it comes from."""

    problem: str
    source: str  # "user", "shipped" or "heuristic"; "trace" in a function that MetaSchedule has annotated
    config: Any

    def __str__(self) -> str:
        return f"{self.problem}: {self.source}, {self.config}"


def sources() -> Iterator[Source]:
    if (database := Database.current()) is not None:
        trials = []
        for record in database.get_all_tuning_records():
            with contextlib.suppress(ValueError):  # TVM's own tasks share the database
                trials += folders.parse(record.as_json())
        yield "user", folders.ranked(trials)
    for folder in folders.folders():
        yield "user", folders.ranked(folders.read(folder))
    yield "shipped", shipped.read()


def schedule(
    func: tirx.PrimFunc, target: Target, known: Sources = sources
) -> tuple[tirx.PrimFunc, list[Choice]]:
    """Schedules what has no schedule. A config that the function itself carries comes before any record."""
    try:
        pinned = {record.problem: record for record in marks.records(func)}
    except ValueError as error:
        raise Error(f"the function's tuning annotation {error}: apply the trace to it afresh") from None
    choices = []

    def choose(family: Family, matmul: Matmul, target: Target) -> Any:
        problem = Problem.of(matmul, target)
        if record := pinned.get(problem):
            try:
                found = "trace", fitted(record, family, matmul, target)
            except ValueError as error:
                raise Error(f"the function's config `{record}` is of no use: {error}") from None
        else:
            found = _recorded(known(), problem, family, matmul, target)
        choices.append(Choice(problem.product, *found))
        return choices[-1].config

    return schedule_function(marks.erase(func), target, choose), choices


def matmuls(func: tirx.PrimFunc, target: Target) -> list[tuple[Family, Matmul]]:
    """Those that `schedule` chooses a config for, in order."""
    found = []

    def note(family: Family, matmul: Matmul, target: Target) -> Any:
        found.append((family, matmul))
        return family.heuristic(matmul, target)

    schedule_function(marks.erase(func), target, note)
    return found


def fitted(record: Record, family: Family, matmul: Matmul, target: Target) -> Any:
    """The record's config. Raises ValueError, with the reason, if it cannot serve the matmul."""
    config = record.config(family)
    if family.objection is None:
        objection = None if config in family.space(matmul, target) else "it is not in the search space"
    else:
        objection = family.objection(matmul, config, target)
    if objection:
        raise ValueError(objection)
    return config


def _recorded(
    known: Iterable[Source], problem: Problem, family: Family, matmul: Matmul, target: Target
) -> tuple[str, Any]:
    for source, records in known:
        best: dict[str, Record] = {}
        for record in records:
            if (record.problem.machine, record.problem.product) == (problem.machine, problem.product):
                best.setdefault(record.problem.epilogue, record)
        for epilogue in sorted(best, key=lambda epilogue: (epilogue != problem.epilogue, epilogue)):
            try:
                return source, fitted(best[epilogue], family, matmul, target)
            except ValueError as error:
                if epilogue == problem.epilogue:  # another epilogue's config is only worth a try
                    message = f"skipped the tuning record `{best[epilogue]}`: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return "heuristic", family.heuristic(matmul, target)
