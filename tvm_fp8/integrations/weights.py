"""How a linear layer's FP8 weight is scaled, whatever the framework."""

from typing import Any

from ..errors import Error
from ..ops.arrays import Shape
from ..ops.definitions import BLOCK, Scale
from ..ops.operands import scale_shapes
from ..ops.quantize import ROW

Block = tuple[int, int] | None

DTYPE = "float8_e4m3fn"
SQUARE = (BLOCK, BLOCK)
KINDS: dict[Block, Scale] = {None: "tensor", ROW: "row", SQUARE: "128x128"}


def checked_block(block: Any) -> Block:
    block = tuple(block) if isinstance(block, list) else block
    if block not in list(KINDS):
        raise Error(f"`block` is {block!r}: a weight's is one of {', '.join(map(str, KINDS))}")
    return block  # type: ignore[no-any-return]


def block_of(weight: Shape, scale: Shape) -> Block:
    """Where a shape fits several blocks, they mean the same."""
    if len(weight) != 2:
        raise Error(f"the weight has shape {weight}, but must be (N, K)")
    shapes = scale_shapes(weight)
    choices = {
        SQUARE: [shapes["128x128"]],
        ROW: [shapes["row"], (*shapes["row"], 1)],
        None: [(), (1,), (1, 1)],
    }
    for block, fitting in choices.items():
        if scale in fitting:
            return block
    raise Error(
        f"a scale of shape {scale} does not fit a weight of shape {weight}: pass one scale, "
        f"{choices[ROW][1]} for rows, or {shapes['128x128']} for 128x128 blocks"
    )


def activation_block(weight: Block) -> tuple[int, int]:
    """Scales along K cost the GEMM time, so activations have them only where the weight does."""
    return (1, BLOCK) if weight == SQUARE else ROW
