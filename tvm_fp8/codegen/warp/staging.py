"""Brings the inputs of computed operands, such as narrow weights and scales, through shared memory."""

from math import prod
from typing import Any

import tvm_ffi
from tvm import tirx

from ... import ir
from ...hardware.formats import FORMATS, SUB_BYTE
from ...ir import Buffer, Expr, Stmt
from ...legalize.packing import HIGH_FIRST
from ...legalize.values import container, from_bits, to_bits
from ...tensor_intrin.synchronous import BLOCK_COPY, LANES, RING
from .kernel import WORD, Kernel, Nest, Place, annotated, loop, map_children, new_buffer, width
from .verify import computed_operands, leaves

_LARGEST_TILE = 1 << 17  # elements. A larger bound means that the indices are beyond the analyzer


def stage_inputs(kernel: Kernel) -> Stmt:
    """Gives a ring a copy of each tile that its operands read from global memory in one turn.

        for block_0 in T.serial(..., annotations={"fp8.ring": 2}):
            scales[row, block] = scale_a[...]
    ->
        for block_0 in T.serial(..., annotations={"fp8.ring": 2}):
            scale_a_staged = T.alloc_buffer((16, 4), "uint8", scope="shared.dyn", ...)
            for row in T.serial(..., annotations={"fp8.block_copy": 1}):
            scales[row, block] = T.reinterpret("float8_e8m0fnu", scale_a_staged[...])

    The scales of the sums then come the same way. What is the same in every turn, or is indexed by data, as a
    table is, stays where it is.
    """

    def visit(stmt: Stmt) -> Stmt:
        return _Stager(kernel, stmt).run() if annotated(stmt, RING) else map_children(stmt, visit)

    return visit(kernel.body)


