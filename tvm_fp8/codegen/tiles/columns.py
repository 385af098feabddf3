"""The maximum of each of a tile's columns, whose rows lie in every warp of the block."""

from collections.abc import Callable

from tvm import tirx
from tvm.script import tirx as T

from ...ir import Buffer, Expr, Stmt, seq, when
from . import ops
from .kernel import ALL_LANES, GROUP_VALUES, WARP, Kernel, registers, shared, unrolled

PAIR = 2  # neighbouring columns that one thread holds, in each of as many rows
ROW_LANES = 4  # neighbouring lanes that share a row


def register_of(value: Expr) -> Expr:
    """Where a thread keeps the column of that one of its values, in a vector of columns."""
    return value // GROUP_VALUES * PAIR + value % PAIR


def value_in(register: Expr) -> Expr:
    """The inverse, for the thread's first row."""
    return register // PAIR * GROUP_VALUES + register % PAIR


def across_lanes(piece: Buffer, combine: type, *distances: int) -> list[Stmt]:
    """Combines each register with that of the lanes whose numbers differ in these bits."""

    def step(distance: int) -> Stmt:
        def one(v: Expr) -> Stmt:
            other = getattr(T.cuda, "__shfl_xor_sync")(T.uint32(ALL_LANES), piece[v], distance, WARP)
            return tirx.BufferStore(piece, combine(piece[v], other), [v])

        return unrolled("v", int(piece.shape[0]), one)

    return [*map(step, distances)]


def maxima(kernel: Kernel, piece: Buffer, term: Callable[[Expr], Expr]) -> tuple[Stmt, list[Buffer]]:
    """Every thread's `piece` takes in the terms of all rows. Also gives the buffers that this adds."""
    count, warps, lane = int(piece.shape[0]), kernel.warpgroups * kernel.warps, kernel.thread % WARP
    own = registers("terms", count, str(piece.dtype))
    parts = shared("maxima", [count * ROW_LANES, warps], piece.dtype)

    def each(rule: Callable[[Expr], Stmt]) -> Stmt:
        return unrolled("v", count, rule)

    def publish(v: Expr) -> Stmt:
        return tirx.BufferStore(
            parts, own[v], [v * ROW_LANES + lane, kernel.warpgroup * kernel.warps + kernel.warp]
        )

    def gather(v: Expr) -> Stmt:
        place = v * ROW_LANES + lane % ROW_LANES
        return unrolled(
            "w", warps, lambda w: tirx.BufferStore(piece, tirx.Max(piece[v], parts[place, w]), [v])
        )

    steps = seq(
        each(lambda v: tirx.BufferStore(own, tirx.Max(term(value_in(v)), term(value_in(v) + PAIR)), [v])),
        *across_lanes(own, tirx.Max, 4, 8, 16),
        ops.Meet(),  # the last ones have been read
        when(lane < ROW_LANES, each(publish)),
        ops.Meet(),
        each(gather),
    )
    return steps, [own, parts]
