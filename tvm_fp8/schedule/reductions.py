"""Gives each reduction of a function a kernel on a GPU, and fuses the steps around it into that kernel."""

import math
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from ..codegen.division import NARROWED_QUOTIENTS
from ..errors import summary
from ..ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    Var,
    all_of,
    bits,
    ceil_div,
    find,
    like,
    statements,
    static,
    substitute,
    uses,
)
from ..ir.blocks import plain_stages, root_block, spans, with_nests
from ..legalize.maxima import start_maxima_low
from ..match import untangle
from ..match.effects import effects_of
from . import row_kernel
from .fusion import Fusion, fuse
from .row_kernel import ACCESS_BITS, WARP, RowConfig
from .steps import Step, coordinates, inline, separate_tuples, shape_of, steps_of

MOST_THREADS = 1024
THREADS = 256  # where we are free to choose
EACH = 32  # elements a thread: enough loads in flight to hide memory's latency
MOST_ELEMENTS = EACH * MOST_THREADS  # in registers: a thread has 64 when there are that many
_MOST_LANES = 16

_UNKNOWN = 4096  # what a symbolic extent is taken for
_FEW_ROWS = 128  # fewer blocks leave multiprocessors idle
_LONG_ROW = 1 << 17  # one block would take longer over it than a second kernel does to start
_ENOUGH_BLOCKS = 2048
_ENOUGH_THREADS = 1 << 17
_SHORT_COLUMN = 256


