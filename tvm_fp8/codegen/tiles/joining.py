"""Joins the short blocks of K in an operand's tile, so that tensor copies move whole lines."""

from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, all_of, dtype_of, find, rewrite, static, substitute, when
from ...tensor_intrin.asynchronous import SHARED
from . import marks, ops
from .copies import source_box
from .kernel import Nest, analyzer_for, redirect, rewrite_loops, serial, shared, with_body

_JOINED = 128  # values of K


def join_blocks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """An operand's tile is [block, row, k] in the schedule, and [row, k] to the hardware.

    a: [4, 128, 32]   ->   a: [128, 128]
    """
    return func.with_body(rewrite_loops(func.body, marks.TILE, _join))


def _join(tiles: Stmt) -> Stmt:
    for buffer in dict.fromkeys(x.source for mma in ops.AsyncMma.within(tiles) for x in mma.operands):
        blocks, _, size = [1, *(static(extent) or 0 for extent in buffer.shape)][-3:]
        if buffer.scope() == SHARED and blocks > 1 and blocks * size == _JOINED:
            tiles = _joined(tiles, buffer, size) or tiles
    return tiles


def _joined(tiles: Stmt, buffer: Buffer, size: int) -> Stmt | None:
    """None unless the blocks follow each other in global memory too."""
    joined = shared(buffer.name, [*buffer.shape[:-3], buffer.shape[-2], _JOINED], buffer.dtype)

    def on_copy(loop: Any) -> Stmt:
        nest = Nest.parse(loop, marks.COPY)
        if nest is None or not nest.buffer.same_as(buffer) or len(nest.loops) < 3:
            return loop
        *outer, block, rows, k = nest.loops
        column = tirx.Var("column", dtype_of(k.loop_var))
        store = when(all_of(nest.guards), tirx.BufferStore(nest.buffer, nest.value, list(nest.indices)))
        body = substitute(store, {block.loop_var: column // size, k.loop_var: column % size})
        body = serial(column, _JOINED, body, dict(k.annotations))
        for around in (rows, *reversed(outer)):
            body = with_body(around, body)
        return body

    def place(old: Buffer, indices: list[Expr]) -> Any:
        if not old.same_as(buffer):
            return None
        *outer, block, row, k = indices
        return joined, [*outer, row, block * size + k]

    tiles = redirect(rewrite_loops(tiles, marks.COPY, on_copy), place)
    analyzer = analyzer_for(tiles)
    copies = filter(None, (Nest.parse(loop, marks.COPY) for loop in find(tiles, tirx.For)))
    if not any(x.buffer.same_as(joined) and source_box(x, 2, analyzer) for x in copies):
        return None
    return rewrite(
        tiles, tirx.AllocBuffer, lambda s: tirx.AllocBuffer(joined) if s.buffer.same_as(buffer) else s
    )
