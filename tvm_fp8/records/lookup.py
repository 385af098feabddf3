"""Chooses each matmul's config: from the user's records, else the shipped ones, else by the heuristic."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.s_tir.meta_schedule import Database
from tvm.target import Target

from ..errors import Error
from ..ir import static
from ..match.matmul import Matmul, recognize
from ..match.refusal import slow_matmuls
from ..schedule.buckets import bucket, half_step, step
from ..schedule.default import FAMILIES, Fallback, family_for, prepared, schedule_function
from ..schedule.family import Family
from . import annotations, folders, shipped
from .record import Problem, Record, machine

_DRIFT = 1.03  # how much a record may lose to the heuristic at another M, beyond what it does at its own

Source = tuple[str, list[Record]]  # its name, and its records with the best first
Sources = Callable[[], Iterable[Source]]


@dataclass(frozen=True)
class Choice:
    """The config that a matmul gets, and where it comes from."""

    problem: str
    source: str  # "user", "shipped" or "heuristic"; "trace" in a function that MetaSchedule has annotated
    config: Any
    warning: str = ""  # what `compile` says, if the source is "fallback". With plain loops there is no config

    def __str__(self) -> str:
        return f"{self.problem}: {self.source}, {self.warning or self.config}"


Decision = tuple[tirx.PrimFunc, list[Choice]]  # a function as it came, and what its matmuls got
_watching: ContextVar[list[Decision] | None] = ContextVar("watching", default=None)


@contextlib.contextmanager
def watch() -> Iterator[list[Decision]]:
    """Collects what `schedule` decides, however deep in a pipeline it is called, in place of its warnings."""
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
        pinned = annotations.records(func)
    except ValueError as error:
        raise Error(f"the function's tuning annotation {error}: apply the trace to it afresh") from None
    choices, unused = [], set(pinned)

    def choose(family: Family, matmul: Matmul, target: Target) -> Any:
        problem = Problem.of(matmul, target)
        if record := _pinned_for(pinned, matmul, target):
            unused.discard(record)
            try:
                found = "trace", fitted(record, family, matmul, target)
            except ValueError as error:
                raise Error(f"the function's config `{record}` is of no use: {error}") from None
        else:
            found = recorded(known(), family, matmul, target)
        choices.append(Choice(problem.product, *found))
        return choices[-1].config

    def report(fallback: Fallback) -> None:
        at = len(choices) if fallback.number is None else fallback.number
        chosen = choices[at] if at < len(choices) else Choice(fallback.block, "", None)
        if chosen.source == "trace":
            raise Error(f"the function's config is of no use, since {fallback.reason}")
        choices[at : at + 1] = [Choice(chosen.problem, "fallback", fallback.config, str(fallback))]

    scheduled = schedule_function(annotations.erase(func), target, choose, report)
    if unused:
        raise Error(
            f"the function was tuned as `{unused.pop()}`, and has no such matmul on {machine(target)}: "
            "compile it for the target that it was tuned for, or compile the plain function"
        )
    _announce(func, choices)
    return scheduled, choices


def announce_slow_matmuls(func: tirx.PrimFunc) -> None:
    """Of a function that a GPU gets from another scheduler."""
    slow = [Fallback(x.name, None, x.obstacle) for x in slow_matmuls(func)]
    _announce(func, [Choice(x.block, "fallback", None, str(x)) for x in slow])


def _announce(func: tirx.PrimFunc, choices: list[Choice]) -> None:
    if (decisions := _watching.get()) is None:
        for message in filter(None, (choice.warning for choice in choices)):
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    elif choices:
        decisions.append((func, choices))


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.ExpandConfigs")
def expand_configs(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    """The "fp8" pipeline's first pass: schedules the functions that MetaSchedule has annotated.

        T.sblock_attr({"fp8.config.": "v1; sm_89; m=16 n=8 k=64 ...; warp; rows=16 columns=16 ..."})
        for i0, i1, k in T.grid(T.int64(16), T.int64(8), T.int64(64)):
    ->
        T.fp8.mma_sync("mma_m16n8k32_e4m3_e4m3", ...)
    """
    return schedule(func, func.attrs["target"])[0] if annotations.configs(func) else func


def matmuls(func: tirx.PrimFunc, target: Target) -> list[tuple[Family, Matmul]]:
    """Those that `schedule` chooses a config for, in order."""
    found = []

    def note(family: Family, matmul: Matmul, target: Target) -> Any:
        found.append((family, matmul))
        return family.heuristic(matmul, target)

    schedule_function(annotations.erase(func), target, note, lambda _: None)
    return found


def first_matmul(func: tirx.PrimFunc, target: Target) -> tuple[Family, Matmul] | None:
    """The first of `matmuls`, which takes no scheduling to find."""
    matmul = recognize(prepared(annotations.erase(func), target))
    family = family_for(matmul, target) if matmul else None
    return (family, matmul) if family and matmul else None


def fitted(record: Record, family: Family, matmul: Matmul, target: Target) -> Any:
    """The record's config. Raises ValueError, with the reason, if it cannot serve the matmul."""
    # A record may be older than a faster family's claim to its matmul.
    family = next((x for x in FAMILIES if x.name == record.family and x.accepts(matmul, target)), family)
    config = record.config(family)
    if family.why_unfit is None:
        reason = None if config in family.space(matmul, target) else "it is not in the search space"
    else:
        reason = family.why_unfit(matmul, config, target)
    if reason:
        raise ValueError(reason)
    return config


