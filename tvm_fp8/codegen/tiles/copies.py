"""Gives each copy into shared memory to the copy engine if it can take it, else to one spare warp."""

from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from tvm import tirx

from ...ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    all_of,
    bits,
    ceil_div,
    itemsize,
    like,
    only_clips,
    seq,
    substitute,
    uses,
    when,
    zero_filled,
)
from ...tensor_intrin.ops import MMA_ASYNC
from . import marks, ops
from .kernel import (
    FETCH,
    LOAD,
    SWIZZLE_ROWS,
    WARP,
    Kernel,
    Nest,
    calls,
    in_role,
    redirect,
    rewrite_loops,
    serial,
    shared,
)

TMA_ALIGNMENT = 16  # bytes: of a tensor's rows, and of a box's first column
TMA_DESTINATION_ALIGNMENT = 128
TMA_MOST_BOX = 256  # elements along one dimension
TMA_MOST_DIMENSIONS = 5
TMA_SUB_BYTE_ROW = 128  # FP6 and FP4 rows come in multiples of this many values
_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Box:
    """The part of a global tensor that the last loops of a nest sweep."""

    buffer: Buffer
    corner: list[Expr]

    def aligned(self, analyzer: Any) -> bool:
        return bool(analyzer.can_prove(self.corner[-1] % row_unit(self.buffer.dtype) == 0))


def row_unit(dtype: Any) -> int:
    """The values that a tensor's rows, and a box's first column, must be a multiple of."""
    return TMA_ALIGNMENT * 8 // bits(dtype) if itemsize(dtype) else TMA_SUB_BYTE_ROW


def swept_box(buffer: Buffer, indices: Any, variables: list[Any], analyzer: Any) -> Box | None:
    """None unless each variable walks one of the last dimensions, and the copy engine can address them."""
    outer, inner = list(indices)[: -len(variables)], list(indices)[-len(variables) :]
    if len(inner) < len(variables) or len(indices) > TMA_MOST_DIMENSIONS or buffer.strides:
        return None
    corner = [analyzer.simplify(x) for x in (*outer, *(x - v for x, v in zip(inner, variables, strict=True)))]
    pitched = analyzer.can_prove(buffer.shape[-1] % row_unit(buffer.dtype) == 0)
    return (
        Box(buffer, corner)
        if pitched and buffer.scope() == "global" and not uses(corner, *variables)
        else None
    )


def source_box(nest: Nest, dimensions: int, analyzer: Any) -> Box | None:
    """The box that a copy reads, if its guards only do what the copy engine does: fill with zeros."""
    load, guards = zero_filled(nest.value)
    if not isinstance(load, Load) or len(nest.loops) < dimensions:
        return None
    if not all(only_clips(g, load.source, load.indices, analyzer) for g in (*guards, *nest.guards)):
        return None
    variables = nest.variables[-dimensions:]
    dense = all(
        analyzer.can_prove_equal(x, v) for x, v in zip(nest.indices[-dimensions:], variables, strict=True)
    )
    return swept_box(load.source, load.indices, variables, analyzer) if dense else None


