"""Proves that steps can run in one kernel, a row at a time.

A row is a value of some outer axes that all the steps have. It is made of elements, which may form groups.

    sums[i] += x[i, k] * x[i, k]                 a value for the row
    y[i, j] = x[i, j] * rsqrt(sums[i])           one for each element
    amax[i, g] = max(y[i, g * 128 + k])          one for each group
    q[i, j] = y[i, j] / amax[i, j // 128]

A step may read what another one wrote only at its own element, or at that element's group or row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import tvm

from ..ir import Buffer, Expr, Var, ceil_div, conjuncts, find, only_clips, static, uses
from .steps import Step, offset, shape_of

MayAlias = Callable[[Buffer, Buffer], bool]


class Level(IntEnum):
    """What there is one value for."""

    ROW = 0
    GROUP = 1
    ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Member:
    step: Step
    rows: list[Any]  # its axes that name the row
    inner: list[Any]  # the others, outermost first
    level: Level  # of its output

    @property
    def turns(self) -> Level:
        """What it takes a turn for."""
        return Level.ELEMENT if self.step.reduced else self.level

    @property
    def width(self) -> Expr:
        return self.step.size(self.inner)


@dataclass(frozen=True)
class Fusion:
    rows: list[Expr]  # the extents of the outer axes
    width: Expr  # elements a row. Members may differ by the padding of the last group
    group: int | None  # elements a group
    members: list[Member]


def fuse(steps: Sequence[Step], rows: Sequence[Expr], width: Expr, may_alias: MayAlias) -> Fusion | None:
    """None if the steps must stay apart. Each writes a buffer of its own."""
    placed = [(step, _row_axes(step, rows)) for step in steps]
    if any(axes is None for _, axes in placed) or len({step.output for step in steps}) < len(steps):
        return None
    sizes = {static(x.size(x.reduced)) for x, _ in placed if x.reduced and len(x.spatial) > len(rows)}
    if len(sizes) > 1 or None in sizes:
        return None
    group = min(sizes, default=None)  # type: ignore[type-var]
    members = [_member(step, axes or [], width, group) for step, axes in placed]
    fusion = Fusion([*rows], width, group, [member for member in members if member])
    if len(fusion.members) < len(steps):
        return None
    for at, reader in enumerate(fusion.members):
        for turn, writer in enumerate(fusion.members):
            if writer is not reader and may_alias(reader.step.output, writer.step.output):
                return None
            for load in reader.step.loads:
                if may_alias(load.source, writer.step.output) and not _is_safe(fusion, load, at, turn):
                    return None
    return fusion


def _is_safe(fusion: Fusion, load: Any, reads_at: int, writes_at: int) -> bool:
    reader, writer = fusion.members[reads_at], fusion.members[writes_at]
    if writes_at < reads_at:  # the value comes from registers
        fits = load.source.same_as(writer.step.output) and writer.level <= reader.turns and _fills(writer)
    else:  # the thread that overwrites the element is the only one to read it
        fits = writer.level == reader.turns == Level.ELEMENT
    return (
        fits
        and _is_own(fusion, load.indices, reader, writer)
        and _is_own(fusion, writer.step.indices, writer, writer)
    )


def _is_own(fusion: Fusion, indices: Sequence[Expr], reader: Member, writer: Member) -> bool:
    """Whether these indices into the writer's output name the reader's own element, group or row."""
    step, rows = reader.step, dict(zip(writer.rows, reader.rows, strict=True))
    if sum(index in rows for index in writer.step.indices) != len(rows):
        return False
    inner, shape = list[Expr](), list[Expr]()
    for index, written, extent in zip(
        indices, writer.step.indices, shape_of(writer.step.output), strict=True
    ):
        if written not in rows:
            inner, shape = [*inner, index], [*shape, extent]
        elif not step.equal(index, rows[written]):
            return False
    position: Expr = step.position(reader.inner) if writer.level > Level.ROW else 0
    if writer.level == Level.GROUP and reader.turns == Level.ELEMENT:
        position = position // fusion.group
    return step.equal(offset(inner, shape), position)


def _fills(writer: Member) -> bool:
    """Whether it defines every element of its output, if it writes each at its own place."""
    step, size = writer.step, 1
    for extent in shape_of(step.output):
        size = extent * size
    guards = [] if step.reduced else conjuncts(step.guard)
    if not all(only_clips(guard, step.output, step.indices, step.analyzer) for guard in guards):
        return False
    if step.equal(step.size(step.spatial), size):
        return True
    rows = [(x, n) for x, n in zip(step.indices, shape_of(step.output), strict=True) if x in set(writer.rows)]
    rest = [n for x, n in zip(step.indices, shape_of(step.output), strict=True) if x not in set(writer.rows)]
    whole_rows = all(step.equal(step.extents[axis], extent) for axis, extent in rows)
    return (
        whole_rows
        and len(rest) == 1
        and not step.reduced
        and step.analyzer.can_prove(writer.width >= rest[0])
    )


def _row_axes(step: Step, rows: Sequence[Expr]) -> list[Any] | None:
    free, chosen = step.spatial, []
    for extent in rows:
        chosen += [axis for axis in free if step.equal(step.extents[axis], extent)][:1]
        free = [axis for axis in free if not uses(chosen, axis)]
    return chosen if len(chosen) == len(rows) else None


def _member(step: Step, rows: list[Any], width: Expr, group: int | None) -> Member | None:
    stored = {var: None for index in step.indices for var in find(index, Var) if var in step.extents}
    if len(stored) != len(step.spatial):
        return None
    inner = [axis for axis in stored if not uses(rows, axis)]
    analyzer, size = tvm.sym.Analyzer(), step.size([*inner, *step.reduced])

    def groups(elements: Expr) -> Expr:
        count = ceil_div(elements, group or 1)
        return count if isinstance(count, int) else analyzer.simplify(count)

    if step.reduced:
        level, fits = Level.GROUP if inner else Level.ROW, step.equal(groups(size), groups(width))
    elif not inner:
        level, fits = Level.ROW, True
    elif group and step.equal(size, groups(width)):
        level, fits = Level.GROUP, True
    else:
        level, fits = Level.ELEMENT, step.equal(groups(size), groups(width))
    return Member(step, rows, [*inner, *step.reduced], level) if fits else None
