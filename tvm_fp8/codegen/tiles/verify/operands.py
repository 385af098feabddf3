"""The rules for what a tile kernel copies into shared memory, and what its MMAs read there."""

from typing import Any

from tvm import tirx

from ....ir import Buffer, Load, find, itemsize, static, substitute, unpacked_size, uses
from ....tensor_intrin.asynchronous import SHARED
from ....tensor_intrin.instruction import MatrixInstruction, Memory, Operand
from ....tensor_intrin.table import INSTRUCTIONS
from ...layouts.shared import CHUNK, CORE_ROWS
from .. import marks
from ..copies import matrix_shape, operand_layout, source_box
from ..kernel import Nest
from ..marks import CLUSTER, COPY, FRAGMENT, PING_PONG, STAGES
from ..step import touched
from .outline import Outline, Path, marked, refuse, require


def check(outline: Outline) -> None:
    for path, nest in outline.copies:
        _check_copy(outline, path, nest)
    for path, mma in outline.mmas:
        row = INSTRUCTIONS[mma.instruction]
        require(marked(path, STAGES), path, f'an MMA lies in the "{STAGES}" loop')
        first, second = mma.operands
        if row.a.memory == Memory.SHARED:
            _check_operand(outline, path, first, row, row.a, row.shape.m)
        else:
            _check_decode(outline, path, first.source, row)
        _check_operand(outline, path, second, row, row.b, row.shape.n // row.blocks)
        if row.blocks > 1:
            _check_pair(outline, path, second.source)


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
        if nest.buffer.same_as(buffer) and (
            marked(where, STAGES) or outline.row.d.memory == Memory.REGISTERS
        ):
            return where, nest
    refuse(path, f'{buffer.name} must be filled by a "{COPY}" nest inside the "{STAGES}" loop')


def _check_operand(
    outline: Outline, path: Path, place: Any, row: MatrixInstruction, operand: Operand, height: int
) -> None:
    """The MMA reads `height` rows of the tile."""
    buffer, analyzer, k = place.source, outline.analyzer, row.block
    where, nest = _copy_into(outline, path, buffer)
    box = source_box(nest, 2, analyzer)
    if not (box and box.aligned(analyzer) and (operand.transposable or not box.transposed)):
        refuse(
            where,
            "TMA copies a box of a tensor whose K is contiguous (for 16-bit values, either axis may be) and "
            "whose rows are a multiple of 16 bytes (of 128 values, for FP6 and FP4), and pads only with "
            "zeros, only beyond its edges; repack the operand with a cache_read to global first",
        )
    layout, (rows, columns) = operand_layout(nest, box, height), matrix_shape(nest)
    swizzles = (
        operand.swizzles if itemsize(buffer.dtype) else operand.swizzles[:1]
    )  # TMA pads only whole lines
    unit = layout.swizzle // unpacked_size(buffer.dtype) if box.transposed else CORE_ROWS
    # A tile may come in pieces, as from pages. wgmma can take its K from two slabs of single chunks.
    top, left = substitute(list(nest.indices[-2:]), dict.fromkeys(nest.variables[-2:], 0))
    in_pieces = analyzer.can_prove(tirx.all(top % rows == 0, left % columns == 0))
    width, least = static(buffer.shape[-1]) or 1, min(swizzles)
    if row.d.memory == Memory.REGISTERS and not box.transposed and width % k == 0:
        swizzles = (*swizzles, CHUNK)
    require(
        layout.swizzle in swizzles and rows % unit == 0 and width % columns == 0 and in_pieces,
        where,
        f"an operand's tile is a multiple of {least} bytes along its contiguous axis, and of "
        f"{unit} rows high; this is {[rows, columns]}",
    )
    top, left = place.indices[-2:]
    aligned = analyzer.can_prove(tirx.all(top % unit == 0, left % k == 0))
    require(aligned, path, f"an operand starts at a multiple of {unit} rows and {k} columns")


def _check_decode(outline: Outline, path: Path, buffer: Buffer, row: MatrixInstruction) -> None:
    m, _, k = row.shape
    nests = [(where, nest) for where, nest in outline.fragments if buffer in touched(where[-1])]
    for where, nest in nests:
        own = [load.source for load in find(nest.value, Load) if load.source.scope() == "local"]
        near = all(marked(outline.homes.get(x, ()), STAGES) and not x.same_as(buffer) for x in own)
        whole = len(nest.extents) == 2 and nest.extents[0] == m and nest.extents[1] % k == 0
        always = not nest.guards and not any(
            where[-1] in set(find(x, tirx.For)) for x in find(outline.root, tirx.IfThenElse)
        )
        require(
            marked(where, STAGES) and whole and near and always and nest.buffer.same_as(buffer),
            where,
            f'the operand {buffer.name} is computed inside the "{STAGES}" loop, in fragments of {m} rows '
            f"by a multiple of {k}, under no condition, from no registers but that loop's; only MMAs read it",
        )
    require(nests, path, f'{buffer.name} must be computed by a "{FRAGMENT}" nest')
    require(
        not marks.value(outline.k_loop, PING_PONG, 0), path, f'"{PING_PONG}" takes no operand from registers'
    )


def _check_pair(outline: Outline, path: Path, halved: Buffer) -> None:
    where, nest = _copy_into(outline, path, halved)
    ranks = [loop.loop_var for loop in marked(where, CLUSTER)]
    box = source_box(nest, 2, outline.analyzer)
    same = box and not uses(box.corner, *ranks) and matrix_shape(nest)[0] == outline.row.shape.n
    rule = f"{outline.row.name} needs a cluster of 2 that shares {halved.name}, in tiles of its width"
    require(outline.extents[CLUSTER] == 2 and same, path, rule)
