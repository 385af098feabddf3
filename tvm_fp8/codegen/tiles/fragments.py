"""Distributes fragments: each local buffer becomes registers, and each fragment nest a loop over them."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import tvm_ffi
from tvm import tirx

from ...hardware.targets import Feature
from ...ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    all_of,
    ceil_div,
    find,
    like,
    rewrite,
    seq,
    static,
    substitute,
    uses,
    when,
)
from ...legalize.values import opaque
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.layout import FragmentLayout
from ...tensor_intrin.table import INSTRUCTIONS
from . import columns, marks, ops, panels
from .exchange import Exchange
from .kernel import (
    COLUMN_GROUP,
    GROUP_VALUES,
    Kernel,
    Nest,
    registers,
    rewrite_loops,
    unrolled,
    with_body,
)

_PAIR, _ROW_LANES = columns.PAIR, columns.ROW_LANES
_MOST_EARLY_LOADS = 16


def distribute_fragments(kernel: Kernel) -> Kernel:
    """A thread keeps its own values of each fragment. Stores become panels where TMA can take them.

    sum: [128, 128]                           sum: [64]
    mma_async(sum, a, b)                 ->   mma(sum, a, b)
    for fragment in 128:; out = f(sum)        store_panel(words, out)
    """
    return _Distributor(kernel).run()


@dataclass(frozen=True)
class Fragment:
    """A nest over one fragment, and where a thread's values lie in it."""

    nest: Nest
    thread: Expr
    layout: FragmentLayout  # of the instruction's sums

    @property
    def has_columns(self) -> bool:
        """Else it is a vector: a thread holds one value for each of its rows, or of its columns."""
        return len(self.nest.loops) > 1

    @property
    def is_of_columns(self) -> bool:
        return marks.has(self.nest.loops[0], marks.COLUMNS)

    @property
    def width(self) -> int:
        return self.nest.extents[-1] if self.has_columns or self.is_of_columns else COLUMN_GROUP

    @property
    def values(self) -> int:
        return self.layout.with_width(self.width).values // (1 if self.has_columns else _PAIR)

    def at(self, node: Any, value: Expr) -> Any:
        if self.is_of_columns:
            _, column = self.layout.with_width(self.width).coordinate(self.thread, columns.value_in(value))
            return substitute(node, {self.nest.variables[0]: column})
        place = self.layout.with_width(self.width).coordinate(
            self.thread, value if self.has_columns else value * _PAIR
        )
        return substitute(node, dict(zip(self.nest.variables, place, strict=False)))

    def compared(self, test: Any) -> Expr:
        """`column < limit`, with the thread's share moved to the limit: a mask then holds no registers."""
        column = self.nest.variables[-1]
        if not self.has_columns or not test.a.same_as(column) or uses(test.b, column):
            return test
        share = like(column, self.layout.coordinate(self.thread, 0)[1])
        return column - share < opaque(test.b - share)

    def register(self, indices: Any, value: Expr) -> Expr:
        """Where this thread keeps that value of a local buffer, which may be a vector."""
        if self.reduces(indices, 0):
            return columns.register_of(value)
        return value // _PAIR % _PAIR if self.reduces(indices) else value

    def reduces(self, indices: Any, axis: int = 1) -> bool:
        return self.has_columns and not uses(list(indices), self.nest.variables[axis])


