"""The schedule of a matmul whose tensor cores read shared memory asynchronously.

Only the MMA is tensorized. Copies, promotion and the epilogue stay ordinary loops that carry marks, so
that without `tensorize` the same schedule runs on the CPU.
"""

from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..codegen.tiles import marks
from ..errors import Error
from ..hardware.targets import Feature
from ..ir import Load, Var, dtype_of, find, itemsize, static, substitute, uses
from ..match.decode import streams
from ..match.matmul import Matmul, Operand
from ..tensor_intrin.asynchronous import SHARED, intrin_name
from ..tensor_intrin.instruction import MatrixInstruction
from ..tensor_intrin.registry import get_intrin
from . import stages
from .stages import Block
from .tile_config import (
    TileConfig,
    blocks_a_tile,
    decodes,
    has_few_scales,
    has_ragged_parts,
    k_tile,
    owners,
    promotes,
    repacked,
)

_DECODED_STEPS = 2  # instructions along K whose operands are decoded together, while the previous ones run
_NARROW = 16  # columns


def apply(
    sch: s_tir.Schedule, matmul: Matmul, config: TileConfig, row: MatrixInstruction, tensorize: bool
) -> None:
    if not tensorize and has_ragged_parts(matmul, config):  # only the lowering fills their scales with zeros
        raise Error(
            "without `tensorize`, split_k must divide the number of blocks of K: choose one that does"
        )
    _Scheduler(sch, matmul, config, row, tensorize).run()


