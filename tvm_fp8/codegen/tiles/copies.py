"""Gives each copy into shared memory to the copy engine if it can take it, else to one spare warp."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from operator import add
from typing import Any

from tvm import tirx

from ...errors import Error
from ...ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    Var,
    all_of,
    bits,
    cast,
    ceil_div,
    dtype_of,
    find,
    itemsize,
    like,
    only_clips,
    rewrite,
    seq,
    static,
    substitute,
    unpacked_size,
    uses,
    when,
    zero_filled,
)
from ...legalize.values import container, from_bits
from ...tensor_intrin.table import INSTRUCTIONS
from ..layouts.shared import CORE_ROWS, SharedLayout
from . import marks, ops
from .kernel import FETCH, LOAD, PRELOAD, WARP, Kernel, Nest, in_role, rewrite_loops, serial, shared
from .step import touched

TMA_ALIGNMENT = 16  # bytes: of a tensor's rows, and of a box's first column
TMA_DESTINATION_ALIGNMENT = 128
TMA_MOST_BOX = 256  # elements along one dimension
TMA_MOST_DIMENSIONS = 5
TMA_SUB_BYTE_ROW = 128  # FP6 and FP4 rows come in multiples of this many values
_LOADS_IN_FLIGHT = 8
_WORD = 32  # bits


@dataclass(frozen=True)
class Box:
    """The part of a global tensor that the last loops of a nest sweep."""

    buffer: Buffer
    corner: list[Expr]
    transposed: bool = False  # the first of its two variables walks the tensor's last axis

    def aligned(self, analyzer: Any, padded: bool = True) -> bool:
        return bool(analyzer.can_prove(self.corner[-1] % row_unit(self.buffer.dtype, padded) == 0))


def row_unit(dtype: Any, padded: bool = True) -> int:
    """The values that a tensor's rows, and a box's first column, must be a multiple of.

    FP6 and FP4 are `padded` to a byte a value for the tensor cores. For threads, FP4 is copied as it is.
    """
    return TMA_SUB_BYTE_ROW if padded and not itemsize(dtype) else TMA_ALIGNMENT * 8 // bits(dtype)


def is_addressable(buffer: Buffer, analyzer: Any, padded: bool = True) -> bool:
    """Whether a tensor map can describe it: its last axis is contiguous, and the others step by 16 bytes."""
    *steps, last = buffer.strides or (buffer.shape[-1], 1)
    whole = all(analyzer.can_prove(step % row_unit(buffer.dtype, padded) == 0) for step in steps)
    ends = itemsize(buffer.dtype) or not buffer.strides  # FP6 and FP4 must also end on a whole unit
    return bool(whole and ends and static(last) == 1 and len(buffer.shape) <= TMA_MOST_DIMENSIONS)


def swept_box(
    buffer: Buffer, indices: Any, variables: list[Any], analyzer: Any, padded: bool = True
) -> Box | None:
    """None unless the variables walk the last dimensions, in either order, and TMA can address those."""
    outer, inner = list(indices)[: -len(variables)], list(indices)[-len(variables) :]
    if (
        len(inner) < len(variables)
        or buffer.scope() != "global"
        or not is_addressable(buffer, analyzer, padded)
    ):
        return None
    for transposed, order in ((False, variables), (True, variables[::-1])):
        corner = [analyzer.simplify(x) for x in (*outer, *(x - v for x, v in zip(inner, order, strict=True)))]
        if not uses(corner, *variables):
            return Box(buffer, corner, transposed)
    return None


def source_box(nest: Nest, dimensions: int, analyzer: Any, padded: bool = True) -> Box | None:
    """The box that a copy reads, if its guards only do what the copy engine does: fill with zeros."""
    load, guards = zero_filled(nest.value)
    if not isinstance(load, Load) or min(len(nest.loops), len(nest.indices)) < dimensions:
        return None
    if not all(only_clips(g, load.source, load.indices, analyzer) for g in (*guards, *nest.guards)):
        return None
    last = nest.variables[-dimensions:]
    for variables in (last, last[::-1]):
        corner = [
            analyzer.simplify(x - v) for x, v in zip(nest.indices[-dimensions:], variables, strict=True)
        ]
        if all(static(x) == 0 or (dimensions > 1 and _is_piece(x, nest)) for x in corner):
            return swept_box(load.source, load.indices, variables, analyzer, padded)
    return None


def _is_piece(start: Expr, nest: Nest) -> bool:
    """Whether the copy's outer loops, and nothing else, say where a box goes: a tile may come in pieces."""
    return bool(find(start, Var)) and set(find(start, Var)) <= set(nest.variables[:-2])


