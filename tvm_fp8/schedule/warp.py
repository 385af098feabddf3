"""The schedule of a matmul whose tensor cores work on a warp's registers: mma.sync, WMMA and MFMA.

A block computes one tile of the output, and each of its warps a part of that tile. Operands travel
through a ring of stages in shared memory, and the epilogue is applied to the sums where they lie.
"""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from ..codegen.warp.kernel import Vendor, can_transpose
from ..hardware.formats import SUB_BYTE
from ..ir import Load, ceil_div, dtype_of, find, static
from ..match.matmul import Matmul
from ..tensor_intrin.instruction import MatrixInstruction, Operand
from ..tensor_intrin.registry import get_intrin
from ..tensor_intrin.synchronous import BLOCK_COPY, LANES, RING
from ..tensor_intrin.warp import MMA_FP8
from . import stages

_BAND = 16  # the most tile columns that are walked together, which keeps their operand in L2


@dataclass(frozen=True)
class WarpConfig:
    """How one matmul is tiled."""

    rows: int = 128  # of a block's tile
    columns: int = 128
    depth: int = 128  # the extent of K in one stage
    warps_down: int = 2
    warps_across: int = 4
    stages: int = 3
    instruction: int = 0  # among the rows of the table that can do the job, best first

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across


def promotes(matmul: Matmul, row: MatrixInstruction) -> bool:
    """Whether each stage's sums move to a second accumulator. Only FP8's mma.sync sums in less than FP32."""
    return not row.scales and (matmul.scale_block is not None or (matmul.promotes and row in MMA_FP8))


def stays_packed(row: MatrixInstruction, operand: Operand) -> bool:
    """Whether FP6 or FP4 has no gaps in shared memory. Rows with scales take only operands that allow it."""
    return bool(row.scales) and operand.dtype in SUB_BYTE


