"""Lays out the operands in shared memory, so that the tensor cores read them without bank conflicts.

Each takes the widest `SharedLayout` that its rows allow, which serves ldmatrix as well as wgmma.
"""

from math import prod
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ... import ir
from ...ir import Buffer, Expr, Stmt
from ...tensor_intrin.ops import MMA_SYNC
from ...tensor_intrin.warp import WIDENING
from ..layouts.shared import CHUNK, SharedLayout
from .kernel import Kernel, Nest, Place, is_shared, map_children, new_buffer, refusal, width
from .verify import CORE_ROWS, collectives, computed_operands, leaves, nearest_loop, shared_operands

STATIC_LIMIT = 48 * 1024  # of CUDA's scope "shared"
_BY_DESCRIPTOR = "fp8.by_descriptor"  # on the allocation of every operand: whether wgmma reads it
_PIECE = "fp8.piece"  # and the bytes of a row that stay together


def layout_of(buffer: Buffer) -> SharedLayout:
    return SharedLayout.widest(_padded_shape(buffer)[-1] * width(buffer))


def _padded_shape(buffer: Buffer) -> tuple[int, ...]:
    """A copy that its threads do not divide evenly leaves TVM's buffer with a ragged edge."""
    *outer, rows, columns = map(int, buffer.shape)
    unit = (CHUNK if columns * width(buffer) <= CHUNK else 2 * CHUNK) // width(buffer)
    return *outer, ir.ceil_div(rows, CORE_ROWS) * CORE_ROWS, ir.ceil_div(columns, unit) * unit


def mark_operands(kernel: Kernel) -> Stmt:
    """Notes on each allocation what the next pass hides: who reads it.

        a_shared_dyn = T.alloc_buffer((3, 16, 64), "int8", scope="shared.dyn", layout=None)
    ->
        a_shared_dyn = T.alloc_buffer(..., annotations={"fp8.by_descriptor": False, "fp8.piece": 16})
    """
    readers: dict[Buffer, dict[str, int]] = {}
    for stmt, row, _ in collectives(kernel.body):
        for place in shared_operands(stmt):
            # Lanes that load 16-bit operands beside FP8 read 32 bytes of a row at once, which stay together.
            piece = CHUNK * width(place.buffer) if row.modifier == WIDENING else CHUNK
            marks = readers.setdefault(place.buffer, {_BY_DESCRIPTOR: False, _PIECE: piece})
            if MMA_SYNC.matches(stmt):
                marks |= {_BY_DESCRIPTOR: True, _PIECE: CHUNK}
    for stmt in computed_operands(kernel.body):
        for buffer in (x.buffer for x in Nest.of(stmt).accesses if is_shared(x.buffer)):
            *_, rows, columns = 1, *map(int, buffer.shape)
            # Narrower rows have no conflicts, and fewer would be padded, as the scales of a stage are few.
            if columns * width(buffer) % (2 * CHUNK) == 0 and rows % CORE_ROWS == 0:
                readers.setdefault(buffer, {_BY_DESCRIPTOR: False, _PIECE: CHUNK})

    def mark(alloc: Any) -> Stmt:
        if alloc.buffer not in readers:
            return alloc
        return tirx.AllocBuffer(alloc.buffer, annotations=readers[alloc.buffer])

    return ir.rewrite(kernel.body, tirx.AllocBuffer, mark)


