"""Picks the schedule of a function that has none."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from ..codegen import build
from ..errors import Error, summary
from ..legalize.values import formats_in
from ..match import untangle
from ..match.matmul import GATES_APART, Matmul
from ..match.normalize import normalize
from ..match.parts import Part, in_sections, parts_of, with_parts
from ..match.refusal import slow_matmuls
from ..match.widening import widen_operands
from . import as_written, blackwell, cpu, hopper, warp_family
from .elementwise import schedule_remaining
from .family import Family
from .promises import check_attributes
from .tile_config import TileConfig

# The first that accepts a matmul schedules it. If that fails, the next one does.
FAMILIES: tuple[Family, ...] = (
    hopper.FAMILY,
    blackwell.FAMILY,
    warp_family.FAMILY,
    cpu.FAMILY,
)

CACHED = "fp8.cached"  # on a function whose later users would find it built, and see no warning

Chooser = Callable[[Family, Matmul, Target], Any]


@dataclass(frozen=True)
class Fallback:
    """A matmul that did not get the schedule that it should have."""

    block: str
    config: Any  # what it got instead; None for plain loops
    reason: str
    number: int | None = None  # among the matmuls that a config was chosen for, if it is one

    def __str__(self) -> str:
        plain = "gets no tensor cores" if self.number is None else "runs as plain, slow loops"
        instead = plain if self.config is None else f"falls back to {self.config}"
        return f'the matmul "{self.block}" {instead}, since {self.reason}'

    def warn(self) -> None:
        warnings.warn(str(self), RuntimeWarning, stacklevel=1)


_trying_out: ContextVar[bool] = ContextVar("trying_out", default=False)


@contextlib.contextmanager
def trying_out() -> Iterator[None]:
    """Within it, each matmul is built alone before its schedule is accepted, to find one that fails late."""
    token = _trying_out.set(True)
    try:
        yield
    finally:
        _trying_out.reset(token)


def family_for(matmul: Matmul, target: Target) -> Family | None:
    return next((family for family in FAMILIES if family.accepts(matmul, target)), None)


def family_of(config: Any) -> Family:
    return next(family for family in FAMILIES if type(config) is family.config)


def by_heuristic(family: Family, matmul: Matmul, target: Target) -> Any:
    return family.heuristic(matmul, target)


def prepared(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """With its matmuls in the form, and of the types, that the target's families take."""
    return widen_operands(normalize(func), lambda matmul: family_for(matmul, target))


def schedule_function(
    func: tirx.PrimFunc,
    target: Target,
    choose: Chooser = by_heuristic,
    report: Callable[[Fallback], None] = Fallback.warn,
) -> tirx.PrimFunc:
    """Schedules each matmul with the config that `choose` gives, then the other blocks."""
    check_attributes(func)
    func = prepared(func, target)
    if target.kind.name != "llvm" and not func.attrs.get("tirx.is_scheduled"):
        func = as_written.in_blocks(func)
    parts = parts_of(func)
    if any(hopper.is_slowed_by_gate(part.matmul, target) for part in parts):
        parts = parts_of(func := func.with_attr(GATES_APART, True))
    parts = [part for part in parts if family_for(part.matmul, target)]
    outcomes = [_schedule_part(part, target, FAMILIES, choose) for part in parts]
    if any(x.family is warp_family.FAMILY for x in outcomes):  # a function is lowered by one route
        reason = "another matmul of its function needs a warp-level schedule: give each a function of its own"
        outcomes = [
            _schedule_part(part, target, [warp_family.FAMILY], by_heuristic, reason)
            if isinstance(outcome.config, TileConfig)
            else outcome
            for part, outcome in zip(parts, outcomes, strict=True)
        ]
    pairs = [*zip(parts, outcomes, strict=True)]
    for number, (part, outcome) in enumerate(pairs):
        if outcome.reason:
            report(Fallback(part.matmul.total.block.name_hint, outcome.config, outcome.reason, number))
    func = with_parts(func, [(part, outcome.func) for part, outcome in pairs if outcome.family])
    failed = {part.original.product.output for part, outcome in pairs if not outcome.family}
    if func.attrs.get("tirx.is_scheduled"):
        return func
    if target.kind.name != "llvm":
        func = _without_tensor_cores(func, failed, report)
    result = in_sections(as_written.serialize_collisions(func), partial(schedule_remaining, target=target))
    as_written.warn_of_single_threads(func, result)
    return as_written.start_empty_sums(result)


@dataclass(frozen=True)
class _Outcome:
    reason: str  # why it is not the first choice, if it is not
    family: Family | None = None
    config: Any = None
    func: tirx.PrimFunc = None


def _schedule_part(
    part: Part, target: Target, families: Sequence[Family], choose: Chooser, reason: str = ""
) -> _Outcome:
    """With the first config that works."""
    for family in (x for x in families if x.accepts(part.matmul, target)):
        for config in _with_fewer_stages((by_heuristic if reason else choose)(family, part.original, target)):
            try:
                own = family if type(config) is family.config else family_of(config)  # a record may differ
                return _Outcome(reason, own, config, _applied(part, own, config, target))
            except Exception as error:  # TVM's own are of many classes
                reason = reason or f"{config} failed: {summary(error)}"
    return _Outcome(reason)


def _with_fewer_stages(config: Any) -> list[Any]:
    """A family can only estimate the shared memory that TVM will plan."""
    stages = getattr(config, "stages", 0)
    return [config, *(replace(config, stages=x) for x in dict.fromkeys((stages // 2, 2)) if 2 <= x < stages)]


def _applied(part: Part, family: Family, config: Any, target: Target) -> tirx.PrimFunc:
    sch = s_tir.Schedule(part.func)
    family.apply(sch, part.matmul, config, target)
    (result,) = sch.mod.functions.values()
    if _trying_out.get():
        alone = schedule_remaining(part.with_true_names(result), target).with_attr("global_symbol", "main")
        build.assembly(tvm.IRModule({"main": alone}), target)
    return result


def _without_tensor_cores(
    func: tirx.PrimFunc, failed: set[Any], report: Callable[[Fallback], None]
) -> tirx.PrimFunc:
    """Gives each matmul that is left loops that a GPU can run, and reports it unless it has `failed`."""
    if not slow_matmuls(func):
        return func
    func = untangle.attach_inits(untangle.untangle(func))
    matmuls = [part.original for part in parts_of(func)]
    silent = failed | {x.total.output for x in matmuls if x.scale_block}  # two scales look like a product too
    for slow in slow_matmuls(func):
        if func.attrs.get(CACHED) and formats_in(func):
            raise Error(f"this FP8 matmul cannot use tensor cores: {slow.obstacle}")
        if slow.output not in silent:
            report(Fallback(slow.name, None, slow.obstacle))
    new = [*map(as_written.as_one_sum, matmuls)]
    return untangle.with_stages(func, {x: y for each in new for x, y in each.items()}) if any(new) else func