class _Distributor:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.analyzer = kernel, kernel.analyzer()
        self.pieces: dict[tuple[Any, ...], Buffer] = {}
        self.added: list[Buffer] = []
        self.early: list[Stmt] | None = None  # inside the K loop: loads to start before its MMAs
        self.exchange = Exchange(kernel)
        self.origin = dict.fromkeys(
            (kernel.rank, kernel.warpgroup, *(x.loop_var for x in find(kernel.body, tirx.For))), 0
        )

    def run(self) -> Kernel:
        body = ops.AsyncMma.rewrite(self.kernel.body, self.mma)
        body = rewrite_loops(body, marks.STAGES, self.k_loop)
        body = rewrite_loops(body, marks.FRAGMENT, self.nest)
        body = self.exchange.connect(rewrite(body, Load, self.own_value))
        kernel = replace(self.kernel, split_k=bool(self.exchange.inboxes))
        for inbox in self.exchange.inboxes.values():
            kernel = kernel.stored(inbox, overlaid=self.exchange.is_overlaid)
        return kernel.changed(body, [*self.added, *self.exchange.buffers])

    def allocate(self, name: str, count: int, dtype: Any) -> Buffer:
        self.added.append(registers(name, count, str(dtype)))
        return self.added[-1]

    def piece(self, buffer: Buffer, indices: Any, count: int) -> Buffer:
        """The registers of the fragment of a local buffer that holds these indices."""
        key = (buffer, *[int(self.analyzer.simplify(substitute(x, self.origin))) for x in indices])
        if key not in self.pieces:
            self.pieces[key] = self.allocate(buffer.name.removesuffix("_local"), count, buffer.dtype)
        return self.pieces[key]

    def holder(self, buffer: Buffer, indices: Any, count: int) -> tuple[Buffer, int]:
        """As `piece`, for a read that may start within a fragment. Also gives the registers before it."""
        *outer, column = (int(self.analyzer.simplify(substitute(x, self.origin))) for x in indices)
        for (other, *corner), piece in self.pieces.items():
            skipped = (column - corner[-1]) // _PAIR
            if other.same_as(buffer) and corner[:-1] == outer and 0 < skipped <= int(piece.shape[0]) - count:
                return piece, skipped
        return self.piece(buffer, indices, count), 0

    def own_value(self, load: Any) -> Expr:
        """An operand's decode names each of a thread's values by where the first thread has it."""
        pieces = [(key[1:], x) for key, x in self.pieces.items() if key[0].same_as(load.source)]
        for corner, piece in pieces:
            offsets = [
                int(substitute(x, self.origin)) - at for x, at in zip(load.indices, corner, strict=True)
            ]
            count = int(piece.shape[0])
            layout = self.kernel.layout.with_width(max(count * _PAIR, COLUMN_GROUP))
            for value in range(count):
                place = (
                    layout.coordinate(0, value) if count > _PAIR else layout.coordinate(0, value * _PAIR)[:1]
                )
                if offsets == [0] * (len(offsets) - len(place)) + [*place]:
                    return piece[value]
        assert not pieces, "the decode has checked that it is the thread's own"
        return load

    def mma(self, step: ops.AsyncMma) -> ops.Mma:
        layout = INSTRUCTIONS[step.instruction].d.layout
        assert layout is not None
        piece = self.piece(step.d.source, step.d.indices, layout.values)
        scales = step.row_scales, step.column_scales, step.scale_byte
        return ops.Mma(piece[0], *step.operands, True, None, *scales, step.instruction)

    def k_loop(self, loop: Any) -> Stmt:
        self.early = []
        body = rewrite_loops(loop.body, marks.FRAGMENT, self.nest)
        early, self.early = self.early, None
        return with_body(loop, seq(*early, body))

    def nest(self, loop: Any) -> Stmt:
        nest = Nest.parse(loop, marks.FRAGMENT)
        assert nest is not None
        fragment = Fragment(nest, self.kernel.thread, self.kernel.layout)
        before: list[Stmt] = []
        if nest.buffer.scope() == "local":
            piece, value = (
                self.piece(nest.buffer, nest.indices, fragment.values),
                self.reader(fragment, before, True),
            )
            if fragment.reduces(nest.indices, 0):
                steps, buffers = columns.maxima(self.kernel, piece, lambda v: value(v).b)
                self.added += buffers
                return seq(*before, steps)
            if fragment.reduces(nest.indices):
                return seq(*before, *self.reduction(fragment, piece, value))
            return seq(
                *before, unrolled("v", fragment.values, lambda v: tirx.BufferStore(piece, value(v), [v]))
            )
        by_tma = fragment.has_columns and self.kernel.architecture.has(Feature.TMA)
        if by_tma and (plan := panels.plan(nest, self.analyzer)):
            value = self.reader(fragment, before, True)
            return seq(*before, *plan.stores(value, self.allocate))
        value = self.reader(fragment, before, False)
        once = None if fragment.has_columns else self.kernel.thread % _ROW_LANES == 0
        if fragment.is_of_columns:
            once = tirx.all(self.kernel.warpgroup == 0, self.kernel.thread < _ROW_LANES)
        store = when(
            all_of((*nest.guards, once)), tirx.BufferStore(nest.buffer, nest.value, list(nest.indices))
        )

        def put(v: Expr) -> Stmt:
            return rewrite(
                fragment.at(store, v),
                tirx.BufferStore,
                lambda s: tirx.BufferStore(s.buffer, value(v), s.indices),
            )

        return seq(*before, unrolled("v", fragment.values, put))

    def reduction(self, fragment: Fragment, piece: Buffer, value: Any) -> list[Stmt]:
        """Every lane of a row ends with the row's result."""
        combine, old = type(fragment.nest.value), fragment.nest.buffer[fragment.nest.indices]
        term = "b" if tvm_ffi.structural_equal(fragment.nest.value.a, old) else "a"
        # Each lane has the old result, so only the new terms are shared. Two chains a row hide their latency.
        chains = self.allocate("terms", GROUP_VALUES, piece.dtype)
        rows = self.allocate("terms", _PAIR, piece.dtype)

        def each(buffer: Buffer, rule: Any, count: int = _PAIR, first: int = 0) -> Stmt:
            size = int(buffer.shape[0])
            return unrolled("v", count, lambda v: tirx.BufferStore(buffer, rule(v + first), [v % size]))

        def chained(v: Expr) -> Expr:
            return combine(chains[v % GROUP_VALUES], getattr(value(v), term))

        rest = fragment.values - GROUP_VALUES
        return [
            each(chains, lambda v: getattr(value(v), term), GROUP_VALUES),
            *([each(chains, chained, rest, GROUP_VALUES)] if rest else []),
            each(rows, lambda v: combine(chains[2 * v], chains[2 * v + 1])),
            *columns.across_lanes(rows, combine, 1, 2),
            each(piece, lambda v: combine(piece[v], rows[v])),
        ]

    def reader(self, fragment: Fragment, before: list[Stmt], clamp: bool) -> Any:
        """value index -> the nest's value there. With `clamp`, it can be evaluated outside the output."""
        v = tirx.Var("v", "int32")

        def on_load(load: Any) -> Expr:
            buffer = load.source
            if buffer.scope() == "local":
                if not self.exchange.is_remote(load):
                    piece, skipped = self.holder(buffer, load.indices, fragment.values)
                    return piece[fragment.register(load.indices, v) + skipped]
                own = self.piece(buffer, self.exchange.own_indices(load), 0)
                return self.exchange.read(load, own, fragment.values, v)
            if buffer.scope() == SHARED:
                return self.load_early(fragment, load, before, v) if fragment.has_columns else load
            if not clamp:
                return load
            pairs = zip(load.indices, buffer.shape, strict=True)
            return buffer[tuple(clamped(x, n, self.analyzer) for x, n in pairs)]

        template = rewrite(rewrite(fragment.nest.value, Load, on_load), tirx.LT, fragment.compared)
        return lambda value: fragment.at(substitute(template, {v: value}), value)

    def load_early(self, fragment: Fragment, load: Any, before: list[Stmt], v: Expr) -> Expr:
        """A scale that many values share is read once. In the K loop, that hides behind the MMAs."""
        row, column = fragment.nest.variables
        run = self.constant_run(load, column, fragment.width)
        rows, runs = _PAIR if uses(load, row) else 1, ceil_div(fragment.width, run)
        if run % COLUMN_GROUP or rows * runs > _MOST_EARLY_LOADS:
            return load
        held = self.allocate(load.source.name + "_held", rows * runs, load.source.dtype)

        def fetch(at: Expr) -> Stmt:
            value = fragment.at(substitute(load, {column: at // rows * run}), at % rows * _PAIR)
            return tirx.BufferStore(held, value, [at])

        (before if self.early is None else self.early).append(unrolled("s", rows * runs, fetch))
        return held[v // GROUP_VALUES * COLUMN_GROUP // run * rows + v // _PAIR % rows]

    def constant_run(self, load: Any, column: Any, width: int) -> int:
        """Over how many columns the load stays the same: (192 * tile + column) // 128 does over 64."""
        run = width if not uses(load, column) else 0

        def on_division(division: Any) -> Expr:
            nonlocal run
            start, divisor = self.analyzer.simplify(division.a - column), static(division.b)
            if uses(start, column) or not divisor:
                return division
            known = self.analyzer.modular_set(start)
            run = gcd(run, divisor, known.coeff, known.base)
            return start

        return 1 if uses(rewrite(list(load.indices), tirx.FloorDiv, on_division), column) else run


def clamped(index: Expr, extent: Expr, analyzer: Any) -> Expr:
    if not analyzer.can_prove(index < extent):
        index = tirx.min(index, like(index, extent - 1))
    return index if analyzer.can_prove(index >= 0) else tirx.max(index, like(index, 0))