def schedule_reductions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function itself, if it has none that threads can share."""
    root = root_block(func)
    if (root and (root.match_buffers or root.annotations)) or not _accumulates(
        plain := separate_tuples(func)
    ):
        return func
    plain = start_maxima_low(plain)  # while it can still tell a pool's padding
    plain = untangle.attach_inits(untangle.untangle(plain))
    if not root_block(plain):
        return func
    try:
        program = _Program(plain)
        if not any(isinstance(item, Step) and item.reduced for item in program.items):
            return func
        program.inline_maps()
        program.split_reductions()
        return program.scheduled().with_attr(NARROWED_QUOTIENTS, True)
    except Exception as error:  # TVM's own are of many classes
        message = f"reductions get one thread for each output, since their schedule failed: {summary(error)}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return func


def _accumulates(func: tirx.PrimFunc) -> bool:
    return bool(find(func.body, tirx.BufferStore, lambda store: uses(store.value, store.buffer)))


@dataclass(frozen=True)
class _Access:
    """How a reduction walks through the input of which each of its turns has an element."""

    vector: int
    across: bool  # neighbours in memory belong to different outputs


class _Program:
    """A function's nests in their order. Each item is a `Step`, or a nest that stays as it is."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.func, self.parameters = func, set(func.params)
        self.may_alias = effects_of(func).may_alias
        self.items: list[Any] = []
        stages = {stage.nest: stage for stage in plain_stages(func)}
        for nest in statements(root_block(func).body):
            steps = steps_of(stages[nest]) if nest in stages else []
            self.items += steps if steps and (not steps[0].reduced or _access(steps[0])) else [nest]

    def inline_maps(self) -> None:
        """Those that cost nothing to repeat, and those that are read in one place."""
        at = 0
        while at < len(self.items):
            step = self.items[at]
            if isinstance(step, Step) and (readers := self._takers(at)):
                self.items = [inline(step, x) if x in readers else x for x in self.items if x is not step]
            else:
                at += 1

    def _takers(self, at: int) -> set[Step]:
        step = self.items[at]
        indices = [x for x, n in zip(step.indices, shape_of(step.output), strict=True) if static(n) != 1]
        if (
            step.reduced
            or step.guard is not None
            or step.output in self.parameters
            or step.reads(step.output)
        ):
            return set()
        shape = [n for n in shape_of(step.output) if static(n) != 1]
        if not spans(tirx.decl_buffer(shape), indices, step.extents):
            return set()
        users = [turn for turn, x in enumerate(self.items) if x is not step and _touches(x, step.output)]
        between = self.items[at + 1 : max(users, default=at) + 1]
        if not users or users[0] < at or not all(isinstance(x, Step) for x in between):
            return set()
        sources = [step.output, *(load.source for load in step.loads)]
        if any(self.may_alias(x.output, source) for x in between for source in sources):
            return set()
        readers = [self.items[turn] for turn in users]
        value = step.value
        while isinstance(value, tirx.Cast):
            value = value.value
        if isinstance(value, Load | tirx.IntImm | tirx.FloatImm) and len(step.loads) <= 1:
            return set(readers)
        once = sum(load.source.same_as(step.output) for x in readers for load in x.loads) == 1
        # What is derived from a reduction is computed once for its row or group, and not for each element.
        repeats = _guess(readers[0].size(readers[0].extents)) >= 2 * _guess(step.size(step.extents))
        derived = any(isinstance(x, Step) and step.reads(x.output) for x in self.items[:at])
        return set(readers) if once and not (repeats and derived) else set()

    def split_reductions(self) -> None:
        """Neighbours that do not depend on each other then share both kernels."""
        items: list[Any] = []
        finals: list[Step] = []
        for item in self.items:
            parts = _split(item) if isinstance(item, Step) and item.reduced else None
            sources = [load.source for load in item.loads] if parts else []
            if not parts or any(self.may_alias(x.output, source) for x in finals for source in sources):
                items, finals = items + finals, []
            items.append(parts[0] if parts else item)
            finals += parts[1:] if parts else []
        self.items = items + finals

    def scheduled(self) -> tirx.PrimFunc:
        nests, done = list[Stmt](), 0
        for at, item in enumerate(self.items):
            if at >= done and isinstance(item, Step) and item.reduced:
                first, fusion = self._largest_fusion(done, at)
                end = first + len(fusion.members) if fusion else at + 1
                nests += map(_nest, self.items[done:first])
                nests.append(self._kernel(fusion, item, first, end) if fusion else item.nest())
                done = end
        nests += map(_nest, self.items[done:])
        outputs = [item.output for item in self.items if isinstance(item, Step)]
        used = set(find(nests, Var)) - self.parameters
        allocated = dict.fromkeys([*root_block(self.func).alloc_buffers, *outputs])
        return with_nests(self.func, nests, [buffer for buffer in allocated if buffer in used])

    def _largest_fusion(self, lowest: int, at: int) -> tuple[int, Fusion | None]:
        """Of neighbouring steps around a reduction. Its last output axis may count the groups of a row."""
        anchor, items = self.items[at], self.items
        others = [turn for turn, item in enumerate(items) if not isinstance(item, Step)]
        lowest = max([lowest, *(turn + 1 for turn in others if turn < at)])
        highest = min([len(items), *(turn for turn in others if turn > at)])
        best: tuple[int, Fusion | None] = at, None
        for inner in range(min(len(anchor.spatial), 1) + 1):
            outer = anchor.spatial[: len(anchor.spatial) - inner]
            rows = [anchor.extents[axis] for axis in outer]
            width = anchor.size(axis for axis in anchor.extents if not uses(outer, axis))

            def attempt(first: int, end: int) -> Fusion | None:
                fusion = fuse(items[first:end], rows, width, self.may_alias)  # noqa: B023
                return fusion if fusion and (fusion.group is None or _has_teams(fusion, anchor)) else None

            end = next((end for end in range(highest, at, -1) if attempt(at, end)), at)
            first = next((first for first in range(lowest, at) if attempt(first, end)), at)
            if end - first > (len(best[1].members) if best[1] else 0) and end > at:
                best = first, attempt(first, end)
        return best

    def _kernel(self, fusion: Fusion, anchor: Step, first: int, end: int) -> Stmt:
        outside = self.items[:first] + self.items[end:]
        outputs = [member.step.output for member in fusion.members]
        stored = {x for x in outputs if x in self.parameters or any(_touches(item, x) for item in outside)}
        return row_kernel.kernel(fusion, _config(fusion, anchor), stored)


def _nest(item: Any) -> Stmt:
    return item.nest() if isinstance(item, Step) else item


def _touches(item: Any, buffer: Buffer) -> bool:
    return item.output.same_as(buffer) or item.reads(buffer) if isinstance(item, Step) else uses(item, buffer)


def _guess(size: Expr) -> int:
    if (known := static(size)) is not None:
        return known
    wide = substitute(size, {var: _UNKNOWN for var in find(size, Var)})
    return abs(static(tvm.sym.Analyzer().simplify(wide)) or _UNKNOWN**2)


