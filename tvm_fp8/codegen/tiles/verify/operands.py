"""The rules for what a tile kernel copies into shared memory, and what its MMAs read there."""

from typing import Any

from tvm import tirx

from ....ir import Buffer, Load, find, static, unpacked_size, uses
from ....tensor_intrin import tcgen05
from ....tensor_intrin.asynchronous import SHARED
from ..copies import source_box
from ..kernel import SWIZZLE_BYTES, SWIZZLE_ROWS, Nest
from ..marks import CLUSTER, COPY, STAGES
from ..ops import target_of
from .outline import Outline, Path, marked, refuse, require


def check(outline: Outline) -> None:
    for path, nest in outline.copies:
        _check_copy(outline, path, nest)
    for path, call in outline.mmas:
        require(marked(path, STAGES), path, f'an MMA lies in the "{STAGES}" loop')
        operands = [target_of(x) for x in call.args[2:4]]
        for operand in operands:
            _check_operand(outline, path, operand)
        if outline.row.modifier == tcgen05.PAIR:
            _check_pair(outline, path, operands[not outline.swapped].source)


def _check_copy(outline: Outline, path: Path, nest: Nest) -> None:
    inwards = nest.buffer.scope() == SHARED and all(
        x.source.scope() == "global" for x in find(nest.value, Load)
    )
    require(inwards, path, f'a copy goes from global memory to "{SHARED}"')
    once = sum(other.buffer.same_as(nest.buffer) for _, other in outline.copies) == 1
    read = find(outline.root, Load, lambda x: x.source.same_as(nest.buffer))
    require(once and read, path, f"{nest.buffer.name} must be filled by one copy, and read")


def _copy_into(outline: Outline, path: Path, buffer: Buffer) -> tuple[Path, Nest]:
    for where, nest in outline.copies:
        if nest.buffer.same_as(buffer) and marked(where, STAGES):
            return where, nest
    refuse(path, f'{buffer.name} must be filled by a "{COPY}" nest inside the "{STAGES}" loop')


def _check_operand(outline: Outline, path: Path, operand: Any) -> None:
    buffer, analyzer, k = operand.source, outline.analyzer, outline.row.shape.k
    where, nest = _copy_into(outline, path, buffer)
    *_, rows, columns = 1, *nest.extents
    wide = columns * unpacked_size(buffer.dtype) == SWIZZLE_BYTES and static(buffer.shape[-1]) == columns
    require(
        wide and rows % SWIZZLE_ROWS == 0,
        where,
        f"an operand's tile is {SWIZZLE_BYTES} bytes of K wide, and a multiple of {SWIZZLE_ROWS} rows high; "
        f"this is {nest.extents}",
    )
    box = source_box(nest, 2, analyzer)
    require(
        box and box.aligned(analyzer),
        where,
        "TMA copies a box of a tensor whose K is contiguous and whose rows are a multiple of 16 bytes (of "
        "128 values, for FP6 and FP4), and pads only with zeros, only beyond its edges; repack the operand "
        "with a cache_read to global first",
    )
    row, column = operand.indices[-2:]
    aligned = analyzer.can_prove(tirx.all(row % SWIZZLE_ROWS == 0, column % k == 0))
    require(aligned, path, f"an operand starts at a multiple of {SWIZZLE_ROWS} rows and {k} columns")


def _check_pair(outline: Outline, path: Path, halved: Buffer) -> None:
    where, nest = _copy_into(outline, path, halved)
    ranks = [loop.loop_var for loop in marked(where, CLUSTER)]
    box = source_box(nest, 2, outline.analyzer)
    same = box and not uses(box.corner, *ranks) and nest.extents[-2] == outline.row.shape.n
    rule = f"{outline.row.name} needs a cluster of 2 that shares {halved.name}, in tiles of its width"
    require(outline.extents[CLUSTER] == 2 and same, path, rule)
