"""Rewrites the natural spellings of a narrow matmul into the two that `recognize` knows.

The rewritten sum is in float32 (int32 for integers) and is rounded once. Scales leave it: those that change
along K go to a second stage, and the others to the epilogue. docs/spellings.md lists the spellings.
"""

import functools
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from ..ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    Var,
    cast,
    ceil_div,
    dtype_of,
    find,
    is_zero,
    like,
    statements,
    static,
    substitute,
    uses,
)
from ..ir.blocks import Stage, is_temporary, make_nest, plain_stages, root_block, spans
from . import summands, untangle
from .indices import widen_mixed_indices
from .matmul import PROMOTION, describe, recognize
from .summands import Product

_SAFE_INTEGER_DEPTH = 2**31 // 255**2  # no sum of this many 8-bit products leaves int32


@dataclass(frozen=True)
class _Sum:
    """A stage that is a matmul."""

    stage: Stage
    product: Product
    row: Any  # an axis of the stage; None for a vector
    column: Any


def normalize(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function itself, if it has no matmul of narrow operands that needs rewriting."""
    if not isinstance(func, tirx.PrimFunc) or func.attrs.get("tirx.is_scheduled"):
        return func
    root = root_block(func)
    if root and (root.match_buffers or root.annotations):
        return func
    if not find(func.body, tirx.BufferStore, lambda store: uses(store.value, store.buffer)):
        return func  # it sums nothing
    result = untangle.attach_inits(untangle.untangle(func))
    sums = plain_stages(result)
    if not (any(_find_sum(result, stage) for stage in sums) or recognize(result)):
        return func
    result = widen_mixed_indices(result)
    for _ in sums:  # each is rewritten at most once
        if (rewritten := _rewrite_one(result)) is None:
            break
        result = rewritten
    result = untangle.one_writer_each(result)
    return func if _is_same(result, func) else result


def _is_same(func: tirx.PrimFunc, other: tirx.PrimFunc) -> bool:
    names = [[block.name_hint for block in find(x, s_tir.SBlock)] for x in (func, other)]
    return names[0] == names[1] and bool(tvm_ffi.structural_equal(func, other))


def _rewrite_one(func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """The last stage comes first, since it may be the outer one of two sums."""
    stages = plain_stages(func)
    sums = [found for stage in stages if (found := _as_sum(func, stage, nested=False))]
    known = [(found, describe(func, found.stage)) for found in sums]
    finished = {x.position for found, m in known if m and _is_canonical(found) for x in (m.product, m.total)}
    for stage in reversed(stages):
        if stage.position in finished:
            continue
        if found := _find_sum(func, stage):
            return _rewrite(func, found)
    return None


def _find_sum(func: tirx.PrimFunc, stage: Stage) -> _Sum | None:
    return _as_sum(func, stage, nested=True) or _as_sum(func, stage, nested=False)


def _as_sum(func: tirx.PrimFunc, stage: Stage, nested: bool) -> _Sum | None:
    term, init = summands.added(stage), stage.block.init
    if term is None or str(stage.output.dtype) not in ("float32", "float16", "bfloat16", "int32"):
        return None
    if init is not None and not stage.starts_in_place:
        return None
    product = summands.factorize(func, stage, term, nested)
    if product is None or len(product.operands) != 2 or not any(map(summands.is_narrow, product.operands)):
        return None
    axes = [index for index in stage.store.indices if not isinstance(index, tirx.IntImm)]
    units = [axis for axis in stage.axes if static(stage.extent(axis)) == 1 and not uses(axes, axis)]
    if not stage.is_permutation([*axes, *units, *(x for x in stage.reduction_axes if not uses(units, x))]):
        return None
    if summands.slides(product.operands, [product.k], axes):
        return None
    sides = [_side(stage, axes, *pair) for pair in (product.operands, product.operands[::-1])]
    if sides == [None, None] or (nested and None in sides):
        return None
    position = {axis: at for at, axis in enumerate(axes)}
    if position.get(sides[0], -1) > position.get(sides[1], -1):
        product.operands.reverse()
        sides.reverse()
    return _Sum(stage, product, *sides)


def _side(stage: Stage, axes: list[Any], operand: Expr, other: Expr) -> Any:
    """The last axis that only this operand has, passing over those of extent one."""
    own = [axis for axis in axes if uses(operand, axis) and not uses(other, axis)]
    return max(reversed(own), key=lambda axis: static(stage.extent(axis)) != 1, default=None)


def _sum_dtype(product: Product) -> str:
    return "int32" if all("int" in dtype_of(x) for x in product.operands) else "float32"


def _is_canonical(found: _Sum) -> bool:
    """For a stage that `recognize` knows. Tensor intrinsics also want the row's operand to come first."""
    stage, product = found.stage, found.product
    operands = [x.source for x in product.operands if isinstance(x, Load)]
    loaded = [x.source for x in find(stage.store.value.b, Load)]
    return (
        tvm_ffi.structural_equal([operands, operands], [loaded, [x.source for x in stage.block.reads]])
        and not (product.scales or product.block_scales or _is_empty(found))
        and str(stage.output.dtype) == _sum_dtype(product)
        and stage.store.indices[-2].same_as(found.row)
    )


def _is_empty(found: _Sum) -> bool:
    return 0 in map(static, (found.product.depth, *map(found.stage.extent, found.stage.axes)))


def _rewrite(func: tirx.PrimFunc, found: _Sum) -> tirx.PrimFunc:
    stage, init = found.stage, found.stage.block.init
    start = tirx.BufferLoad(stage.output, stage.store.indices) if init is None else init.value
    builder = _Builder(found)
    if _is_empty(found):
        builder.finish(start)
    else:
        builder.build(start)
    result = untangle.with_stages(func, {stage: builder.nests}, builder.allocated)
    while unused := [x for x in plain_stages(result) if _is_idle(result, x)]:
        result = untangle.with_stages(result, {x: [] for x in unused})
    return result


def _is_idle(func: tirx.PrimFunc, stage: Stage) -> bool:
    """Whether it stores nothing, or nothing that is read."""
    if any(static(stage.extent(axis)) == 0 for axis in stage.axes if not uses(stage.reduction_axes, axis)):
        return True
    others = [nest for nest in statements(root_block(func).body) if not nest.same_as(stage.nest)]
    return is_temporary(func, stage.output) and not uses(others, stage.output)


class _Builder:
    """Makes the stages that replace one sum. Expressions are in terms of the old stage's axes."""

    def __init__(self, found: _Sum) -> None:
        self.stage, self.product = found.stage, found.product
        self.nests: list[Stmt] = []
        self.allocated: list[Buffer] = []
        self.name, self.k = self.stage.block.name_hint, self.product.k
        self.extents = {axis: self.stage.extent(axis) for axis in self.stage.axes}
        self.extents[self.k] = self.product.depth
        stored = [index for index in self.stage.store.indices if isinstance(index, Var)]
        self.row, self.column = (self._axis("unit", 1) if x is None else x for x in (found.row, found.column))
        self.batch = [axis for axis in stored if not uses([self.row, self.column], axis)]

    def build(self, start: Expr) -> None:
        product, stage = self.product, self.stage
        dtype, out = _sum_dtype(product), str(stage.output.dtype)
        wide, depth = "int32" if out == "int32" else "float32", static(product.depth)
        may_overflow = dtype == "int32" != out and (depth is None or depth > _SAFE_INTEGER_DEPTH)
        axes = [*self.batch, self.row, self.column]
        if product.block or may_overflow:
            summed, term = self._partial_sums(dtype, product.block or PROMOTION, wide)
        else:
            a, b = (
                self._operand(x, side, self.k) for x, side in zip(product.operands, axes[-2:], strict=True)
            )
            summed, term = self.k, tirx.Mul(cast(dtype, a), cast(dtype, b))

        in_place = tirx.BufferLoad(stage.output, stage.store.indices)
        same_axes = len(axes) == len(in_place.indices) and all(map(Var.same_as, axes, in_place.indices))
        if (
            same_axes
            and stage.fills_output
            and dtype_of(term) == out
            and is_zero(start)
            and not product.scales
        ):
            self._define(self.name, axes, term, summed, stage.output)
            return
        value = self._define(f"{self.name}_sum", axes, term, summed)
        value = substitute(value, {x: 0 for x in axes if not uses(stage.axes, x)})
        value = functools.reduce(tirx.Mul, [cast(wide, x) for x in (value, *product.scales)])
        self.finish(value if is_zero(start) else tirx.Add(value, cast(wide, start)))

    def finish(self, value: Expr) -> None:
        output = self.stage.output
        store = tirx.BufferStore(output, cast(str(output.dtype), value), self.stage.store.indices)
        self.nests.append(untangle.restated(self.stage, store))

    def _partial_sums(self, dtype: str, size: int, wide: str) -> tuple[Any, Expr]:
        """Defines the sum of each block of K. Gives the axis over blocks, and the term to sum over it."""
        product = self.product
        block, within = self._axis("block", ceil_div(product.depth, size)), self._axis("within", size)
        k = block * size + within

        def padded(operand: Expr, side: Any) -> Expr:
            zero = tirx.const(0, dtype_of(operand))
            value = tirx.if_then_else(
                k < product.depth, summands.by_block(operand, self.k, block, within, size), zero
            )
            return cast(dtype, self._operand(value, block, side, within))

        a, b = map(padded, product.operands, (self.row, self.column))
        partial = self._define(
            f"{self.name}_partial", [*self.batch, block, self.row, self.column], tirx.Mul(a, b), within
        )
        scales = [cast(wide, summands.by_block(x, self.k, block, within, size)) for x in product.block_scales]
        return block, tirx.Mul(cast(wide, partial), functools.reduce(tirx.Mul, scales or [cast(wide, 1)]))

    def _operand(self, value: Expr, *inner: Any) -> Expr:
        """A load that runs over the whole of a buffer of its own."""
        axes = [*(x for x in self.batch if uses(value, x)), *inner]
        is_own = isinstance(value, Load) and not all(uses(x, value.source) for x in self.product.operands)
        if is_own and spans(value.source, value.indices, {x: self.extents[x] for x in axes}):
            return value
        return self._define(f"{self.name}_operand", axes, value)

    def _axis(self, name: str, extent: Expr) -> Any:
        axis = Var(name, self.k.ty)
        self.extents[axis] = like(axis, extent)
        return axis

    def _define(
        self, name: str, axes: list[Any], value: Expr, summed: Any = None, buffer: Buffer = None
    ) -> Expr:
        shape = [self.extents[axis] for axis in axes]
        if buffer is None:
            buffer = tirx.decl_buffer(shape, dtype_of(value), name)
            self.allocated.append(buffer)
        reduce = [] if summed is None else [summed]
        result = tirx.BufferLoad(buffer, axes)
        store = tirx.BufferStore(buffer, tirx.Add(result, value) if reduce else value, axes)
        units = {axis: 0 for axis in self.stage.axes if not uses([*axes, *reduce], axis)}

        def body(*at: Expr) -> Stmt:
            return substitute(store, units | dict(zip([*axes, *reduce], at, strict=True)))

        self.nests.append(make_nest(name, shape, [self.extents[axis] for axis in reduce], body))
        return result