def matrix_shape(nest: Nest) -> list[int]:
    """The rows and columns that a copy with a `source_box` fills."""
    first, second = nest.extents[-2:]
    return [first, second] if uses(nest.indices[-2], nest.variables[-2]) else [second, first]


def operand_layout(nest: Nest, box: Box, rows: int) -> SharedLayout:
    """The widest swizzle with which an MMA that reads `rows` of the tile reads whole slabs or within one."""
    contiguous = rows if box.transposed else matrix_shape(nest)[1]
    return SharedLayout.widest(contiguous * unpacked_size(nest.buffer.dtype), box.transposed)


def lower_copies(kernel: Kernel) -> Kernel:
    """An operand takes the layout that its source allows and its instruction demands.

    a: [128, 128]           a: [128, 128], swizzle 128
    for copy in 128:   ->   load:
      a = f(a)                load_tile(a)
    """
    analyzer, row, mmas = kernel.analyzer(), kernel.instruction, ops.AsyncMma.within(kernel.body)
    # Each block of a pair holds half of the rows of the instruction's second operand.
    shares = {mma.operands[1].source: row.blocks for mma in mmas}
    shapes = [(mma.operands, INSTRUCTIONS[mma.instruction].shape) for mma in mmas]
    heights = {x.source: n for operands, shape in shapes for x, n in zip(operands, shape, strict=False)}
    each_k_tile = {loop.loop_var for loop in kernel.changed(kernel.k_loop).loops(marks.COPY)}
    in_k_loop = touched(kernel.k_loop)
    stores = find(
        kernel.k_loop, tirx.BufferStore, lambda x: x.buffer in heights and x.buffer.scope() == "local"
    )
    decoded = touched(stores)  # what a register operand is computed from
    layouts: dict[Buffer, SharedLayout] = {}
    resized: dict[Buffer, Buffer] = {}
    places: dict[Buffer, Callable[[list[Expr]], list[Expr]]] = {}  # its new indices, where they differ
    in_words: set[Buffer] = set()
    borrowers: list[Buffer] = []

    def on_copy(loop: Any) -> Stmt:
        nest = Nest.parse(loop, marks.COPY)
        assert nest is not None
        old = nest.buffer
        if old in heights:
            box, share = source_box(nest, 2, analyzer), shares.get(old, 1)
            assert box is not None
            layouts[old], each = operand_layout(nest, box, heights[old] // share), 1
            if kernel.copies_densely and not itemsize(old.dtype):
                layouts[old], each = _layout_for_threads(old, box), 8 // bits(old.dtype)
                places[old] = lambda indices: [*indices[:-1], indices[-1] // each]
            # Otherwise the copy engine pads each 16 values of FP6 or FP4 to 16 bytes.
            if share > 1 or not itemsize(old.dtype):
                shape = [*old.shape[:-2], old.shape[-2] // share, old.shape[-1] // each]
                resized[old] = shared(old.name, shape, old.dtype if itemsize(old.dtype) else "uint8")
            return in_role(
                LOAD, *_load_operand(kernel, nest, box, layouts[old], matrix_shape(nest), share, analyzer)
            )
        whole = [*map(int, old.shape[-2:])]  # TVM cuts a copy short where the tensor is smaller than the tile
        if loop.loop_var not in each_k_tile:
            if old not in in_k_loop and itemsize(old.dtype) and (box := _whole_box(nest, analyzer)):
                layouts[old] = _layout_for_threads(old, box)
                if not marks.value(loop, marks.BORROW, 0):
                    return in_role(PRELOAD, *_load_matrix(nest, box, layouts[old], whole, bits(old.dtype)))
                resized[old], places[old], loads = _load_pieces(nest, box, layouts[old], [*heights])
                borrowers.append(old)
                return loads
            return _fetch(kernel, nest, asynchronous=False)
        if old in decoded and (box := _whole_box(nest, analyzer)):
            layouts[old] = _layout_for_threads(old, box)
            if not box.transposed and (each := _WORD // bits(old.dtype)) > 1:
                resized[old] = shared(old.name, [*old.shape[:-1], old.shape[-1] // each], "uint32")
                places[old] = lambda indices: [*indices[:-1], indices[-1] // each]
                in_words.add(old)
            return in_role(LOAD, *_load_operand(kernel, nest, box, layouts[old], whole, 1, analyzer))
        # What a copy's own guards skip is undefined, so the engine may fill that too.
        box = source_box(replace(nest, guards=()), 1, analyzer)
        if box is None or not _has_few_rows(nest, box, analyzer):
            return _fetch(kernel, nest, asynchronous=True)
        resized[old], places[old], loads = _load_rows(nest, box, analyzer)
        return loads

    def from_words(store: Any) -> Stmt:
        value = rewrite(
            store.value, Load, lambda x: _field(resized[x.source], x) if x.source in in_words else x
        )
        return tirx.BufferStore(store.buffer, value, store.indices)

    body = rewrite_loops(kernel.body, marks.COPY, on_copy)
    kernel = replace(kernel, body=rewrite(body, tirx.BufferStore, from_words) if in_words else body)
    for buffer, layout in layouts.items():
        kernel = kernel.stored(buffer, layout=layout, borrows=buffer in borrowers)
    return kernel.moved(resized, lambda old, indices: places[old](indices) if old in places else indices)


def _field(words: Buffer, load: Any) -> Expr:
    """A narrow value, from its word. TVM keeps the first of two FP4 values in the high half of their byte."""
    (*outer, column), width = load.indices, bits(load.source.dtype)
    each = _WORD // width
    shift = column % each * width if width >= 8 else column % each // 2 * 8 + (1 - column % 2) * width
    code = words[(*outer, column // each)] >> cast("uint32", shift) & tirx.const((1 << width) - 1, "uint32")
    return from_bits(dtype_of(load), cast(container(dtype_of(load)), code))


def _layout_for_threads(buffer: Buffer, box: Box) -> SharedLayout:
    contiguous = int(buffer.shape[-2 if box.transposed else -1])
    return SharedLayout.widest(contiguous * bits(buffer.dtype) // 8, box.transposed)


def _whole_box(nest: Nest, analyzer: Any) -> Box | None:
    """The box of a copy that fills a whole matrix for threads to read, if TMA can take it."""
    shape = [*map(int, nest.buffer.shape)]
    box = source_box(nest, 2, analyzer, padded=False) if min(shape[-2:]) > 1 and len(shape) > 1 else None
    if box is None or not box.aligned(analyzer, padded=False) or bits(nest.buffer.dtype) > _WORD:
        return None
    if uses(nest.indices[-2:], *nest.variables[:-2]):  # it comes in pieces
        return None
    rows, columns = SharedLayout(transposed=box.transposed).oriented(*shape[-2:])
    return box if rows % CORE_ROWS == 0 and columns % row_unit(box.buffer.dtype, padded=False) == 0 else None


def _load_operand(
    kernel: Kernel, nest: Nest, box: Box, layout: SharedLayout, shape: list[int], share: int, analyzer: Any
) -> list[Stmt]:
    """What all blocks of the cluster need, each fetches a part of."""
    (rows, columns), (*leading, top, left) = shape, box.corner
    size = bits(nest.buffer.dtype) if kernel.copies_densely else 8 * unpacked_size(nest.buffer.dtype)
    if share > 1:
        rows //= share
        first, second = layout.oriented(top, left)
        top, left = layout.oriented(first + like(first, kernel.rank * rows), second)
    length, _ = layout.oriented(rows, columns)
    same_for_all = not uses(box.corner, kernel.rank) and length % (kernel.cluster * CORE_ROWS) == 0
    blocks = kernel.cluster if same_for_all and kernel.instruction.blocks == 1 else 1
    height, extent = _box_height(length, blocks), box.buffer.shape[-2]
    clipped = bool(
        marks.value(nest.loops[0], marks.CLIP, 0)
        and not box.transposed
        and analyzer.can_prove(top % height == 0)  # so that one more tensor map serves every partial box
        and not analyzer.can_prove(top + length <= extent)
    )
    box = replace(box, corner=[*leading, top, left])
    return _load_matrix(nest, box, layout, [rows, columns], size, blocks, clipped)


def _box_height(rows: int, blocks: int) -> int:
    return next(h for h in range(TMA_MOST_BOX * blocks, 0, -CORE_ROWS * blocks) if rows % h == 0)


def _load_matrix(
    nest: Nest,
    box: Box,
    layout: SharedLayout,
    shape: list[int],
    size: int,
    blocks: int = 1,
    clipped: bool = False,
    piece: int = 0,
) -> list[Stmt]:
    """A tensor copy for each slab, and each `piece` of rows. A value takes `size` bits of shared memory."""
    (*leading, top, left), (length, breadth) = box.corner, layout.oriented(*shape)
    height = _box_height(piece or length, blocks)
    width, depth = layout.swizzle * 8 // size, marks.value(nest.loops[0], marks.PREFETCH, 0)
    loads = []
    for *at, across, down in product(
        *map(range, nest.extents[:-2]), range(0, breadth, width), range(0, length, height)
    ):
        *outer, row, column = substitute(list(nest.indices), dict.fromkeys(nest.variables[-2:], 0))
        to = nest.buffer[(*outer, *map(add, (row, column), layout.oriented(down, across)))]
        source = box.buffer[(*leading, top + down, left + across)]
        prefetch = [ops.PrefetchTile(source, height, width, blocks, clipped, depth)] if depth else []
        steps = seq(ops.LoadTile(to, source, height, width, blocks, clipped), *prefetch)
        loads.append(substitute(steps, dict(zip(nest.variables, at, strict=False))))
    return loads


def piece_rows(rows: int, row_bytes: int, stage_sizes: Iterable[int]) -> int:
    """The most rows that divide a matrix, and just fill a stage of one operand. Zero if there are none."""
    heights = [size // row_bytes for size in stage_sizes if size % (CORE_ROWS * row_bytes) == 0]
    return max((x for x in heights if rows % x == 0), default=0)


def _load_pieces(
    nest: Nest, box: Box, layout: SharedLayout, operands: list[Buffer]
) -> tuple[Buffer, Callable[..., list[Expr]], Stmt]:
    """Cuts a matrix into pieces of the size of an operand's K tile."""
    (*outer, rows, columns), dtype = map(int, nest.buffer.shape), nest.buffer.dtype
    stages = [prod(map(int, x.shape)) * itemsize(x.dtype) for x in operands if x.scope() != "local"]
    height = piece_rows(rows, columns * itemsize(dtype), stages)
    if not height or prod(outer) > 1 or box.transposed:
        raise Error(
            f'loop {nest.variables[0].name}: "{marks.BORROW}" needs a row-major matrix, '
            "some of whose rows just fill a stage of an operand; drop it"
        )
    loads = _load_matrix(nest, box, layout, [rows, columns], bits(dtype), piece=height)
    pieces = shared(nest.buffer.name, [rows // height, height, columns], dtype)
    return pieces, lambda at: [at[-2] // height, at[-2] % height, at[-1]], in_role(LOAD, *loads)


def _has_few_rows(nest: Nest, box: Box, analyzer: Any) -> bool:
    """Whether a tensor copy for each row pays. Several must also follow each other with no gap."""
    rows, size = prod(nest.extents[:-1]), nest.extents[-1] * itemsize(nest.buffer.dtype)
    dense = size % TMA_DESTINATION_ALIGNMENT == 0 and nest.extents[-1] == nest.buffer.shape[-1]
    return rows == 1 or bool(rows <= CORE_ROWS and dense and box.aligned(analyzer))


def _load_rows(nest: Nest, box: Box, analyzer: Any) -> tuple[Buffer, Callable[..., list[Expr]], Stmt]:
    """A box must start on 16 bytes. If this one may not, it starts earlier and its readers skip ahead."""
    unit, (*shape, width) = TMA_ALIGNMENT // itemsize(nest.buffer.dtype), map(int, nest.buffer.shape)
    *leading, first = box.corner
    skipped = like(first, 0) if box.aligned(analyzer) else first % unit
    spare = 0 if box.aligned(analyzer) else unit
    length = ceil_div(nest.extents[-1], unit) * unit + spare
    buffer = shared(nest.buffer.name, [prod(shape) * max(length, width + spare)], nest.buffer.dtype)

    def start(indices: Sequence[Expr]) -> Expr:
        return sum(x * prod(shape[at + 1 :]) * width for at, x in enumerate(indices[:-1]) if shape[at] > 1)

    loads = []
    for *row, at in product(*map(range, nest.extents[:-1]), range(0, length, TMA_MOST_BOX)):
        to, source = buffer[start(nest.indices) + at], box.buffer[(*leading, first - skipped + at)]
        load = ops.LoadTile(to, source, 1, min(TMA_MOST_BOX, length - at))
        loads.append(substitute(load.stmt(), dict(zip(nest.variables, row, strict=False))))
    return buffer, lambda at: [at[-1] + like(at[-1], skipped + start(at))], in_role(LOAD, *loads)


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
        copy = seq(ops.CopyWord(nest.buffer[nest.indices], load, valid))
    else:
        valid = all_of(nest.guards)
        value = nest.value if valid is None else tirx.if_then_else(valid, nest.value, like(nest.value, 0))
        copy = tirx.BufferStore(nest.buffer, value, list(nest.indices))
    body = when(element < count if count % WARP else None, substitute(copy, place))
    return in_role(FETCH, serial(turn, ceil_div(count, WARP), body, {"pragma_unroll": _LOADS_IN_FLIGHT}))