class _Scheduler:
    """`product` is what the tensor core computes; `running` sums over K tiles, and `total` over split-K."""

    def __init__(
        self, sch: s_tir.Schedule, matmul: Matmul, config: TileConfig, row: MatrixInstruction, tensorize: bool
    ) -> None:
        self.sch, self.matmul, self.config, self.row, self.tensorize = sch, matmul, config, row, tensorize
        self.promotes, self.k_tile = promotes(matmul, row), k_tile(matmul, row)
        self.shared = SHARED if tensorize else "global"
        self.down = 1 if config.across else config.cluster
        self.along = config.cluster if config.across else 1
        self.row_factors = [config.warpgroups, config.m_repeats, row.shape.m]

    def run(self) -> None:
        self.factor_sums()
        self.tile()
        self.attach_epilogue()
        self.attach_quantizer()
        self.stage_operands()
        self.stage_scales()
        self.stage_epilogue_inputs()
        self.mark_fragments()
        if self.tensorize:
            self.sch.tensorize(self.instruction_loop, get_intrin(intrin_name(self.row, self.config.swap)))

    def factor_sums(self) -> None:
        sch, config, matmul = self.sch, self.config, self.matmul
        extents = [
            self.down * config.warpgroups * config.m_repeats * self.row.shape.m,
            self.along * config.columns,
        ]
        rows, columns = self.oriented(*extents)
        children, epilogue = sch.get_child_blocks(stages.root(sch)), matmul.epilogue
        self.amax = epilogue.amax and children[epilogue.amax.position]
        self.followers = [(children[stage.position], stage) for stage in epilogue.followers]
        blocks = stages.prepare(sch, matmul, rows, columns, self.k_tile * config.split_k, config.split_k)
        self.product, self.total, self.out = blocks.product, blocks.total, blocks.out
        if epilogue.gate:
            sch.compute_inline(self.out)
            self.out = children[epilogue.gate.position]
        else:
            stages.inline_maps(sch, self.out)
        for operand in repacked(matmul, config, self.row):
            stages.repack(sch, self.product, operand.read_index)
        factor_axis = len(matmul.batch)
        if self.promotes and not matmul.scale_block:
            blocks_of_k, _ = sch.split(sch.get_loops(self.total)[-1], [None, self.k_tile])
            self.product = sch.rfactor(blocks_of_k, factor_axis)
        self.running = self.total
        if config.split_k > 1:
            # Blocks of K beyond the last are zeros, and so are their staged scales: they need no guard.
            k = sch.get_loops(self.total)[-1]
            parts, _ = sch.split(k, [config.split_k, None], disable_predication=True)
            self.running = sch.rfactor(parts, factor_axis)
        if not self.promotes:
            self.product = self.running

    def tile(self) -> None:
        """Tiles `running`, then pulls `product` in: the other way round fails for a symbolic M."""
        sch, config = self.sch, self.config
        loops: list[Any] = list(sch.get_loops(self.running))
        batch, (i, j, *ranks, k) = loops[: len(self.matmul.batch)], loops[len(self.matmul.batch) :]
        parts = batch if self.matmul.epilogue.gate else []  # a gate's halves lie inside the tile
        self.k_tiles, *k_inner = [k] if self.promotes else sch.split(k, [None, self.k_tile])
        tiles, neighbours, (warpgroup, repeat, i), j = self.split_into_tiles(i, j, self.row_factors)
        *inside, j = sch.split(j, [config.n_repeats, config.n]) if config.n_repeats > 1 else [j]
        fragments = [repeat, *inside, *parts]
        self.fragment_loops = len(fragments)
        if (blocks := blocks_a_tile(self.matmul, self.row)) > 1:
            self.k_tiles, block = sch.split(k, [None, blocks])
            fragments.append(block)
        self.rank, self.tiles = [*ranks, *neighbours][0], [*batch[len(parts) :], *tiles]
        sch.reorder(*tiles, self.rank, self.k_tiles, warpgroup, *fragments, *self.oriented(i, j), *k_inner)
        if self.promotes:
            sch.compute_at(self.product, fragments[-1], preserve_unit_loops=True)
        self.instruction_loop, j, k = sch.get_loops(self.product)[-3:]
        self.k_steps, k = sch.split(k, [None, self.row.block])
        sch.reorder(self.k_steps, self.instruction_loop, j, k)
        self.marks = [
            (self.k_tiles, marks.STAGES, config.stages),
            (self.k_tiles, marks.UNROLL, config.unroll),
            *([(self.k_tiles, marks.PING_PONG, 1)] if config.ping_pong else []),
            *([(self.k_tiles, marks.RESIDENT, config.resident)] if config.resident > 1 else []),
            (warpgroup, marks.WARPGROUP, 1),
        ]

    def split_into_tiles(
        self, i: Any, j: Any, row_factors: list[int]
    ) -> tuple[list[Any], list[Any], list[Any], Any]:
        """(the two tile loops, the loop over a cluster's tiles if it has one, the rows, the columns)"""
        config, (i, j) = self.config, self.oriented(i, j)
        down = [] if config.split_k > 1 or config.across else [self.down]
        along = [] if config.split_k > 1 or down else [self.along]
        tile_row, *rows = self.sch.split(i, [None, *down, *row_factors])
        tile_column, *beside, columns = self.sch.split(j, [None, *along, config.columns])
        return [tile_row, tile_column], [*rows[: len(down)], *beside], rows[len(down) :], columns

    def attach_epilogue(self) -> None:
        sch, config = self.sch, self.config
        self.finisher, self.width = self.rank, config.n
        if config.split_k > 1 and self.matmul.epilogue.gate:
            self.merge_finishers()
        elif config.split_k > 1:
            sch.reverse_compute_at(self.total, self.tiles[-1], preserve_unit_loops=True)
            parts, *_, i, j = sch.get_loops(self.total)[-len(self.matmul.batch) - 3 :]
            i, j = self.oriented(i, j)
            self.width = config.n // owners(config)
            self.finisher, j = sch.split(j, [owners(config), self.width])
            warpgroup, repeat, i = sch.split(i, self.row_factors)
            sch.reorder(self.finisher, warpgroup, repeat, parts, i, j)
            self.parts = parts
            self.marks += [(self.finisher, marks.CLUSTER, 1), (warpgroup, marks.WARPGROUP, 1)]
        elif self.matmul.epilogue.gate:
            self.merge_gate()
        if not self.matmul.epilogue.gate:
            if (
                config.swap
            ):  # reordering its loops afterwards fails: a symbolic M makes its bindings non-affine
                order = list(range(len(sch.get(self.out).iter_vars)))
                sch.reorder_block_iter_var(self.out, [*order[:-2], order[-1], order[-2]])
            sch.reverse_compute_at(self.out, self.finisher, preserve_unit_loops=True)
        for block in dict.fromkeys((self.product, self.running, self.total)):
            sch.set_scope(block, 0, "local")

    def merge_gate(self) -> None:
        """TVM bug: reverse_compute_at cannot place a block that reads a constant range of its producer."""
        sch = self.sch
        i, j = sch.get_loops(self.out)
        tiles, (rank,), rows, columns = self.split_into_tiles(i, j, [prod(self.row_factors)])
        sch.reorder(*tiles, rank, *rows, columns)
        self.finisher = self.rank = sch.merge(self.rank, rank)
        self.tiles = list(sch.get_loops(self.out)[:2])

    def merge_finishers(self) -> None:
        """Likewise after split-K, where each block finishes its own columns of both halves."""
        sch, count, finishers = self.sch, owners(self.config), []
        self.width = self.config.n // count
        for block in (self.total, self.out):
            loops = list(sch.get_loops(block))
            half, i, j, ranks = loops if block is self.total else (None, *loops, None)
            tiles, _, rows, columns = self.split_into_tiles(
                i, j, self.row_factors if half else [prod(self.row_factors)]
            )
            finisher, columns = sch.split(columns, [count, self.width])
            sch.reorder(*tiles, finisher, *rows[:-1], *([half, ranks] if half else []), rows[-1], columns)
            finishers.append(finisher)
            if half:
                self.parts = ranks
                self.marks.append((rows[0], marks.WARPGROUP, 1))
        self.finisher = sch.merge(*finishers)
        sch.merge(self.tiles[-1], sch.get_loops(self.out)[1])
        *self.tiles, self.finisher = sch.get_loops(self.out)[:3]
        self.marks.append((self.finisher, marks.CLUSTER, 1))

    def attach_quantizer(self) -> None:
        """A tile is one block wide, so its values wait in registers for their row's amax."""
        sch, self.results = self.sch, []
        if not self.amax:
            return
        sch.reverse_compute_at(self.amax, self.finisher, preserve_unit_loops=True)
        for block, stage in self.followers:
            if any(other.loads(stage.output) for _, other in self.followers):
                sch.compute_inline(block)
            else:
                self.results.append((block, bool(stage.loads(sch.get(self.out).writes[0].source))))
        for block, each_column in self.results:
            if self.config.swap and each_column:
                sch.reorder_block_iter_var(block, [1, 0])
            sch.reverse_compute_at(block, self.finisher, preserve_unit_loops=True)
        for block in (self.out, self.amax):
            sch.set_scope(block, 0, "local")

    def stage_operands(self) -> None:
        for operand, extent in ((self.matmul.a, self.matmul.m), (self.matmul.b, self.matmul.n)):
            if operand is self.matmul.decoded and decodes(self.row):
                copies = self.decode(operand)
            else:
                copy = stages.k_major_copy(self.sch, self.product, operand.read_index, self.shared)
                copies = [(copy, self.attach_copy(copy, self.k_tiles))]
            for copy, loop in copies:
                heights = [x.source.shape[-2] for x in self.sch.get(copy).reads if len(x.source.shape) > 1]
                # Rows beyond the tensor are then rows beyond the result. Only Hopper's TMA has been timed.
                whole = len(heights) == 1 and tvm.sym.Analyzer().can_prove_equal(heights[0], extent)
                if whole and self.row.needs == Feature.WGMMA:
                    self.marks.append((loop, marks.CLIP, 1))
                if self.config.prefetch and operand is self.matmul.b:
                    self.marks.append((loop, marks.PREFETCH, self.config.prefetch))

    def decode(self, operand: Operand) -> list[tuple[Block, Any]]:
        """Computes an operand in registers, from copies of its inputs. Gives each with its outer loop."""
        sch = self.sch
        block = stages.k_major_copy(sch, self.product, operand.read_index, "local")
        if operand.decode:
            stages.inline_maps(sch, block)
        steps = int(sch.get(self.k_steps).extent)
        # As measured: twice as many where the MMAs are very short, or are all waited for after that many.
        doubled = self.config.n <= _NARROW or (self.matmul.scale_block and steps == 2 * _DECODED_STEPS)
        together = min(_DECODED_STEPS * (2 if doubled else 1), steps)
        self.k_steps, _ = sch.split(self.k_steps, [None, together])
        sch.compute_at(block, self.k_steps, preserve_unit_loops=True)
        node = sch.get(block)
        (store,) = find(node.body, tirx.BufferStore)
        read = streams(store.value, store.indices[-2])
        copies = []
        for at, region in enumerate(node.reads):
            if region.source in read:
                copies.append(sch.cache_read(block, at, self.shared))
                if self.matmul.epilogue.gate:
                    self.part_first(copies[-1], read[region.source][0].indices, store.indices[0])
        *_, rows, k = sch.get_loops(block)
        step, k = sch.split(k, [None, self.row.shape.k])
        sch.reorder(step, rows, k)
        self.marks += [(loop, marks.FRAGMENT, 1) for loop in (rows, k)]
        return [(copy, self.attach_copy(copy, self.k_tiles)) for copy in copies]

    def part_first(self, copy: Block, indices: Any, part: Var) -> None:
        """Gives a gate's halves an axis of their own, so that the rows between them are not copied."""
        simplify = tvm.sym.Analyzer().simplify
        for axis, index in enumerate(indices):
            if step := static(simplify(substitute(index, {part: part + 1}) - index)):
                at = [tirx.Var(x.var.name, dtype_of(x.var)) for x in self.sch.get(copy).iter_vars]
                halved = tirx.IndexMap(
                    at, [at[axis] // step, *at[:axis], at[axis] % step, *at[axis + 1 :]], None
                )
                if step > 1:
                    self.sch.transform_block_layout(copy, halved)
                    self.sch.transform_layout(copy, ("write", 0), halved)
                    return

    def stage_scales(self) -> None:
        """A scale for each row travels with its K tile. Coarser ones are few, and are fetched once a tile."""
        if not self.matmul.scale_block:
            return
        if self.row.scales:  # the instruction fetches and applies them
            stages.inline_maps(self.sch, self.running)
            return
        few = has_few_scales(self.matmul)
        for index, loads, axes in self.inputs(self.running):
            each_row = any(x.same_as(axis) for load in loads for x in load.indices for axis in axes)
            self.stage(self.running, index, self.rank if few and not each_row else self.k_tiles)

    def stage_epilogue_inputs(self) -> None:
        """Scales and biases, and with `preload` matrices too, wait in shared memory for the epilogue."""
        loop = self.tiles[-1] if self.config.split_k > 1 else self.rank
        for index, loads, axes in self.inputs(self.out):
            # A gather, or two places of one buffer, would stage far more than a tile's worth.
            simple = all(isinstance(x, Var | tirx.IntImm) for x in loads[0].indices) and len(loads[0].indices)
            varying = [[x for x in load.indices if static(x) is None] for load in loads]
            alike = all(tvm_ffi.structural_equal(x, varying[0]) for x in varying)
            is_matrix = all(uses(loads, axis) for axis in axes)
            if (
                simple
                and alike
                and (self.config.preload or not is_matrix)
                and itemsize(loads[0].source.dtype)
            ):
                copy = self.stage(self.out, index, loop)
                if is_matrix and self.config.borrow:
                    self.marks.append((copy, marks.BORROW, 1))
        stages.inline_maps(self.sch, self.out)

    def mark_fragments(self) -> None:
        sch = self.sch
        if self.config.split_k > 1:
            self.mark_fragment(sch.decompose_reduction(self.total, self.parts), oriented=True)
            self.mark_fragment(self.total, oriented=True)
        zero = sch.decompose_reduction(self.running, self.k_tiles)
        self.marks.append((sch.get_loops(zero)[-3 - self.fragment_loops], marks.WARPGROUP, 1))
        self.mark_fragment(zero)
        if self.promotes:
            self.mark_fragment(sch.decompose_reduction(self.product, self.k_steps))
            self.mark_fragment(self.running)
        rows = self.mark_tile(*sch.get_loops(self.out)[-2:])
        if self.config.transpose_stores:
            self.marks.append((rows, marks.TRANSPOSE, 1))
        if self.amax and self.config.swap:
            columns, block, rows = sch.get_loops(self.amax)[-3:]
            sch.reorder(block, columns)
            self.mark_columns(sch.decompose_reduction(self.amax, columns))
            sch.reorder(rows, columns)
            self.mark_tile(rows, columns)
        elif self.amax:
            rows, block, columns = sch.get_loops(self.amax)[-3:]
            sch.reorder(block, rows)
            rows = self.mark_tile(rows, columns)
            self.marks.append(
                (sch.get_loops(sch.decompose_reduction(self.amax, rows))[-1], marks.FRAGMENT, 1)
            )
        for block, each_column in self.results:
            rows, columns = sch.get_loops(block)[-2:]
            if not each_column:
                sch.reorder(columns, rows)
            if self.config.swap and not each_column:
                self.mark_columns(block)
            else:
                self.mark_tile(rows, *([columns] if each_column else []))
        self.marks += [(loop, marks.TILE, 1) for loop in self.tiles]
        self.marks += [(self.tiles[-2], marks.BAND, self.config.band), (self.rank, marks.CLUSTER, 1)]
        for loop, mark, value in self.marks:
            sch.annotate(loop, mark, value)

    def mark_tile(self, rows: Any, *columns: Any) -> Any:
        """Cuts loops over the whole tile into fragments. Returns the loop over a fragment's rows."""
        warpgroup, _, rows = self.sch.split(rows, self.row_factors)
        self.marks += [(warpgroup, marks.WARPGROUP, 1), *[(x, marks.FRAGMENT, 1) for x in (rows, *columns)]]
        return rows

    def mark_columns(self, block: Block) -> None:
        self.marks += [(self.sch.get_loops(block)[-1], x, 1) for x in (marks.FRAGMENT, marks.COLUMNS)]

    def mark_fragment(self, block: Block, oriented: bool = False) -> None:
        loops = self.sch.get_loops(block)[-2:]
        if self.config.swap and not oriented:
            self.sch.reorder(*loops[::-1])
        self.marks += [(loop, marks.FRAGMENT, 1) for loop in loops]

    def stage(self, block: Block, read_index: int, loop: Any) -> Any:
        """Copies an input to shared memory under the loop. Returns the copy's outermost loop."""
        copy = self.sch.cache_read(block, read_index, self.shared)
        stages.inline_maps(self.sch, copy)
        return self.attach_copy(copy, loop)

    def attach_copy(self, copy: Block, loop: Any) -> Any:
        """Returns the copy's outermost loop."""
        sch = self.sch
        sch.compute_at(copy, loop, preserve_unit_loops=True, index=-2)
        loops = sch.get_loops(copy)[-len(sch.get(copy).iter_vars) :]
        self.marks += [(x, marks.COPY, 1) for x in loops]
        return loops[0]

    def inputs(self, block: Block) -> list[tuple[int, list[Any], list[Any]]]:
        """For each global buffer that the block's value reads: its read index, its loads, the tile's axes."""
        node = self.sch.get(block)
        (store,) = find(node.body, tirx.BufferStore)
        local = find(
            store.value, Load, lambda x: x.source.scope() == "local" and not x.source.same_as(store.buffer)
        )
        axes = list(local[0].indices)[-2:]
        addresses = [list(store.indices), *(list(x.indices) for x in find(store.value, Load))]
        skipped, found = {store.buffer, *(x.source for x in find(addresses, Load))}, []
        for index, region in enumerate(node.reads):
            loads = find(store.value, Load, lambda x, region=region: x.source.same_as(region.source))
            if loads and region.source.scope() == "global" and region.source not in skipped:
                found.append((index, loads, axes))
        return found

    def oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        """(of A, of B) <-> (of the instruction's rows, of its columns)"""
        return (second, first) if self.config.swap else (first, second)
