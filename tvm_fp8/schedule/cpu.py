"""The CPU's matmul schedule: operands are decoded a tile at a time, and multiplied in vector registers.

Vectors run down the rows of A, and B's elements are broadcast. So the weight, which is most of the data
when M is small, is decoded as it lies and never transposed.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from ..codegen import cpu as marks
from ..hardware.targets import CPU, architecture
from ..ir import ceil_div, uses
from ..match.matmul import PROMOTION, Matmul, Operand
from . import stages
from .family import Family
from .stages import Block

# (lanes of 32 bits, sums that stay in registers), by the first of LLVM's features that the CPU has.
_VECTOR_UNITS = {"avx512f": (16, 16), "avx": (8, 8), "neon": (4, 16)}
_PLAIN_VECTOR_UNIT = (4, 8)
_ROW_TILES = (16, 32, 64, 128, 256)
_COLUMN_TILES = (16, 32, 64, 128, 256, 512)
_CACHE_LINE = 16  # in sums
_FEWEST_TASKS = 8  # tiles shrink until there are this many, to keep threads busy


@dataclass(frozen=True)
class CpuConfig:
    """How one matmul is tiled."""

    rows: int = 256  # of the tile that one thread computes at a time
    columns: int = 256
    register_rows: int = 32  # of the part of it that is summed in registers
    register_columns: int = 8


def vector_unit(target: Target) -> tuple[int, int]:
    has = tvm.target.codegen.target_has_features
    return next((unit for name, unit in _VECTOR_UNITS.items() if has(name, target)), _PLAIN_VECTOR_UNIT)


def space(matmul: Matmul, target: Target) -> list[CpuConfig]:
    lanes, sums = vector_unit(target)
    return [
        CpuConfig(rows, columns, vectors * lanes, sums // vectors)
        for rows, columns, vectors in product(
            _up_to(_ROW_TILES, matmul.rows), _up_to(_COLUMN_TILES, matmul.columns), (1, 2, 4)
        )
        if vectors * lanes <= rows
    ]


def heuristic(matmul: Matmul, target: Target) -> CpuConfig:
    lanes, sums = vector_unit(target)
    rows = min(_up_to(_ROW_TILES, matmul.rows)[-1], CpuConfig.rows)
    columns = min(_up_to(_COLUMN_TILES, matmul.columns)[-1], CpuConfig.columns)
    strips = matmul.batches * ceil_div(matmul.rows, rows)
    while columns > CpuConfig.columns // 4 and strips * ceil_div(matmul.columns, columns) < _FEWEST_TASKS:
        columns //= 2
    vectors = min(rows // lanes, 2)
    return CpuConfig(rows, columns, vectors * lanes, sums // vectors)


def apply(sch: s_tir.Schedule, matmul: Matmul, config: CpuConfig, target: Target) -> None:
    """`partial` sums one block of K in registers, and `total` sums those in a tile that stays in cache."""
    lanes, _ = vector_unit(target)
    depth = min(ceil_div(matmul.depth, lanes) * lanes, PROMOTION)
    blocks = stages.prepare(sch, matmul, config.rows, config.columns, depth)
    total, partial = blocks.total, blocks.product
    if not matmul.scale_block:
        blocks_of_k, _ = sch.split(sch.get_loops(total)[-1], [None, depth])
        partial = sch.rfactor(blocks_of_k, len(matmul.batch))
    for block in (partial, total):
        _move_last(sch, block, -2)
    stages.inline_maps(sch, total)

    *batch, i, j, k_tiles = sch.get_loops(total)
    tile_row, strip, i = sch.split(i, [None, config.rows // config.register_rows, config.register_rows])
    panels = config.columns // config.register_columns
    tile_column, panel, j = sch.split(j, [None, panels, config.register_columns])
    sch.reorder(tile_row, tile_column, k_tiles, strip, panel, j, i)
    sch.compute_at(partial, panel, preserve_unit_loops=True)
    sch.reverse_compute_at(blocks.out, tile_column, preserve_unit_loops=True)
    row, column, k = _loops_of_product(sch, partial)
    sch.reorder(k, column, row)
    sch.set_scope(partial, 0, "local")
    # The epilogue reads across the tile's lines, which must not all fall into the same sets of the cache.
    sch.storage_align(total, 0, len(batch), 2 * _CACHE_LINE, _CACHE_LINE)

    _stage_a(sch, partial, matmul.a, strip, lanes)
    _stage_b(sch, partial, matmul.b, k_tiles, lanes)
    stored_rows, stored_columns = sch.get_loops(blocks.out)[-2:]
    _vectorize(sch, stored_columns, lanes)

    tasks = sch.fuse(*batch, tile_row, tile_column)
    sch.parallel(tasks)
    sch.unroll(column)
    sch.vectorize(row)
    sch.decompose_reduction(partial, k)
    _vectorize(sch, sch.get_loops(sch.decompose_reduction(total, k_tiles))[-1], lanes)
    _vectorize(sch, i, lanes)
    sch.annotate(tasks, marks.TASK, 1)
    sch.annotate(strip, marks.STRIP, config.register_rows)
    sch.annotate(stored_rows, marks.STORED_ROWS, 1)


def _stage_a(sch: s_tir.Schedule, partial: Block, operand: Operand, loop: Any, lanes: int) -> None:
    """Copies a strip as it lies, then gathers its columns: rows a power of two apart thrash the cache."""
    down, along = _dimensions(sch, partial, operand, -2)
    decoded = sch.cache_read(partial, operand.read_index, "global")
    copy = sch.cache_read(decoded, 0, "global")
    stages.inline_views(sch, copy)
    _move_last(sch, decoded, down)
    rank = len(sch.get(copy).iter_vars)
    for block in (decoded, copy):
        sch.compute_at(block, loop, preserve_unit_loops=True)
    _vectorize(sch, sch.get_loops(copy)[max(down, along) - rank], lanes)
    loops = sch.get_loops(decoded)[-rank:]
    sch.reorder(loops[along], loops[down])
    _vectorize(sch, loops[down], lanes)
    _widen(sch, decoded, partial)


def _stage_b(sch: s_tir.Schedule, partial: Block, operand: Operand, loop: Any, lanes: int) -> None:
    contiguous = max(_dimensions(sch, partial, operand, -1))
    decoded = sch.cache_read(partial, operand.read_index, "global")
    stages.inline_views(sch, decoded)
    rank = len(sch.get(decoded).iter_vars)
    sch.compute_at(decoded, loop, preserve_unit_loops=True)
    _vectorize(sch, sch.get_loops(decoded)[contiguous - rank], lanes)
    _widen(sch, decoded, partial)


def _widen(sch: s_tir.Schedule, copy: Block, partial: Block) -> None:
    """Has a copy store its values in the type of the sum."""
    own, wide = (str(sch.get(block).writes[0].source.dtype) for block in (copy, partial))
    if own != wide:
        sch.unsafe_set_dtype(copy, 0, wide)
        sch.annotate(copy, marks.DECODED, 1)


def _vectorize(sch: s_tir.Schedule, loop: Any, lanes: int) -> None:
    sch.annotate(sch.split(loop, [None, lanes])[1], marks.VECTOR, 1)


def _move_last(sch: s_tir.Schedule, block: Block, dimension: int) -> None:
    rank = len(sch.get(block).writes[0].region)
    order = sorted(range(rank), key=lambda at: at == dimension % rank)
    if order != sorted(order):
        sch.transform_layout(block, ("write", 0), lambda *at: [at[i] for i in order])


def _axes(block: Any) -> tuple[Any, Any, Any]:
    """The row, the column and k of the multiplying block, whose sums are stored with their rows last."""
    *_, column, row = block.body.indices
    (k,) = (axis.var for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce)
    return row, column, k


def _loops_of_product(sch: s_tir.Schedule, partial: Block) -> list[Any]:
    """`compute_at` makes one loop an axis, in the order of the axes."""
    block = sch.get(partial)
    axes = [axis.var for axis in block.iter_vars]
    loop_of = dict(zip(axes, sch.get_loops(partial)[-len(axes) :], strict=True))
    return [loop_of[axis] for axis in _axes(block)]


def _dimensions(sch: s_tir.Schedule, partial: Block, operand: Operand, side: int) -> list[int]:
    """Which dimensions of an operand run across the tile, and along K."""
    block = sch.get(partial)
    *sides, k = _axes(block)
    indices = [span.min for span in block.reads[operand.read_index].region]
    return [next(at for at, x in enumerate(indices) if uses(x, axis)) for axis in (sides[side], k)]


def _up_to(tiles: tuple[int, ...], extent: int) -> list[int]:
    """The tile sizes up to the first that covers the extent."""
    return [size for size in tiles if size == tiles[0] or size // 2 < extent]


FAMILY = Family("cpu", CpuConfig, lambda _, target: architecture(target) is CPU, space, heuristic, apply)