class _Stager:
    def __init__(self, kernel: Kernel, ring: Any) -> None:
        self.kernel, self.ring = kernel, ring
        self.within = [*kernel.thread_vars]  # the variables that change within a turn
        self.views: dict[Buffer, Buffer] = {}
        self.tiles: list[tuple[Any, Buffer]] = []  # (source, corner and extents; the copy in shared memory)
        self.copies: list[Stmt] = []

    def run(self) -> Stmt:
        new, computed = {}, set(computed_operands(self.ring))
        for stmt, above in leaves(self.ring.body) if computed else ():
            if annotated(stmt, LANES):
                nest = Nest.of(stmt)
                loops = [x for x in (*above, nest.outer, nest.inner) if isinstance(x, tirx.For)]
                self.within += [x.loop_var for x in loops]
                value = nest.store.value
                new[stmt] = nest.with_value(self.operand(value) if stmt in computed else self.scales(nest))

        def visit(stmt: Stmt) -> Stmt:
            return new[stmt] if stmt in new else map_children(stmt, visit)

        views = [tirx.DeclBuffer(view, data=buffer.data) for buffer, view in self.views.items()]
        return ir.seq(*views, map_children(self.ring, lambda body: ir.seq(*self.copies, visit(body))))

    def scales(self, nest: Nest) -> Expr:
        """Beside the sums, only what is the same along a row or a column is small enough."""

        def rule(load: Any) -> Expr:
            return (
                load if all(ir.uses(load, x.loop_var) for x in (nest.outer, nest.inner)) else self.load(load)
            )

        return ir.rewrite(nest.store.value, ir.Load, rule)

    def operand(self, value: Expr) -> Expr:
        plain, guards = ir.zero_filled(value)
        if isinstance(plain, ir.Load) and (staged := self.load(plain)) is not plain:
            clips = [ir.only_clips(x, plain.source, plain.indices, self.kernel.analyzer) for x in guards]
            if all(clips):  # the copy fills in those zeros
                return staged
        return ir.rewrite(value, ir.Load, self.load)

    def load(self, load: Any) -> Expr:
        # TVM has put zero for the variable of a loop that runs once.
        moves = ir.uses(load, self.ring.loop_var) or ir.static(self.ring.extent) == 1
        if load.source.scope() != "global" or not moves:
            return load
        if not ir.uses(load, *self.within) or ir.uses(ir.find([*load.indices], ir.Load), *self.within):
            return load
        dtype, (*lead, column) = ir.dtype_of(load), load.indices
        if dtype not in SUB_BYTE:
            staged = self.staged(Place.of(load))
            return load if staged is None else from_bits(dtype, staged)
        if (view := self.bytes_of(load.source)) is None:
            return load
        size = ir.bits(dtype)
        first, last = (Place(view, (*lead, (column * size + bit) // 8)) for bit in (0, size - 1))
        if (low := self.staged(first, last)) is None:
            return load
        bits = low.astype("uint32")
        if 8 % size:  # it may run on into the next byte
            bits |= Place.of(low).moved(0, last.indices[-1] - first.indices[-1]).load().astype("uint32") << 8
        shift = ((column + 1 if FORMATS[dtype] in HIGH_FIRST else column) * size % 8).astype("uint32")
        return from_bits(dtype, (bits >> shift & (1 << size) - 1).astype("uint8"))

    def bytes_of(self, buffer: Buffer) -> Buffer | None:
        """A view of FP6 or FP4, if its rows are whole bytes."""
        count, rest = divmod((ir.static(buffer.shape[-1]) or 1) * ir.bits(buffer.dtype), 8)
        if rest or len(buffer.strides) or ir.static(buffer.elem_offset) != 0:
            return None
        if buffer not in self.views:
            shape = (*buffer.shape[:-1], ir.like(buffer.shape[-1], count))
            self.views[buffer] = tirx.decl_buffer(
                shape, "uint8", f"{buffer.name}_bytes", data_alignment=buffer.data_alignment, layout=None
            )
        return self.views[buffer]

    def staged(self, place: Place, last: Place | None = None) -> Expr | None:
        """The element's bits, in a tile that reaches on to `last`. All axes but the last become its rows."""
        buffer, analyzer = place.buffer, self.kernel.analyzer
        corner = [analyzer.simplify(ir.substitute(x, dict.fromkeys(self.within, 0))) for x in place.indices]
        # A copy takes whole words, if the rows are made of them.
        unit = WORD // min(width(buffer), WORD)
        unit = unit if self.kernel.divisible(buffer.shape[-1], unit) else 1
        corner[-1] = analyzer.simplify(corner[-1] // unit * unit)
        offsets, ends = (
            [analyzer.simplify(x - first, 3) for x, first in zip(at.indices, corner, strict=True)]
            for at in (place, last or place)
        )
        *outer, columns = (int(analyzer.const_int_bound(x).max_value) + 1 for x in ends)
        extents = [*outer, ir.ceil_div(columns, unit) * unit]
        if prod(extents) > _LARGEST_TILE or any(analyzer.const_int_bound(x).min_value < 0 for x in offsets):
            return None
        key = [buffer, corner, extents]
        tile = next((tile for other, tile in self.tiles if tvm_ffi.structural_equal(other, key)), None)
        if tile is None:
            self.tiles.append((key, tile := self.copy(buffer, corner, extents)))
        row = sum(x * prod(outer[axis + 1 :]) for axis, x in enumerate(offsets[:-1]))
        return tile[analyzer.simplify(ir.like(offsets[-1], row)), offsets[-1]]

    def copy(self, source: Buffer, corner: list[Expr], extents: list[int]) -> Buffer:
        """Its elements are integers, so that zeros can pad even a format that has no zero."""
        kernel, (*outer, columns), dtype = self.kernel, extents, container(str(source.dtype))
        tile = new_buffer((prod(outer), columns), dtype, f"{source.name}_staged", kernel.vendor.shared_scope)
        row, column = (
            kernel.variable("row", prod(outer), corner[-1]),
            kernel.variable("column", columns, corner[-1]),
        )
        steps = [*(row // prod(outer[axis + 1 :]) % extent for axis, extent in enumerate(outer)), column]
        indices = [kernel.analyzer.simplify(x + step) for x, step in zip(corner, steps, strict=True)]
        bounds = [x for at, end in zip(indices, source.shape, strict=True) for x in (at >= 0, at < end)]
        inside = ir.all_of(x for x in bounds if not kernel.analyzer.can_prove(x))
        value = to_bits(source[tuple(indices)])
        value = value if inside is None else tirx.if_then_else(inside, value, tirx.const(0, dtype))
        body = loop(column, columns, tirx.BufferStore(tile, value, [row, column]), kind=tirx.ForKind.SERIAL)
        nest = loop(row, prod(outer), body, kind=tirx.ForKind.SERIAL, annotations={BLOCK_COPY: 1})
        self.copies += [tirx.AllocBuffer(tile), nest]
        return tile