def apply(
    sch: s_tir.Schedule, matmul: Matmul, config: WarpConfig, row: MatrixInstruction, vendor: Vendor
) -> None:
    blocks = stages.prepare(sch, matmul, config.rows, config.columns, config.depth)
    product, total, out = blocks.product, blocks.total, blocks.out
    transposed = {
        x.read_index for x in (matmul.a, matmul.b) if x.in_place_transposed and can_transpose(vendor, row)
    }
    for operand in (matmul.a, matmul.b):
        if not (operand.in_place or operand.read_index in transposed):
            stages.repack(sch, product, operand.read_index)
    promoted = promotes(matmul, row) or bool(row.scales)  # lowering folds the promotion into such a row
    if promoted and not matmul.scale_block:
        k_tiles, _ = sch.split(sch.get_loops(total)[-1], [None, config.depth])
        product = sch.rfactor(k_tiles, len(matmul.batch))

    # Tile `total`, then pull `product` in: the other way round fails for a symbolic M.
    *batch, i, j, k = sch.get_loops(total)
    if row.scales:
        k_tiles, *k_outer = sch.split(k, [None, config.depth // row.shape.k, row.shape.k // row.block])
        k_inner = []
    else:
        k_outer, (k_tiles, *k_inner) = [], [k] if promoted else sch.split(k, [None, config.depth])
    tile_row, warp_row, i = sch.split(i, [None, config.warps_down, config.rows // config.warps_down])
    band, tile_column, warp_column, j = sch.split(
        j, [None, _band(matmul, config), config.warps_across, config.columns // config.warps_across]
    )
    sch.reorder(band, *batch, tile_row, tile_column, warp_row, warp_column, k_tiles, *k_outer, i, j, *k_inner)
    if promoted:
        sch.compute_at(product, [k_tiles, *k_outer][-1], preserve_unit_loops=True)
    sch.reverse_compute_at(out, warp_column, preserve_unit_loops=True)
    if matmul.scale_block:
        stages.inline_maps(sch, total)
    for block in [product] + ([total] if promoted else []):
        sch.set_scope(block, 0, "local")

    first_step, instruction = _cut_into_instructions(sch, product, row)
    k_steps = k_outer[0] if row.scales else first_step
    sch.bind(warp_row, "threadIdx.z")
    sch.bind(warp_column, "threadIdx.y")
    marks: list[tuple[Any, str, int | str]] = [(k_tiles, RING, config.stages)]
    for read_index, fragment in sorted({matmul.a.read_index: row.a, matmul.b.read_index: row.b}.items()):
        # Lowering stages whatever an operand reads straight from global memory, packed as it is there.
        direct = stays_packed(row, fragment)
        copy = sch.cache_read(product, read_index, "local" if direct else vendor.shared_scope)
        stages.inline_views(sch, copy)  # zero padding becomes the copy's fill
        if row.scales:
            _join_blocks(sch, product, read_index, copy, row.block)
        load = copy if direct else sch.cache_read(product, read_index, "local")
        if read_index in transposed:
            _read_transposed(sch, product, read_index, copy, load)
        sch.compute_at(load, k_steps, preserve_unit_loops=True)
        if not direct:
            sch.compute_at(copy, k_tiles, preserve_unit_loops=True)
            marks.append((sch.get_loops(copy)[-2], BLOCK_COPY, 1))
        marks.append((sch.get_loops(load)[-2], LANES, row.name))

    sch.bind(band, "blockIdx.y")
    sch.bind(sch.fuse(*batch, tile_row, tile_column), "blockIdx.x")  # the only axis that may exceed 65,535

    elementwise = [out, sch.decompose_reduction(product, first_step if promoted else k_tiles)]
    if promoted:
        elementwise += [total, sch.decompose_reduction(total, k_tiles)]
    marks += [(sch.get_loops(block)[-2], LANES, row.name) for block in elementwise]
    sch.unroll(k_steps)
    sch.tensorize(instruction, get_intrin(row.name))

    for loop, mark, value in marks:
        sch.annotate(loop, mark, value)


def _band(matmul: Matmul, config: WarpConfig) -> int:
    tiles = ceil_div(static(matmul.n) or 1, config.columns)
    return max(width for width in range(1, _BAND + 1) if tiles % width == 0)


def _axes(sch: s_tir.Schedule, product: Any, read_index: int) -> list[int]:
    """An operand's axes in the order of the sums' axes, and then k."""
    block = sch.get(product)
    (access,) = find(block.body, Load, lambda x: x.source.same_as(block.reads[read_index].source))
    rank = {span.min: at for at, span in enumerate(block.writes[0].region)}
    return sorted(range(len(access.indices)), key=lambda at: rank.get(access.indices[at], len(rank)))


def _join_blocks(sch: s_tir.Schedule, product: Any, read_index: int, copy: Any, size: int) -> None:
    """An operand is [..., block, rows, k] in a sum of two stages, and [..., rows, k] to the hardware."""
    *lead, block, rows, k = _axes(sch, product, read_index)
    at = [tirx.Var(axis.var.name, dtype_of(axis.var)) for axis in sch.get(copy).iter_vars]
    joined = tirx.IndexMap(at, [*(at[i] for i in lead), at[rows], at[block] * size + at[k]], None)
    sch.transform_layout(copy, ("write", 0), joined, assume_injective_transform=True)
    sch.transform_block_layout(copy, joined)


def _read_transposed(sch: s_tir.Schedule, product: Any, read_index: int, copy: Any, load: Any) -> None:
    """The stage lies as the operand does, [..., k, rows], and the fragment as ever, [..., rows, k]."""
    *lead, rows, k = _axes(sch, product, read_index)
    for stage, order in ((copy, [*lead, k, rows]), (load, [*lead, rows, k])):
        sch.transform_layout(stage, ("write", 0), lambda *at: [at[i] for i in order])  # noqa: B023
        sch.reorder_block_iter_var(stage, order)


def _cut_into_instructions(sch: s_tir.Schedule, product: Any, row: MatrixInstruction) -> tuple[Any, Any]:
    """The loop over the steps of K, and the outermost loop of one instruction."""
    (i_outer, i), (j_outer, j), (k_outer, k) = (
        sch.split(loop, [None, extent])
        for loop, extent in zip(sch.get_loops(product)[-3:], (*row.shape[:2], row.block), strict=True)
    )
    sch.reorder(k_outer, i_outer, j_outer, i, j, k)
    return k_outer, i