class _Layout:
    def __init__(self, buffer: Buffer, by_descriptor: bool, piece: int) -> None:
        self.logical, self.layout, self.piece = buffer, layout_of(buffer), piece
        # The hardware takes the XOR's bits from the address, so the pattern must start on a multiple of its
        # period. TVM drops such alignment when it merges allocations: we leave slack, and skip at run time.
        self.period = self.layout.period if by_descriptor else 0
        self.skip = tirx.Var(f"{buffer.name}_skip", "int32")  # in pieces
        size = prod(_padded_shape(buffer)) + self.period // width(buffer)
        self.physical = new_buffer((size,), str(buffer.dtype), buffer.name, buffer.scope())

    def allocate(self) -> Stmt:
        if not self.period:
            return tirx.AllocBuffer(self.physical)
        start = T.cuda.cvta_generic_to_shared(Place(self.physical, (0,)).address()).astype("int32")
        return ir.seq(tirx.AllocBuffer(self.physical), tirx.Bind(self.skip, -start % self.period // CHUNK))

    def index(self, kernel: Kernel, indices: list[Expr]) -> Expr:
        *lead, row, column = indices
        if isinstance(column, tirx.Ramp):
            lanes, name = int(column.lanes), self.logical.name
            aligned = self.piece % (lanes * width(self.logical)) == 0 and kernel.divisible(column.base, lanes)
            if not aligned or ir.static(column.stride) != 1:
                raise refusal(
                    None, f"{name} is swizzled, so a vector must lie within {self.piece} aligned bytes"
                )
            return tirx.Ramp(self.index(kernel, [*lead, row, column.base]), column.stride, column.lanes)
        *outer, rows, columns = _padded_shape(self.logical)
        slab, piece = self.layout.swizzle // width(self.logical), self.piece // width(self.logical)
        tile = sum(index * prod(outer[axis + 1 :]) for axis, index in enumerate(lead))
        # Simplified here, since TVM sees through no XOR: a vectorized copy must find its lanes outside it.
        simplify = kernel.analyzer.simplify
        straight = simplify(((tile * (columns // slab) + column // slab) * rows + row) * slab)
        turn = simplify(self.layout.turn(row, self.piece))
        index = straight + (simplify(column % slab // piece) ^ turn) * piece + simplify(column % piece)
        return index + self.skip * piece if self.period else index


def swizzle_operands(kernel: Kernel) -> Stmt:
    """Flattens each marked buffer, and sends every access to it through its swizzle.

        b_shared_dyn = T.alloc_buffer((3, 8, 64), "int8", ...)
        T.ptx.ldmatrix(...b_shared_dyn[k_0 % 3, lane % 8, k_1_0 * 32 + ...)
    ->
        b_shared_dyn = T.alloc_buffer((1536,), "int8", ...)
        T.ptx.ldmatrix(...b_shared_dyn.data, k_0 % 3 * 512 + lane % 8 * 64 + (... ^ lane % 8 // 2) * 16, ...)
    """
    marked = ir.find(kernel.body, tirx.AllocBuffer, lambda x: _BY_DESCRIPTOR in x.annotations)
    layouts = {
        x.buffer: _Layout(x.buffer, bool(x.annotations[_BY_DESCRIPTOR]), int(x.annotations[_PIECE]))
        for x in marked
    }

    def move(access: Any) -> Any:
        place = Place.of(access)
        if (layout := layouts.get(place.buffer)) is None:
            return access
        index = layout.index(kernel, list(place.indices))
        if isinstance(access, tirx.BufferStore):
            return tirx.BufferStore(layout.physical, access.value, [index])
        return layout.physical[index]

    def allocate(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in layouts:
            return layouts[stmt.buffer].allocate()
        return map_children(stmt, allocate)

    body = allocate(ir.rewrite(ir.rewrite(kernel.body, ir.Load, move), tirx.BufferStore, move))
    if ir.uses(body, *layouts):
        stmt, above = next(pair for pair in leaves(body) if ir.uses(pair[0], *layouts))
        raise refusal(
            nearest_loop(stmt, above), "operands are swizzled, so only loads and stores may use them"
        )
    _check_size(kernel, body)
    return ir.rewrite(body, ir.Call, _visible_address)


def _visible_address(call: Any) -> Expr:
    """TVM bug: MergeSharedMemoryAllocations takes `address_of` for no use, and gives the buffer's room away.

    It does see an access pointer. With no flag set, ThreadSync still leaves the barriers to us.
    """
    if not (ir.op_name(call).endswith("address_of") and call.args[0].source.scope() == "shared.dyn"):
        return call
    buffer, indices = Place.of(call.args[0])
    offset = sum(index * prod(map(int, buffer.shape[axis + 1 :])) for axis, index in enumerate(indices))
    return buffer.access_ptr(0, offset=offset, extent=1)


def _check_size(kernel: Kernel, body: Stmt) -> None:
    buffers = [x.buffer for x in ir.find(body, tirx.AllocBuffer) if is_shared(x.buffer)]
    sizes = [(b.scope(), (ir.static(prod(b.shape)) or 0) * width(b)) for b in buffers]
    total, fixed = sum(size for _, size in sizes), sum(size for scope, size in sizes if scope == "shared")
    if total > kernel.arch.shared_memory:
        raise refusal(
            None,
            f"it needs {total} bytes of shared memory, and {kernel.arch.name} has "
            f"{kernel.arch.shared_memory}: use smaller tiles or fewer stages",
        )
    if kernel.vendor.shared_scope != "shared" and fixed > STATIC_LIMIT:
        raise refusal(None, f'the scope "shared" holds {STATIC_LIMIT} bytes, not {fixed}: use "shared.dyn"')
