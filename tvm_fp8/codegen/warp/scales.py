"""Moves block scales into the instructions that apply them."""

from typing import Any

from tvm import tirx

from ... import ir
from ...ir import Expr, Stmt
from ...tensor_intrin.instruction import Operand
from ...tensor_intrin.ops import MMA_SYNC
from ...tensor_intrin.synchronous import LANES, RING
from ..sm100.microscaling import multiplied, uncast
from .kernel import Kernel, Mma, Nest, Place, annotated, loop, map_children, new_buffer, refusal
from .verify import collectives, leaves


def fold_scales(kernel: Kernel) -> Stmt:
    """Makes each scale an operand of the MMA, whose sums then run through all of K.

        for block_0 in T.serial(..., annotations={"fp8.ring": 2}):
            partial_local[...] = T.float32(0.0)
            T.fp8.mma_sync("mma_m16n8k32_e4m3_e4m3_mx", ...)
            sum_local[...] = sum_local[...] + partial_local[...] * (...scale_a[...]...scale_b[...]...)
    ->
        partial_local[...] = T.float32(0.0)
        for block_0 in T.serial(..., annotations={"fp8.ring": 2}):
            scales[row, block] = scale_a[...]
            T.fp8.mma_sync("mma_m16n8k32_e4m3_e4m3_mx", ..., T.address_of(scales[...]))
        sum_local[...] = sum_local[...] + partial_local[...]
    """

    def visit(stmt: Stmt) -> Stmt:
        if MMA_SYNC.matches(stmt) and Mma.of(stmt).row.scales:
            raise _refusal(None, Mma.of(stmt))
        if not annotated(stmt, RING):
            return map_children(stmt, visit)
        calls = [x for x, row, _ in collectives(stmt) if MMA_SYNC.matches(x) and row.scales]
        return _fold(kernel, stmt, calls) if calls else stmt

    return visit(kernel.body)


def _fold(kernel: Kernel, ring: Any, calls: list[Stmt]) -> Stmt:
    mma = Mma.of(calls[0])
    partial, blocks = mma.d.buffer, mma.row.shape.k // mma.row.block
    found = [(Nest.of(x), above) for x, above in leaves(ring) if annotated(x, LANES) and ir.uses(x, partial)]
    if len(calls) != 1 or len(found) != 2 or not isinstance(found[1][0].store.value, tirx.Add):
        raise _refusal(ring, mma)
    (zero, above_zero), (update, above) = found
    start = next(x for x in (*above_zero, zero.outer) if x not in set(above))  # with its loops over tiles
    loops = [x for x in above if isinstance(x, tirx.For)]
    factors = multiplied(update.store.value.b)
    sums = [x for x in factors if ir.uses(x, partial)]
    scales = [uncast(ir.zero_filled(x)[0]) for x in factors if not ir.uses(x, partial)]
    # Along the rows, then along the columns. A side of one element has lost its variable.
    scales.sort(key=lambda x: ir.uses(x, update.inner.loop_var) - ir.uses(x, update.outer.loop_var))
    fits = (
        ir.is_zero(zero.store.value)
        and [ir.dtype_of(x) for x in scales] == [x.dtype for x in mma.row.scales]
        and len(sums) == 1
        and (blocks == 1 or ir.static(loops[-1].extent) == blocks)
        and not ir.uses([update.guard, update.store.indices, sums], *[x.loop_var for x in loops])
    )
    if not fits:
        raise _refusal(ring, mma)
    block_loop = loops[-1] if blocks > 1 else None  # one instruction does all its turns

    def load(side: int, operand: Operand) -> tuple[Stmt, Place]:
        """The nest that fills the scales of the warp's tile, and the corner of one instruction's."""
        along, extent = (update.outer, update.inner)[side].loop_var, int(partial.shape[side - 2])
        buffer = new_buffer((extent, blocks), operand.dtype, "scales", "local")
        row, block = kernel.variable("row", extent, along), kernel.variable("block", blocks, along)
        value = ir.substitute(
            scales[side], {along: row} | ({block_loop.loop_var: block} if block_loop else {})
        )
        body = loop(block, blocks, tirx.BufferStore(buffer, value, [row, block]), kind=tirx.ForKind.SERIAL)
        nest = loop(row, extent, body, kind=tirx.ForKind.SERIAL, annotations={LANES: mma.row.name})
        return ir.seq(tirx.AllocBuffer(buffer), nest), Place(buffer, (mma.d.indices[side - 2], 0))

    loads, corners = zip(*map(load, (0, 1), mma.row.scales), strict=True)
    scaled: Expr = MMA_SYNC(mma.row.name, *[x.address() for x in (mma.d, mma.a, mma.b, *corners)])
    (allocation,) = ir.find(kernel.body, tirx.AllocBuffer, lambda x: x.buffer.same_as(partial))
    new = {allocation: ir.seq(), start: ir.seq(*loads), calls[0]: ir.seq(scaled), update.outer: ir.seq()}

    def visit(stmt: Stmt) -> Stmt:
        if block_loop and stmt.same_as(block_loop):
            return ir.substitute(visit(stmt.body), {stmt.loop_var: 0})
        return new[stmt] if stmt in new else map_children(stmt, visit)

    inside = any(x.same_as(allocation) for x, _ in leaves(ring))
    total = update.with_value(update.store.value.a + sums[0])
    return ir.seq(*([allocation] if inside else []), start, visit(ring), total)


def _refusal(where: Any, mma: Mma) -> Exception:
    return refusal(
        where,
        f"{mma.row.name} does all of `partial = 0; partial += a @ b.T; sums += partial * scale_a[i, block] * "
        f"scale_b[j, block]`, which must stand together in a loop annotated {RING}",
    )
