"""Takes the term of a sum apart into two operands and their scales."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir.prim.expr import RShift

from ..ir import (
    Expr,
    Load,
    Var,
    all_of,
    cast,
    conjuncts,
    dtype_of,
    find,
    is_zero,
    like,
    op_name,
    static,
    substitute,
    uses,
    zero_filled,
)
from ..ir.blocks import Stage
from ..legalize.values import bits_of
from .effects import Effects
from .matmul import PROMOTION

_SCALE_BLOCKS = (PROMOTION, 64, 32, 16)  # a longer block is summed as several of these
_HALVES = ("float16", "bfloat16")


class _Role(Enum):
    TIMES = auto()
    OVER = auto()
    WHERE = auto()  # a condition: elsewhere the term is zero


_Factors = list[tuple[Expr, _Role]]


@dataclass
class Product:
    """The sum over k of `operands[0] * operands[1] * block_scales`, times `scales`. Scales are float32."""

    k: Expr
    depth: Expr
    operands: list[Expr] = field(default_factory=list)  # all that changes with every k, before its widening
    block: int | None = None
    block_scales: list[Expr] = field(default_factory=list)  # they change every `block` of k
    scales: list[Expr] = field(default_factory=list)
    conditions: list[Expr] = field(
        default_factory=list
    )  # the same for every k: where one fails, nothing is added
    # Some factor is multiplied by a zero where the term left it out, which gives NaN if it is not finite.
    may_spoil: bool = False

    @property
    def suits_tensor_cores(self) -> bool:
        operands = self.operands
        return len(operands) == 2 and (
            any(map(is_narrow, operands)) or all(dtype_of(x) in _HALVES for x in operands)
        )

    @property
    def is_decoded(self) -> bool:
        """Whether a 16-bit operand meets a narrow one that is computed, or has short blocks of scales.

        The MMA is a 16-bit one anyway, so a 16-bit value that the function makes of the latter is best kept.
        """
        narrow = [zero_filled(x)[0] for x in self.operands if dtype_of(x) not in _HALVES]
        plain = all(isinstance(x, Load) for x in narrow) and self.block in (None, PROMOTION)
        return len(self.operands) == 2 and len(narrow) == 1 and not plain


def is_narrow(value: Expr) -> bool:
    return dtype_of(value) != "bool" and bits_of(dtype_of(value)) <= 8


def added(stage: Stage) -> Expr | None:
    """x, if the stage's store is `out[...] += x`. Under a guard, x is zero where that fails."""
    value, place = stage.store.value, tirx.BufferLoad(stage.output, stage.store.indices)
    if isinstance(value, tirx.Cast) and _widens(place, value.value):  # a short sum, widened for each step
        value, place = value.value, tirx.Cast(dtype_of(value.value), place)
    if (
        not stage.reduction_axes
        or uses(stage.guard, stage.output)
        or not isinstance(value, tirx.Add | tirx.Sub)
    ):
        return None
    if ("float" in dtype_of(value)) != ("float" in str(stage.output.dtype)):  # each step is truncated
        return None
    negated = isinstance(value, tirx.Sub)
    for own, other in [(value.a, value.b), (value.b, value.a)][: 2 - negated]:
        if tvm_ffi.structural_equal(own, place) and not uses(other, stage.output):
            term = tirx.Mul(other, like(other, -1)) if negated else other
            return term if stage.guard is None else masked(stage.guard, term)
    return None


def masked(condition: Expr, value: Expr) -> Expr:
    return tirx.if_then_else(condition, value, tirx.const(0, dtype_of(value)))


def slides(exprs: Any, summed: list[Any], axes: list[Any]) -> bool:
    """Whether an index mixes a summed axis with another, as a convolution's does."""
    indices = [index for load in find(exprs, Load) for index in load.indices if not find(index, Load)]
    return any(uses(index, *summed) and uses(index, *axes) for index in indices)


def factorize(effects: Effects, stage: Stage, term: Expr, nested: bool) -> Product | None:
    """With `nested`, a factor that is itself a sum adds its axis to this one's."""
    product = _factorize(_Splitter(effects, stage, nested), term)
    if product and product.is_decoded:
        kept = _factorize(_Splitter(effects, stage, nested, keeps_halves=True), term)
        if kept and kept.suits_tensor_cores and len({*map(dtype_of, kept.operands)}) == 1:
            return kept
    return product


