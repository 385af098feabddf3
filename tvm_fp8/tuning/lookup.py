"""Chooses each matmul's config: from the user's records, else the shipped ones, else by the heuristic."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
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
from .records import Problem, Record, machine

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


Decision = tuple[tirx.PrimFunc, list[Choice]]  # a function as it came, and what its matmuls got
_watching: ContextVar[list[Decision] | None] = ContextVar("watching", default=None)


@contextlib.contextmanager
def watch() -> Iterator[list[Decision]]:
    """Collects what `schedule` decides, however deep in a pipeline it is called."""
    decisions: list[Decision] = []
    token = _watching.set(decisions)
    try:
        yield decisions
    finally:
        _watching.reset(token)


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
        pinned = marks.records(func)
    except ValueError as error:
        raise Error(f"the function's tuning annotation {error}: apply the trace to it afresh") from None
    choices, unused = [], set(pinned)

    def choose(family: Family, matmul: Matmul, target: Target) -> Any:
        problem = Problem.of(matmul, target)
        if record := next(iter(_closest(pinned, problem)), None):
            unused.discard(record)
            try:
                found = "trace", fitted(record, family, matmul, target)
            except ValueError as error:
                raise Error(f"the function's config `{record}` is of no use: {error}") from None
        else:
            found = recorded(known(), family, matmul, target)
        choices.append(Choice(problem.product, *found))
        return choices[-1].config

    scheduled = schedule_function(marks.erase(func), target, choose)
    if unused:
        raise Error(
            f"the function was tuned as `{unused.pop()}`, and has no such matmul on {machine(target)}: "
            "compile it for the target that it was tuned for, or compile the plain function"
        )
    if choices and (decisions := _watching.get()) is not None:
        decisions.append((func, choices))
    return scheduled, choices


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.ExpandConfigs")
def expand_configs(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """The "fp8" pipeline's first pass: schedules the functions that MetaSchedule has annotated."""
    return schedule(func, func.attrs["target"])[0] if marks.configs(func) else func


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


def recorded(known: Iterable[Source], family: Family, matmul: Matmul, target: Target) -> tuple[str, Any]:
    """(source, config)"""
    problem = Problem.of(matmul, target)
    for source, records in known:
        for record in _closest(records, problem):
            try:
                return source, fitted(record, family, matmul, target)
            except ValueError as error:
                if record.problem == problem:  # another epilogue's config is only worth a try
                    message = f"skipped the tuning record `{record}`: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return "heuristic", family.heuristic(matmul, target)


def _closest(records: list[Record], problem: Problem) -> list[Record]:
    """The first record of the problem, then the first with each other epilogue."""
    best: dict[str, Record] = {}
    for record in records:
        if (record.problem.machine, record.problem.product) == (problem.machine, problem.product):
            best.setdefault(record.problem.epilogue, record)
    return [best[x] for x in sorted(best, key=lambda epilogue: (epilogue != problem.epilogue, epilogue))]
