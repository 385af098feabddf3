"""Finds the matmuls that no tensor-core schedule took, and says why."""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from ..hardware.formats import FORMATS
from ..ir import Buffer, Expr, Load, Stmt, Var, dtype_of, find, static, substitute, uses
from ..ir.blocks import Stage, top_nests
from . import summands
from .effects import effects_of, is_injective
from .matmul import describe
from .sums import REPAIR

_SUMS = ("float32", "float16", "bfloat16", "int32")


@dataclass(frozen=True)
class SlowMatmul:
    name: str  # of its block, or else of its output
    output: Buffer
    obstacle: str  # with its cure


def slow_matmuls(func: tirx.PrimFunc) -> list[SlowMatmul]:
    """Each nest with no schedule that sums the products of a matrix's rows and another's columns."""
    effects, found = effects_of(func), []
    for index, nest in enumerate(top_nests(func)):
        if not effects.accesses[index].reads & effects.accesses[index].writes or not _is_unscheduled(nest):
            continue
        stage = effects.stage_at.get(index)
        for store in find(nest, tirx.BufferStore, lambda x: uses(x.value, x.buffer)):
            if products := _matrix_products(nest, store.indices, effects.inlined(store.value)):
                name = stage.block.name_hint if stage else store.buffer.name
                found.append(SlowMatmul(name, store.buffer, _obstacle(func, stage, products)))
    return found


def _is_unscheduled(nest: Stmt) -> bool:
    serial = all(loop.kind == tirx.ForKind.SERIAL and not loop.annotations for loop in find(nest, tirx.For))
    repairs = find(nest, s_tir.SBlock, lambda block: REPAIR in block.annotations)
    return serial and not repairs and not find(nest, tirx.AttrStmt)


def _matrix_products(nest: Stmt, place: Any, value: Expr) -> list[Expr]:
    """The multiplications whose sides share a summed loop, and each have a loop that the other lacks."""
    loops = {loop.loop_var for loop in find(nest, tirx.For) if static(loop.extent) != 1}
    for realize in find(nest, s_tir.SBlockRealize):
        axes = dict(zip((axis.var for axis in realize.block.iter_vars), realize.iter_values, strict=True))
        place, value = substitute([place, value], axes)
    summed = loops - set(find(place, Var))

    def turns(side: Expr) -> set[Any]:
        """A loop that is only divided stands for two: its quotient and its remainder."""
        loads = find(side, Load, lambda x: uses(x, *summed))
        parts = find(
            loads, (tirx.FloorDiv, tirx.Div, tirx.FloorMod, tirx.Mod), lambda x: x.a in loops - summed
        )
        halves = {(x.a, isinstance(x, tirx.FloorDiv | tirx.Div)) for x in parts}
        named = find(loads, Var, lambda var: var in loops)
        whole = {var for var in named if sum(map(var.same_as, named)) > sum(var.same_as(x.a) for x in parts)}
        return halves | {(var, half) for var in whole for half in (False, True)}

    def multiplies_matrices(product: Any) -> bool:
        a, b = turns(product.a), turns(product.b)
        return bool(a - b and b - a) and any(var in summed for var, _ in a & b)

    return find(value, tirx.Mul, multiplies_matrices)


def _obstacle(func: tirx.PrimFunc, stage: Stage | None, products: list[Expr]) -> str:
    if any(dtype_of(x) in FORMATS for x in products):
        return "each product is rounded to FP8: cast both operands to float32 before multiplying them"
    if stage is None or summands.added(stage) is None or not is_injective(stage):
        return "its loops cannot be proved to be a plain sum: give the sum a nest and an output of its own"
    if str(stage.output.dtype) not in _SUMS:
        return f"it sums in {stage.output.dtype}: sum in float32, and cast the result"
    if matmul := describe(func, stage):
        blocks = f" with a scale every {matmul.scale_block} of K" if matmul.scale_block else ""
        return (
            f"the target has no instruction for {matmul.a.dtype} by {matmul.b.dtype}{blocks}: "
            "convert the operands in a block of their own, or choose another target"
        )
    return (
        "its term is not two operands of 8 or 16 bits, times scales that change at most every 16 of K: "
        "fold the rest into an operand, and round that in a block of its own"
    )