def _factorize(splitter: "_Splitter", term: Expr) -> Product | None:
    stage, nested, factors = splitter.stage, splitter.nested, splitter.split(term)
    if uses([factor for factor, _ in factors], *splitter.inner):
        return None  # a sum was taken in, and then kept whole
    (_, outer), *inner = splitter.summed.items()
    sizes = [static(extent) for _, extent in inner]
    if None in sizes:
        return None
    depth = outer * math.prod(filter(None, sizes)) * (0 not in sizes) if inner else outer
    product = Product(Var("k", dtype_of(depth)), depth)
    axes, step = {}, 1
    for axis, size in reversed(list(zip(splitter.summed, [None, *sizes], strict=True))):
        axes[axis] = product.k // step % max(size, 1) if size is not None else product.k // step
        step *= max(size or 1, 1)
    analyzer = _analyzer_of(stage, product)
    masks = []
    for whole, role in factors:
        factor, divides = tidy(substitute(whole, axes), analyzer), role is _Role.OVER
        if role is _Role.WHERE:
            masks.append(factor)
            continue
        block = _block_of(factor, product.k)
        if block == 1 and not divides:
            product.operands.append(factor)
            continue
        if block == 1:
            return None
        scale = tirx.Div(cast("float32", 1), cast("float32", factor)) if divides else factor
        (product.scales if block is None else product.block_scales).append(scale)
        product.block = product.block if block is None else math.gcd(block, product.block or block)
    return product if not masks or (not nested and _apply_masks(product, masks, stage, analyzer)) else None


def _apply_masks(product: Product, masks: list[Expr], stage: Stage, analyzer: Any) -> bool:
    """Moves each condition into the operands that have all of its axes. False if that cannot be done.

    where(k <= i, a[i, k] * b[j, k], 0)    ->    where(k <= i, a[i, k], 0) * b[j, k]
    """
    bare = product.operands
    taken: list[list[Expr]] = [[] for _ in bare]
    exposed = [*masks, *product.block_scales]  # what is now read even where a condition fails
    for mask in masks:
        axes = [axis for axis in stage.spatial_extents if uses(mask, axis)]
        takes = [all(uses(operand, axis) for axis in axes) for operand in bare]
        taken = [[*own, mask] if fits else own for own, fits in zip(taken, takes, strict=True)]
        if not uses(mask, product.k):
            product.conditions.append(mask)
        elif any(takes):
            others = [x for x, fits in zip(bare, takes, strict=True) if not fits] + product.scales
            floats = [x for x in others + product.block_scales if "float" in dtype_of(x)]
            product.may_spoil |= bool(find(floats, Load))
            exposed += product.scales
        else:
            return False
    pairs = [(x, all_of(own)) for x, own in zip(bare, taken, strict=True)]
    product.operands = [x if mask is None else masked(mask, x) for x, mask in pairs]
    partly = [pair for pair, own in zip(pairs, taken, strict=True) if len(own) < len(masks)]
    return all(_is_in_bounds(x, given, analyzer) for x, given in [(exposed, None), *partly])


def _is_in_bounds(exprs: Any, given: Expr | None, analyzer: Any) -> bool:
    with analyzer.constraint_scope(tirx.const(True, "bool") if given is None else given):
        return all(
            analyzer.can_prove(index >= 0) and analyzer.can_prove(index < extent)
            for load in find(exprs, Load)
            for index, extent in zip(load.indices, load.source.shape, strict=True)
        )


def _analyzer_of(stage: Stage, product: Product) -> Any:
    """One that knows the axes' ranges, but keeps an axis whose only value is zero."""
    analyzer = tvm.sym.Analyzer()
    for var, extent in [*((axis, stage.extent(axis)) for axis in stage.axes), (product.k, product.depth)]:
        analyzer.bind(var, tvm.ir.Range(like(var, 0), like(var, 2) if static(extent) in (0, 1) else extent))
    return analyzer


def tidy(expr: Expr, analyzer: Any) -> Expr:
    """Simplifies the indices alone: TVM's simplifier is careless with floats."""

    def simplified(load: Any) -> Expr:
        return tirx.BufferLoad(load.source, [analyzer.simplify(index) for index in load.indices])

    def divided(shift: Any) -> Expr:
        return (
            shift.a // (1 << int(shift.b))
            if static(shift.b) is not None and "uint" not in dtype_of(shift)
            else shift
        )

    return tvm_ffi.structural_map(expr, [(Load, simplified), (RShift, divided)])


def by_block(expr: Expr, k: Expr, block: Expr, within: Expr, size: int) -> Expr:
    """The expression at `k = block * size + within`."""
    analyzer = tvm.sym.Analyzer()
    analyzer.bind(within, tvm.ir.Range(like(k, 0), like(k, size)))
    analyzer.bind(block, tvm.ir.Range(like(k, 0), Var("blocks", k.ty)))
    return tidy(substitute(expr, {k: block * size + within}), analyzer)