def lower_copies(kernel: Kernel) -> Kernel:
    analyzer = kernel.analyzer()
    operands = {ops.target_of(x).source for call in calls(kernel.body, MMA_ASYNC) for x in call.args[2:4]}
    each_k_tile = {
        loop.loop_var for k in kernel.loops(marks.STAGES) for loop in kernel.changed(k).loops(marks.COPY)
    }
    shifted: dict[Buffer, tuple[Buffer, Expr]] = {}
    halved = _halved_operands(kernel)
    # The copy engine pads each 16 values of FP6 or FP4 to 16 bytes, as the tensor cores want them.
    resized = {
        x: shared(x.name, [*x.shape[:-2], x.shape[-2] // (1 + (x in halved)), x.shape[-1]], "uint8")
        for x in operands
        if x in halved or not itemsize(x.dtype)
    }

    def on_copy(loop: Any) -> Stmt:
        nest = Nest.parse(loop, marks.COPY)
        assert nest is not None
        if nest.buffer in operands:
            return _load_operand(kernel, nest, analyzer, nest.buffer in halved)
        if loop.loop_var not in each_k_tile:
            return _fetch(kernel, nest, asynchronous=False)
        # What a copy's own guards skip is undefined, so the engine may fill that too.
        box = source_box(replace(nest, guards=()), 1, analyzer) if prod(nest.extents[:-1]) == 1 else None
        if box is None:
            return _fetch(kernel, nest, asynchronous=True)
        buffer, skipped, loads = _load_row(nest, box, analyzer)
        shifted[nest.buffer] = buffer, skipped
        return loads

    def shift(buffer: Buffer, indices: list[Expr]) -> Any:
        if buffer not in shifted:
            return (resized[buffer], indices) if buffer in resized else None
        return shifted[buffer][0], [indices[-1] + like(indices[-1], shifted[buffer][1])]

    body = redirect(rewrite_loops(kernel.body, marks.COPY, on_copy), shift)
    return kernel.changed(
        body, [*(buffer for buffer, _ in shifted.values()), *sorted(resized.values(), key=lambda x: x.name)]
    )


def _halved_operands(kernel: Kernel) -> set[Buffer]:
    """Each block of a pair holds half of the rows of the instruction's second operand."""
    mmas = calls(kernel.body, MMA_ASYNC) if kernel.issued_for > 1 else []
    return {ops.target_of(call.args[3 - int(call.args[4])]).source for call in mmas}


def _load_operand(kernel: Kernel, nest: Nest, analyzer: Any, halved: bool) -> Stmt:
    box = source_box(nest, 2, analyzer)
    assert box is not None
    *outer, rows, columns = nest.extents
    same_for_all = not uses(box.corner, kernel.rank) and rows % (kernel.cluster * SWIZZLE_ROWS) == 0
    blocks = kernel.cluster if same_for_all and kernel.issued_for == 1 else 1
    if halved:
        rows //= 2
        box = Box(
            box.buffer,
            [*box.corner[:-2], box.corner[-2] + like(box.corner[-2], kernel.rank * rows), box.corner[-1]],
        )
    height = next(h for h in range(TMA_MOST_BOX * blocks, 0, -SWIZZLE_ROWS * blocks) if rows % h == 0)
    loads, depth = [], marks.value(nest.loops[0], marks.PREFETCH, 0)
    for *at, row in product(*map(range, outer), range(0, rows, height)):
        *leading, top, left = box.corner
        source = ops.address(box.buffer, *leading, top + row, left)
        load = ops.LOAD_TILE(
            ops.address(nest.buffer, *nest.indices), source, height, columns, blocks, ops.UNSET
        )
        steps = [load, *([ops.PREFETCH_TILE(depth, source, height, columns, blocks)] if depth else [])]
        loads += substitute(steps, dict(zip(nest.variables, (*at, row, 0), strict=True)))
    return in_role(LOAD, *loads)


def _load_row(nest: Nest, box: Box, analyzer: Any) -> tuple[Buffer, Expr, Stmt]:
    """A box must start on 16 bytes. If this one may not, it starts earlier and its readers skip ahead."""
    unit = TMA_ALIGNMENT // itemsize(nest.buffer.dtype)
    *leading, first = box.corner
    skipped = like(first, 0) if box.aligned(analyzer) else first % unit
    spare = 0 if box.aligned(analyzer) else unit
    length = ceil_div(nest.extents[-1], unit) * unit + spare
    buffer = shared(nest.buffer.name, [max(length, int(nest.buffer.shape[-1]) + spare)], nest.buffer.dtype)
    loads = [
        ops.LOAD_TILE(
            ops.address(buffer, at),
            ops.address(box.buffer, *leading, first - skipped + at),
            1,
            min(TMA_MOST_BOX, length - at),
            1,
            ops.UNSET,
        )
        for at in range(0, length, TMA_MOST_BOX)
    ]
    return buffer, skipped, in_role(LOAD, *loads)


def _fetch(kernel: Kernel, nest: Nest, asynchronous: bool) -> Stmt:
    """The lanes of one warp take the elements in turn."""
    turn, count = tirx.Var("turn", "int32"), prod(nest.extents)
    element = turn * WARP + kernel.thread % WARP
    place = {
        v: element // prod(nest.extents[at + 1 :]) % nest.extents[at] for at, v in enumerate(nest.variables)
    }
    load, guards = zero_filled(nest.value)
    if asynchronous and isinstance(load, Load) and itemsize(load.source.dtype) == 4:
        valid = all_of((*nest.guards, *guards, tirx.const(True, "bool")))
        source = ops.address(load.source, *load.indices)
        copy = seq(ops.COPY_WORD(ops.address(nest.buffer, *nest.indices), source, valid))
    else:
        valid = all_of(nest.guards)
        value = nest.value if valid is None else tirx.if_then_else(valid, nest.value, like(nest.value, 0))
        copy = tirx.BufferStore(nest.buffer, value, list(nest.indices))
    body = when(element < count if count % WARP else None, substitute(copy, place))
    return in_role(FETCH, serial(turn, ceil_div(count, WARP), body, {"pragma_unroll": _LOADS_IN_FLIGHT}))