def recorded(known: Iterable[Source], family: Family, matmul: Matmul, target: Target) -> tuple[str, Any]:
    """(source, config)"""
    return recorded_for_rows(known, family, matmul, [matmul.rows], target)[0]


def recorded_for_rows(
    known: Iterable[Source], family: Family, matmul: Matmul, counts: Sequence[int], target: Target
) -> list[tuple[str, Any]]:
    """(source, config) for each number of rows.

    Where M is symbolic, a record also serves the rest of its bucket, unless its tiles fit that M worse.
    """
    problem, symbolic = Problem.of(matmul, target), static(matmul.m) is None
    counts = [half_step(rows) if symbolic else rows for rows in counts]
    offers = []  # (source, the M that it was measured at, config)
    for source, records in known:
        if source == "shipped" and matmul.has_heavy_epilogue:  # those were chosen for light ones
            continue
        alike = [x for x in records if x.problem.for_any_rows == problem.for_any_rows]
        for own in sorted({x.problem.rows or 0 for x in alike}):
            if own in counts or (symbolic and bucket(own) in map(bucket, counts)):
                config = _best_that_fits(alike, family, matmul.with_rows(own), target)
                offers += [] if config is None else [(source, own, config)]
    wanted = sorted({*counts, *(own for _, own, _ in offers)})
    if family.for_rows:
        guesses = dict(zip(wanted, family.for_rows(matmul, wanted, target), strict=True))

    def loss(config: Any, rows: int) -> float:
        if not family.for_rows or type(config) is not family.config:
            return 1
        ours, theirs = family.estimates(matmul.with_rows(rows), [config, guesses[rows]], target)
        return float(ours / theirs)

    def choice(rows: int) -> tuple[str, Any]:
        sources = [source for source, _, _ in offers]
        for source, own, config in sorted(offers, key=lambda x: (sources.index(x[0]), abs(x[1] - rows))):
            near = symbolic and bucket(own) == bucket(rows)
            if own == (step(rows) if symbolic else rows) or (
                near and loss(config, rows) <= loss(config, own) * _DRIFT
            ):
                return source, config
        guess = guesses[rows] if family.for_rows else family.heuristic(matmul.with_rows(rows), target)
        return "heuristic", guess

    return [*map(choice, counts)]


def _best_that_fits(records: list[Record], family: Family, matmul: Matmul, target: Target) -> Any:
    """The config of the best record for exactly the matmul's M, or None."""
    problem = Problem.of(matmul, target, exactly=True)
    for record in _closest(records, problem):
        try:
            return fitted(record, family, matmul, target)
        except ValueError as error:
            if record.problem == problem:  # another epilogue's config is only worth a try
                warnings.warn(f"skipped the tuning record `{record}`: {error}", RuntimeWarning, stacklevel=1)
    return None


def _pinned_for(pinned: list[Record], matmul: Matmul, target: Target) -> Record | None:
    """A trace may name a symbolic M by its step or by its bucket."""
    coarse = matmul.with_rows(bucket(matmul.rows)) if static(matmul.m) is None else matmul
    return next((x for each in (matmul, coarse) for x in _closest(pinned, Problem.of(each, target))), None)


def _closest(records: list[Record], problem: Problem) -> list[Record]:
    """The first record of the problem, then the first with each other epilogue."""
    best: dict[str, Record] = {}
    for record in records:
        if (record.problem.machine, record.problem.product) == (problem.machine, problem.product):
            best.setdefault(record.problem.epilogue, record)
    return [best[x] for x in sorted(best, key=lambda epilogue: (epilogue != problem.epilogue, epilogue))]