def _access(step: Step) -> _Access | None:
    """None if outputs share all of their inputs, as in a matmul: a thread for each then suits better."""
    streams = [load for load in step.loads if all(uses(load, axis) for axis in step.extents)]
    if not streams:
        return None
    load = max(streams, key=lambda x: bits(x.source.dtype))
    moving = [index for index in load.indices if uses(index, *step.extents)][-1]
    last = step.reduced[-1]
    if not uses(moving, *step.reduced):
        return _Access(1, True)
    vector = min(ACCESS_BITS // max(bits(load.source.dtype), 8), _MOST_LANES)
    analyzer, lane = tvm.sym.Analyzer(), Var("lane", last.ty)
    while vector > 1:
        analyzer.bind(lane, tvm.ir.Range(like(lane, 0), like(lane, vector)), True)
        indices = substitute(load.indices, {last: last * vector + lane})
        whole = row_kernel.is_run(step.extents[last] + lane, lane, vector, analyzer)
        if whole and row_kernel.moves_vectors(load.source, indices, lane, vector, analyzer):
            break
        vector //= 2
    return _Access(vector, False)


def _split(step: Step) -> tuple[Step, Step] | None:
    """Into partial results over slices and the reduction of those, if its outputs alone would idle the GPU.

    total += x[k]      ->     partial[s] += x[s * length + k] if that exists;  total += partial[s]
    """
    access, size = _access(step), step.size(step.reduced)
    rows, width = math.prod(_guess(step.extents[axis]) for axis in step.spatial), _guess(size)
    if access and access.across:
        wanted, unit, long = _ENOUGH_THREADS // rows, EACH, width >= _SHORT_COLUMN
    else:
        wanted, unit = _ENOUGH_BLOCKS // rows, THREADS * EACH
        long = rows < _FEW_ROWS and (width >= _LONG_ROW or (rows == 1 and static(size) is None))
        long = long or (rows == 1 and width > MOST_ELEMENTS)
    if not long or wanted < 2:
        return None
    model = step.reduced[0]
    part, turn = Var("part", model.ty), Var("turn", model.ty)
    length = tirx.max(like(model, ceil_div(size, wanted * unit)), 1) * unit
    count = ceil_div(like(model, size), length)
    position, shape = part * length + turn, [step.extents[axis] for axis in step.reduced]
    axes = dict(zip(step.reduced, coordinates(position, shape), strict=True))
    value, guard = substitute([step.value, step.guard], axes)
    outer = {axis: step.extents[axis] for axis in step.spatial}
    room = like(model, static(count) or wanted)
    held = tirx.decl_buffer([*outer.values(), room], step.output.dtype, f"{step.name}_partial")
    tasks = {part: count, **outer} if access and access.across else {**outer, part: count}
    guard, place = all_of([position < size, guard]), [*outer, part]
    first = Step(
        step.name, {**tasks, turn: length}, held, place, value, guard, (turn,), step.combine, step.start
    )
    present = None if static(count) else part < count
    last = replace(
        step, extents={**outer, part: room}, value=held[tuple(place)], guard=present, reduced=(part,)
    )
    return first, last


def _has_teams(fusion: Fusion, anchor: Step) -> bool:
    """Whether a warp holds a group."""
    access = _access(anchor)
    return (fusion.group or 0) <= EACH * WARP and not (access and access.across)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _config(fusion: Fusion, anchor: Step) -> RowConfig:
    access = _access(anchor) or _Access(1, False)
    width = static(fusion.width) or sys.maxsize
    if access.across and math.prod(map(_guess, fusion.rows)) >= THREADS:
        return RowConfig(1, 1, min(width, EACH if width <= EACH else EACH // 2), THREADS)
    vector = math.gcd(access.vector, fusion.group or 0)
    unit = fusion.group or (width if width <= MOST_ELEMENTS else THREADS * EACH)
    # A warp's load should fill whole sectors, so short rows and groups give a thread fewer elements.
    each = EACH if unit > EACH and vector > 1 else EACH // 2
    team = min(ceil_div(unit, each), WARP if fusion.group else MOST_THREADS)
    team = _whole(team)
    threads = team
    if fusion.group:
        threads *= ceil_div(width, fusion.group)
        gathers = any(x.step.reduced and len(x.step.spatial) == len(x.rows) for x in fusion.members)
        threads = _whole(threads) if threads <= (MOST_THREADS if gathers else THREADS) else THREADS
    blocks = THREADS // threads if threads <= WARP else 1
    if not fusion.rows:
        blocks = max(WARP // threads, 1)
    return RowConfig(vector, threads, ceil_div(unit, team * vector), blocks, team if fusion.group else None)


def _whole(threads: int) -> int:
    """So that a row takes whole warps, or a warp whole rows."""
    return _power_of_two(threads) if threads <= WARP else ceil_div(threads, WARP) * WARP
