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
from ..match.matmul import Matmul, Operand
from ..tensor_intrin.instruction import MatrixInstruction
from ..tensor_intrin.registry import get_intrin
from ..tensor_intrin.synchronous import BLOCK_COPY, LANES, RING, THREADS
from ..tensor_intrin.warp import MMA_FP8
from . import stages, warp_quantizer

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


def lies_in_rows(operand: Operand) -> bool:
    """Whether it can be copied as it lies. Unlike TMA, these copies can stop before a tensor's last row."""
    return operand.in_place or (operand.major == "k" and operand.overhangs)


def is_computed(operand: Operand, row: MatrixInstruction) -> bool:
    """Whether each lane makes its registers from bytes that lie in shared memory as they do in the tensor."""
    return operand.decode is not None or (bool(row.scales) and operand.dtype in SUB_BYTE)


class Scheduler:
    """`product` is what the tensor cores compute. If its sums are promoted, `total` adds them up."""

    def __init__(
        self, sch: s_tir.Schedule, matmul: Matmul, config: WarpConfig, row: MatrixInstruction, vendor: Vendor
    ) -> None:
        self.sch, self.matmul, self.config, self.row, self.vendor = sch, matmul, config, row, vendor
        self.promoted = promotes(matmul, row) or bool(row.scales)  # lowering folds that into such a row
        self.blocks = config.depth // (matmul.scale_block or config.depth)  # of scales, in a stage
        self.marks: list[tuple[Any, str, int | str]] = []

    def run(self, whole: bool) -> None:
        """With `whole`, the kernel also has the epilogue's gate and its quantizer."""
        sch, epilogue = self.sch, self.matmul.epilogue
        children, whole = sch.get_child_blocks(stages.root(sch)), whole and self.has_no_other_producers()
        self.gate = children[epilogue.gate.position] if whole and epilogue.gate else None
        self.quantizer = [children[x.position] for x in (epilogue.amax, *epilogue.followers) if whole and x]
        self.factor_sums()
        self.tile()
        self.attach_epilogue()
        self.cut_into_instructions()
        for operand in sorted((self.matmul.a, self.matmul.b), key=lambda x: x.read_index):
            self.stage(operand)
        self.finish()

    def has_no_other_producers(self) -> bool:
        """Whether the gate and the quantizer read nothing that is computed elsewhere."""
        own, epilogue = {x.output for x in self.matmul.stages}, self.matmul.epilogue
        written = {x.buffer for x in find(stages.function(self.sch).body, tirx.BufferStore)} - own
        return not any(written.intersection(x.inputs) for x in epilogue.stages[len(epilogue.elementwise) :])

    def is_transposed(self, operand: Operand) -> bool:
        able = can_transpose(self.vendor, self.row) and self.blocks == 1
        return able and operand.in_place_transposed and not is_computed(operand, self.row)

    def factor_sums(self) -> None:
        sch, matmul, config = self.sch, self.matmul, self.config
        blocks = stages.prepare(sch, matmul, config.rows, config.columns, config.depth, self.blocks)
        self.product, self.total, self.out = blocks.product, blocks.total, blocks.out
        for operand in (matmul.a, matmul.b):
            if not (lies_in_rows(operand) or is_computed(operand, self.row) or self.is_transposed(operand)):
                stages.repack(sch, self.product, operand.read_index)
        if self.promoted and not matmul.scale_block:
            k_tiles, _ = sch.split(sch.get_loops(self.total)[-1], [None, config.depth])
            self.product = sch.rfactor(k_tiles, len(matmul.batch))

    def tile(self) -> None:
        """Tiles `total`, then pulls `product` in: the other way round fails for a symbolic M."""
        sch = self.sch
        *batch, i, j, k = sch.get_loops(self.total)
        self.k_tiles, *k_inner = [k] if self.promoted else sch.split(k, [None, self.config.depth])
        self.k_blocks: list[Any] = []  # over the blocks of a stage, and over those of one instruction
        if self.blocks > 1:
            together = self.row.shape.k // self.row.block
            self.k_tiles, *self.k_blocks = sch.split(k, [None, self.blocks // together, together])
        parts = batch if self.gate else []  # a warp sums a gate's halves in turn
        self.batch = batch[len(parts) :]
        self.tiles, inner = self.split_into_tiles(i, j)
        band, *tiles = self.tiles
        sch.reorder(band, *self.batch, *tiles, *parts, self.k_tiles, *self.k_blocks, *inner, *k_inner)
        if self.promoted:
            sch.compute_at(self.product, [self.k_tiles, *self.k_blocks][-1], preserve_unit_loops=True)
        self.marks.append((self.k_tiles, RING, self.config.stages))

    def split_into_tiles(self, i: Any, j: Any) -> tuple[list[Any], list[Any]]:
        """The loops over bands, a band's tiles and a tile's warps; and the two over a warp's part."""
        config = self.config
        count = ceil_div(static(self.matmul.n) or 1, config.columns)
        width = max(width for width in range(1, _BAND + 1) if count % width == 0)
        tile_row, warp_row, i = self.sch.split(i, [None, config.warps_down, config.rows // config.warps_down])
        band, tile_column, warp_column, j = self.sch.split(
            j, [None, width, config.warps_across, config.columns // config.warps_across]
        )
        return [band, tile_row, tile_column, warp_row, warp_column], [i, j]

    def attach_epilogue(self) -> None:
        sch = self.sch
        if self.gate:  # TVM bug: reverse_compute_at cannot place a reader of a constant range of its producer
            sch.compute_inline(self.out)
            self.out = self.gate
            tiles, inner = self.split_into_tiles(*sch.get_loops(self.out))
            sch.reorder(*tiles, *inner)
            sch.merge(self.tiles[-1], tiles[-1])
            self.tiles = list(sch.get_loops(self.out)[: len(tiles)])
        else:
            sch.reverse_compute_at(self.out, self.tiles[-1], preserve_unit_loops=True)
        if self.quantizer:
            loops = warp_quantizer.attach(
                sch, self.out, self.quantizer, self.tiles[2], self.vendor.shared_scope
            )
            self.marks += [(loop, THREADS, 1) for loop in loops]
        if self.matmul.scale_block:
            stages.inline_maps(sch, self.total)
        for block in [self.product] + ([self.total] if self.promoted else []):
            sch.set_scope(block, 0, "local")

    def cut_into_instructions(self) -> None:
        sch, extents = self.sch, (*self.row.shape[:2], self.row.block)
        (i_outer, self.instruction), (j_outer, j), (self.k_steps, k) = (
            sch.split(loop, [None, extent])
            for loop, extent in zip(sch.get_loops(self.product)[-3:], extents, strict=True)
        )
        sch.reorder(self.k_steps, i_outer, j_outer, self.instruction, j, k)
        sch.bind(self.tiles[-2], "threadIdx.z")
        sch.bind(self.tiles[-1], "threadIdx.y")

    def stage(self, operand: Operand) -> None:
        """A computed operand reads global memory here, and lowering gives it the copies that it needs."""
        sch, index, computed = self.sch, operand.read_index, is_computed(operand, self.row)
        load = copy = sch.cache_read(self.product, index, "local" if computed else self.vendor.shared_scope)
        (stages.inline_maps if operand.decode else stages.inline_views)(sch, copy)  # padding becomes its fill
        if self.blocks > 1 or computed:
            self.lay_in_rows(index, copy)
        if not computed:
            load = sch.cache_read(self.product, index, "local")
        if self.is_transposed(operand):
            self.read_transposed(index, copy, load)
        sch.compute_at(load, self.k_blocks[0] if self.row.scales else self.k_steps, preserve_unit_loops=True)
        if not computed:
            sch.compute_at(copy, self.k_tiles, preserve_unit_loops=True)
            self.marks.append((sch.get_loops(copy)[-2], BLOCK_COPY, 1))
        self.marks.append((sch.get_loops(load)[-2], LANES, self.row.name))

    def axes(self, read_index: int) -> list[int]:
        """An operand's axes in the order of the sums' axes, and then k."""
        block = self.sch.get(self.product)
        (access,) = find(block.body, Load, lambda x: x.source.same_as(block.reads[read_index].source))
        rank = {span.min: at for at, span in enumerate(block.writes[0].region)}
        return sorted(range(len(access.indices)), key=lambda at: rank.get(access.indices[at], len(rank)))

    def lay_in_rows(self, read_index: int, copy: Any) -> None:
        """The hardware takes [..., rows, k]. A sum of two stages has [..., blocks, rows, k] in some order."""
        at = [tirx.Var(axis.var.name, dtype_of(axis.var)) for axis in self.sch.get(copy).iter_vars]
        *lead, rows, k = (at[axis] for axis in self.axes(read_index))
        k = lead.pop() * self.matmul.scale_block + k if self.matmul.scale_block else k
        joined = tirx.IndexMap(at, [*lead, rows, k], None)
        self.sch.transform_layout(copy, ("write", 0), joined, assume_injective_transform=True)
        self.sch.transform_block_layout(copy, joined)

    def read_transposed(self, read_index: int, copy: Any, load: Any) -> None:
        """The stage lies as the operand does, [..., k, rows], and the fragment as ever, [..., rows, k]."""
        *lead, rows, k = self.axes(read_index)
        for stage, order in ((copy, [*lead, k, rows]), (load, [*lead, rows, k])):
            self.sch.transform_layout(stage, ("write", 0), lambda *at: [at[i] for i in order])  # noqa: B023
            self.sch.reorder_block_iter_var(stage, order)

    def finish(self) -> None:
        sch, (band, *tiles) = self.sch, self.tiles[:3]
        sch.bind(band, "blockIdx.y")
        sch.bind(sch.fuse(*self.batch, *tiles), "blockIdx.x")  # the only axis that may exceed 65,535
        zero = sch.decompose_reduction(self.product, self.k_steps if self.promoted else self.k_tiles)
        elementwise = [self.out, zero]
        if self.promoted:
            elementwise += [self.total, sch.decompose_reduction(self.total, self.k_tiles)]
        self.marks += [(sch.get_loops(block)[-2], LANES, self.row.name) for block in elementwise]
        for loop in (*self.k_blocks[:1], self.k_steps):
            sch.unroll(loop)
        sch.tensorize(self.instruction, get_intrin(self.row.name))
        for loop, mark, value in self.marks:
            sch.annotate(loop, mark, value)
