"""Tells a user why an FP8 matmul would miss a GPU's tensor cores, in place of a slow kernel."""

from tvm import tirx

from ..errors import Error
from ..hardware.formats import FORMATS
from ..ir import Expr, Load, dtype_of, find, uses
from ..ir.blocks import Stage, plain_stages
from . import summands, untangle
from .matmul import describe

_SUMS = ("float32", "float16", "bfloat16")


def refuse_slow_matmuls(func: tirx.PrimFunc) -> None:
    """For a GPU, once every matmul that can have tensor cores has them."""
    if not isinstance(func, tirx.PrimFunc) or func.attrs.get("tirx.is_scheduled"):
        return
    func = untangle.untangle(func)
    for stage in plain_stages(func):
        if products := _narrow_products(func, stage):
            raise Error(
                f'block "{stage.block.name_hint}" is an FP8 matmul that cannot use tensor cores: '
                f"{_obstacle(func, stage, products)}. To keep it as it is, schedule it yourself"
            )


def _narrow_products(func: tirx.PrimFunc, stage: Stage) -> list[Expr]:
    """If the stage sums a product with narrow floats in it: the multiplications of a row by a column."""
    term, summed = summands.added(stage), stage.reduction_axes
    if term is None:
        return []
    for other in reversed(plain_stages(func)):
        if other.is_map and other.position < stage.position and str(other.output.dtype) not in FORMATS:
            term = other.inline_into(term)
    while isinstance(term, tirx.Cast):
        term = term.value
    axes = [axis for axis in stage.axes if not uses(summed, axis)]
    narrow = find(term, Load, lambda x: dtype_of(x) in FORMATS and uses(x, *summed))
    if not narrow or not isinstance(term, tirx.Mul | tirx.Div) or summands.slides(term, summed, axes):
        return []

    def has_own_axis(side: Expr, other: Expr) -> bool:
        loads = find(side, Load, lambda x: uses(x, *summed))
        return any(uses(loads, axis) and not uses(other, axis) for axis in axes)

    return find(term, tirx.Mul, lambda x: has_own_axis(x.a, x.b) and has_own_axis(x.b, x.a))


def _obstacle(func: tirx.PrimFunc, stage: Stage, products: list[Expr]) -> str:
    if any(dtype_of(x) in FORMATS for x in products):
        return "each product is rounded to FP8: cast both operands to float32 before multiplying them"
    if str(stage.output.dtype) not in _SUMS:
        return f"it sums in {stage.output.dtype}: sum in float32, and cast the result"
    if matmul := describe(func, stage):
        blocks = f" with a scale every {matmul.scale_block} of K" if matmul.scale_block else ""
        return (
            f"the target has no instruction for {matmul.a.dtype} by {matmul.b.dtype}{blocks}: "
            "convert the operands in a block of their own, or choose another target"
        )
    return (
        "its term is not two operands times scales that change at most every 16 of K: "
        "fold the rest into an operand, and round that to FP8 in a block of its own"
    )
