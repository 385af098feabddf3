"""Turns a verified loop nest into one thread's program.

Cluster and warpgroup loops become the thread's coordinates, and plain loops are unrolled.
"""

from typing import Any

import tvm_ffi
from tvm import tirx

from ...ir import (
    Expr,
    Load,
    Stmt,
    ceil_div,
    find,
    like,
    overshoot,
    rewrite,
    seq,
    statements,
    static,
    substitute,
    uses,
    when,
)
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.table import INSTRUCTIONS
from . import marks
from .kernel import Kernel, Nest, accesses, analyzer_for, redirect, rewrite_loops, shared, with_body
from .ops import AsyncMma


def bind_threads(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The loops over blocks and warpgroups go outside, and stand for the launch.

    for tile:; for rank:            for rank:; for warpgroup:; for thread:
      for k:; for warpgroup:   ->     for tile:; for k:
        mma_async(sum, a, b)            mma_async(sum, a, b)
    """
    return func.with_body(
        rewrite_loops(func.body, marks.TILE, lambda x: _bind(x, func.attrs["target"]).stmt())
    )


def _bind(nest: Stmt, target: Any) -> Kernel:
    nest = rewrite(nest, tirx.For, _unguard_registers)
    nest = _name_group_bounds(nest)
    nest = _skip_empty_tiles(nest)
    nest = _size_shared_buffers(nest)

    def extent(mark: str) -> int:
        return max((int(x.extent) for x in find(nest, tirx.For) if mark in x.annotations), default=1)

    rank, warpgroup, thread = (tirx.Var(name, "int32") for name in ("rank", "warpgroup", "thread"))
    cluster, warpgroups = extent(marks.CLUSTER), extent(marks.WARPGROUP)
    ping_pong = any(marks.value(loop, marks.PING_PONG, 0) for loop in find(nest, tirx.For))

    def on_loop(loop: Any) -> Stmt:
        if marks.has(loop, marks.CLUSTER):
            body = substitute(loop.body, {loop.loop_var: rank})
            return when(rank < int(loop.extent) if int(loop.extent) < cluster else None, body)
        if marks.has(loop, marks.WARPGROUP):
            return substitute(loop.body, {loop.loop_var: 0 if ping_pong else warpgroup})
        if any(mark in loop.annotations for mark in marks.ALL):
            return loop
        return seq(*[substitute(loop.body, {loop.loop_var: at}) for at in range(int(loop.extent))])

    buffers = tuple(s.buffer for s in find(nest, tirx.AllocBuffer))
    body = rewrite(rewrite(nest, tirx.AllocBuffer, lambda _: seq()), tirx.For, on_loop)
    row = INSTRUCTIONS[AsyncMma.within(nest)[0].instruction]
    return Kernel(
        rank, warpgroup, thread, cluster, warpgroups + ping_pong, buffers, body, target, row, ping_pong
    )


def _unguard_registers(loop: Any) -> Stmt:
    """A register outside the output is never stored, so it may hold anything."""
    nest = Nest.parse(loop, marks.FRAGMENT)
    if nest is None or len(nest.loops) > 1 or nest.buffer.scope() != "local":
        return loop
    return with_body(loop, tirx.BufferStore(nest.buffer, nest.value, list(nest.indices)))


def _name_group_bounds(nest: Stmt) -> Stmt:
    """Reads integers that only depend on the group, such as its first row, once a group."""
    if len(find(nest, tirx.For, lambda x: marks.TILE in x.annotations)) < 3:
        return nest
    others = [x.loop_var for x in find(nest.body, tirx.For)] + [x.var for x in find(nest.body, tirx.Bind)]
    analyzer = analyzer_for(nest)
    named: list[Any] = []

    def on_load(load: Any) -> Expr:
        buffer = load.source
        if buffer.scope() != "global" or "int" not in str(buffer.dtype) or uses(load, *others):
            return load
        if not all(analyzer.can_prove(x < n) for x, n in zip(load.indices, buffer.shape, strict=True)):
            return load
        known = [bind for bind in named if tvm_ffi.structural_equal(bind.value, load)]
        if not known:
            named.append(tirx.Bind(tirx.Var(buffer.name, str(buffer.dtype)), load))
        return (known or named)[-1].var

    body = rewrite(nest.body, Load, on_load)
    return with_body(nest, seq(*named, body))


def _skip_empty_tiles(nest: Stmt) -> Stmt:
    """If a group's bound keeps a tile from storing anything, the tile loop ends before it."""
    bounds = [s.var for s in statements(nest.body) if isinstance(s, tirx.Bind)]
    stores = [x for loop in find(nest, tirx.For) if (x := Nest.parse(loop, marks.FRAGMENT))]
    stores = [x for x in stores if x.buffer.scope() == "global"]
    inner = [x for x in find(nest.body, tirx.For)]
    analyzer = analyzer_for(nest)

    def tiles(loop: Any, store: Nest) -> Expr | None:
        for guard in store.guards:
            excess = overshoot(guard)
            if excess is None or not uses(guard, *bounds):
                continue
            corner = analyzer.simplify(substitute(excess, {x.loop_var: 0 for x in inner}))
            next_tile = substitute(
                excess, {x.loop_var: int(x.loop_var.same_as(loop.loop_var)) for x in inner}
            )
            step = static(analyzer.simplify(next_tile - corner))
            if (
                step
                and step > 0
                and analyzer.can_prove(analyzer.simplify(excess - corner - loop.loop_var * step) >= 0)
            ):
                return ceil_div(tirx.max(analyzer.simplify(-corner), like(corner, 0)), step)
        return None

    def on_loop(loop: Any) -> Stmt:
        counts = [tiles(loop, x) for x in stores] if marks.has(loop, marks.TILE) else []
        if not counts or any(
            count is None or not tvm_ffi.structural_equal(count, counts[0]) for count in counts
        ):
            return loop
        return with_body(loop, loop.body, tirx.min(like(loop.extent, counts[0]), loop.extent))

    return with_body(nest, rewrite(nest.body, tirx.For, on_loop)) if bounds else nest


def _size_shared_buffers(nest: Stmt) -> Stmt:
    """TVM clips a tile to the tensor that it copies, but threads outside the output read it too.

    And where it cannot bound a copy's extent, it takes the whole tensor's.
    """
    analyzer = analyzer_for(nest)
    outer = [x.loop_var for x in find(nest, tirx.For, lambda x: marks.TILE in x.annotations)]

    def most(expr: Expr) -> int:
        return int(analyzer.const_int_bound(expr).max_value)

    shapes = {
        s.buffer: [*map(most, s.buffer.shape)]
        for s in find(nest, tirx.AllocBuffer)
        if s.buffer.scope() == SHARED
    }
    places = list(accesses(nest))
    for buffer, shape in shapes.items():
        for at, indices in enumerate(zip(*(x for other, x in places if other.same_as(buffer)), strict=True)):
            # The bound of an index that depends on the tile is loose.
            shape[at] = max(shape[at] if uses(index, *outer) else most(index) + 1 for index in indices)
    sized = {x: shared(x.name.removesuffix("_shared.dyn"), shape, x.dtype) for x, shape in shapes.items()}
    nest = redirect(nest, lambda buffer, indices: (sized[buffer], indices) if buffer in sized else None)
    return rewrite(nest, tirx.AllocBuffer, lambda s: tirx.AllocBuffer(sized.get(s.buffer, s.buffer)))