def _block_of(factor: Expr, k: Expr) -> int | None:
    """How many consecutive k share the factor's value; None if all do."""
    if not uses(factor, k):
        return None
    block, within = Var("block", k.ty), Var("within", k.ty)
    return next((x for x in _SCALE_BLOCKS if not uses(by_block(factor, k, block, within, x), within)), 1)


class _Splitter:
    """Looks through casts and producers for narrow values, and so drops the roundings on the way."""

    def __init__(self, effects: Effects, stage: Stage, nested: bool, keeps_halves: bool = False) -> None:
        self.effects, self.stage, self.nested, self.keeps_halves = effects, stage, nested, keeps_halves
        self.summed = {axis: stage.extent(axis) for axis in stage.reduction_axes}
        self.inner: list[Any] = []  # the buffers of the sums that were taken in

    def split(self, expr: Expr) -> _Factors:
        dtype, whole = dtype_of(expr), [(expr, _Role.TIMES)]
        if is_narrow(expr) or not uses(expr, *self.summed):
            return whole
        if self.keeps_halves and dtype in _HALVES and isinstance(expr, Load | tirx.Cast):
            return whole
        if isinstance(expr, tirx.Mul) and ("float" in dtype or bits_of(dtype) >= 32):  # short integers wrap
            factors = self.split(expr.a) + self.split(expr.b)
            wraps = dtype.startswith("uint") and (
                len(factors) > 2 or not all(is_narrow(x) for x, _ in factors)
            )
            return whole if wraps else factors
        if isinstance(expr, tirx.Div) and "float" in dtype:
            return [*self.split(expr.a), (expr.b, _Role.OVER)]
        if isinstance(expr, tirx.Cast) and dtype_of(expr.value) == "bool":
            return [(x, _Role.WHERE) for x in conjuncts(expr.value)]
        if choice := _unmasked(expr):
            condition, (first, *rest) = choice[0], self.split(choice[1])
            if not rest and first[1] is _Role.TIMES:
                return [(masked(condition, first[0]), _Role.TIMES)]
            return [first, *rest, *((x, _Role.WHERE) for x in conjuncts(condition))]
        inner = self._definition(expr)
        if inner is None:
            return whole
        factors = self.split(inner)
        if any(is_narrow(x) and uses(x, *self.summed) for x, _ in factors) or _widens(inner, expr):
            return factors
        return factors if len(factors) == 1 and _widens(factors[0][0], expr) else whole

    def _definition(self, expr: Expr) -> Expr | None:
        if isinstance(expr, tirx.Cast):
            keeps_value = "float" in dtype_of(expr) or _widens(expr.value, expr)
            return expr.value if keeps_value else None
        if not isinstance(expr, Load):
            return None
        if producer := self.effects.inlinable.get(expr.source):
            return substitute(
                producer.store.value, dict(zip(producer.store.indices, expr.indices, strict=True))
            )
        return self._inner_term(expr) if self.nested else None

    def _inner_term(self, load: Any) -> Expr | None:
        """Of a sum that only this stage reads, if its inputs are still the same here."""
        effects, stage = self.effects, self.stage
        producer = effects.stage_at.get(min(effects.writers.get(load.source, [-1])))
        if not (producer and effects.is_private(load.source, [producer, stage]) and producer.starts_in_place):
            return None
        term, axes = added(producer), producer.reduction_axes
        if (
            term is None
            or not is_zero(producer.block.init.value)
            or not producer.is_permutation([*producer.store.indices, *axes])
            or len(stage.loads(load.source)) != 1
            or any(axis in self.summed for axis in axes)
            or effects.is_written(effects.sources(producer), producer.index, stage.index + 1)
        ):
            return None
        self.summed |= {axis: producer.extent(axis) for axis in axes}
        self.inner.append(load.source)
        return substitute(term, dict(zip(producer.store.indices, load.indices, strict=True)))


def _unmasked(expr: Expr) -> tuple[Expr, Expr] | None:
    """(condition, x), for a choice between x and zero."""
    if isinstance(expr, tirx.Select):
        condition, then, otherwise = expr.condition, expr.true_value, expr.false_value
    elif op_name(expr).endswith("if_then_else"):
        condition, then, otherwise = expr.args
    else:
        return None
    if is_zero(otherwise):
        return condition, then
    return (tirx.Not(condition), otherwise) if is_zero(then) else None


def _widens(inner: Expr, outer: Expr) -> bool:
    """Whether the outer type holds every value of the inner one."""
    small, large = dtype_of(inner), dtype_of(outer)
    if ("float" in small and "float" not in large) or (small.startswith("int") and large.startswith("uint")):
        return False
    return bits_of(small) < bits_of(large)
