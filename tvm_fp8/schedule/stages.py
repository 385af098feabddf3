"""The steps that every tiled matmul schedule starts with: pad the product, and fuse its epilogue."""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from ..ir import Buffer, Load, find
from ..ir.blocks import plain_stages
from ..match.matmul import Matmul, is_temporary, is_view

Block = Any  # a schedule's handle of a block

KEEP = "fp8.keep"  # on a block that must not be inlined


@dataclass
class Blocks:
    """A padded matmul. `total` has loops (batch..., m, n, k), and `out` has axes (batch..., m, n)."""

    product: Block
    total: Block  # is `product`, without block scales
    out: Block  # the whole epilogue as one block; it alone knows the true extents


def prepare(
    sch: s_tir.Schedule, matmul: Matmul, rows: int, columns: int, depth: int, blocks: int = 1
) -> Blocks:
    """Pads M, N and K to multiples of these. With block scales, K is in whole blocks already, and
    the number of `blocks` is padded.

    Predicated blocks cannot be tensorized, hence the padding. The padded operands are views, which
    `inline_views` moves into the copies that read them.
    """
    children = sch.get_child_blocks(root(sch))
    product = children[matmul.product.position]
    total = children[matmul.total.position] if matmul.scale_block else product
    epilogue = [children[stage.position] for stage in matmul.epilogue.elementwise] or [
        sch.cache_write(total, 0, "global")
    ]
    for block in epilogue[:-1]:
        sch.compute_inline(block)
    out = epilogue[-1]
    _order_like_accumulator(sch, out, sch.get(total).writes[0].source)

    for block, stage in {product: matmul.product, total: matmul.total}.items():
        loop_of = dict(zip(_bindings(sch, block), sch.get_loops(block), strict=True))
        sch.reorder(*[loop_of[at] for at in _axis_order(stage)])
    *outer, row, column, k = _axis_order(matmul.product)
    multiples = {row: rows, column: columns, k: 1 if matmul.scale_block else depth}
    if matmul.scale_block:
        multiples[outer[-1]] = blocks
    sch.pad_einsum(product, [multiples.get(at, 1) for at in range(len(matmul.product.axes))])
    (reader,) = sch.get_consumers(product)
    if not sch.get(reader).same_as(sch.get(total if matmul.scale_block else out)):
        sch.compute_inline(reader)  # the copy that removes the padding
    inline_maps(sch, out)
    _hide_other_producers(sch, out, total)
    return Blocks(product, total, out)


def repack(sch: s_tir.Schedule, product: Block, read_index: int) -> None:
    """Gives an operand that cannot be fetched in place a padded, K-major copy in global memory."""
    copy = k_major_copy(sch, product, read_index, "global")
    sch.annotate(copy, KEEP, 1)


def k_major_copy(sch: s_tir.Schedule, product: Block, read_index: int, scope: str) -> Block:
    """A copy of an operand whose indices are (batch..., row, k). Zero padding becomes the copy's fill."""
    block = sch.get(product)
    source = block.reads[read_index].source
    (load,) = find(block.body, Load, lambda x: x.source.same_as(source))
    (store_indices,) = [[r.min for r in region.region] for region in block.writes]
    rank = {axis: at for at, axis in enumerate(store_indices)}
    order = sorted(range(len(load.indices)), key=lambda at: rank.get(load.indices[at], len(rank)))
    copy = sch.cache_read(product, read_index, scope)
    inline_views(sch, copy)
    if order != sorted(order):
        sch.transform_layout(copy, ("write", 0), lambda *at: [at[i] for i in order])
    return copy


def inline_views(sch: s_tir.Schedule, block: Block) -> None:
    """Inlines the block's producers that only move or zero-pad data."""
    _inline_producers(sch, block, is_view)


def inline_maps(sch: s_tir.Schedule, block: Block) -> None:
    """Inlines the block's elementwise producers."""
    _inline_producers(sch, block, lambda f, x: x.is_map and is_temporary(f, x.output))


def root(sch: s_tir.Schedule) -> Block:
    return sch.get_sblock(function(sch).body.block.name_hint)


def function(sch: s_tir.Schedule) -> Any:
    return sch.mod[sch.func_working_on] if sch.func_working_on else sch.mod["main"]


def _inline_producers(sch: s_tir.Schedule, block: Block, test: Any) -> None:
    while True:
        func = function(sch)
        sources = [region.source for region in sch.get(block).reads]
        wanted = [
            stage.block
            for stage in plain_stages(func)
            if any(stage.output.same_as(source) for source in sources)
            and KEEP not in stage.block.annotations
            and test(func, stage)
        ]
        if not wanted:
            return
        sch.compute_inline(next(p for p in sch.get_producers(block) if sch.get(p).same_as(wanted[0])))


def _hide_other_producers(sch: s_tir.Schedule, out: Block, total: Block) -> None:
    """`reverse_compute_at` wants every producer under the loop, even one that has long finished."""
    others = {x.source for block in sch.get_producers(out) for x in sch.get(block).writes}
    others.remove(sch.get(total).writes[0].source)
    if hidden := [at for at, region in enumerate(sch.get(out).reads) if region.source in others]:
        sch.unsafe_hide_buffer_access(out, "read", hidden)
        sch.annotate(root(sch), KEEP, 1)  # dependencies are found anew only when the root block changes
        sch.unannotate(root(sch), KEEP)


def _axis_order(stage: Any) -> list[int]:
    """The positions of the stage's axes: as its output has them, then the reduction."""
    position = {axis: at for at, axis in enumerate(stage.axes)}
    return [position[axis] for axis in (*stage.store.indices, *stage.reduction_axes)]


def _bindings(sch: s_tir.Schedule, block: Block) -> list[int]:
    """For each loop around a plain block, the position of the axis that it drives."""
    loops = [sch.get(loop) for loop in sch.get_loops(block)]
    position = {value: at for at, value in enumerate(loops[-1].body.iter_values)}
    return [position[loop.loop_var] for loop in loops]


def _order_like_accumulator(sch: s_tir.Schedule, out: Block, accumulator: Buffer) -> None:
    block = sch.get(out)
    position = {axis.var: at for at, axis in enumerate(block.iter_vars)}
    load, *_ = find(block.body, Load, lambda x: x.source.same_as(accumulator))
    order = [position[index] for index in load.indices]
    if order != sorted(order):
        sch.reorder_block_iter_var(out, order)
