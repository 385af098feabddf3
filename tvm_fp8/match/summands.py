"""Takes the term of a sum apart into two operands and their scales."""

import math
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir.prim.expr import RShift

from ..ir import Buffer, Expr, Load, Var, cast, dtype_of, find, is_zero, like, static, substitute, uses
from ..ir.blocks import Stage, is_private, is_temporary, plain_stages
from ..legalize.values import bits_of
from .matmul import PROMOTION

_SCALE_BLOCKS = (PROMOTION, 64, 32, 16)  # a longer block is summed as several of these


@dataclass
class Product:
    """The sum over k of `operands[0] * operands[1] * block_scales`, times `scales`. Scales are float32."""

    k: Expr
    depth: Expr
    operands: list[Expr] = field(default_factory=list)  # all that changes with every k, before its widening
    block: int | None = None
    block_scales: list[Expr] = field(default_factory=list)  # they change every `block` of k
    scales: list[Expr] = field(default_factory=list)


def is_narrow(value: Expr) -> bool:
    return dtype_of(value) != "bool" and bits_of(dtype_of(value)) <= 8


def added(stage: Stage) -> Expr | None:
    """x, if the stage's store is `out[...] += x`."""
    value, place = stage.store.value, tirx.BufferLoad(stage.output, stage.store.indices)
    if isinstance(value, tirx.Cast):  # a short sum, widened for each step
        value, place = value.value, tirx.Cast(dtype_of(value.value), place)
    if not stage.reduction_axes or stage.guard is not None or not isinstance(value, tirx.Add | tirx.Sub):
        return None
    negated = isinstance(value, tirx.Sub)
    for own, other in [(value.a, value.b), (value.b, value.a)][: 2 - negated]:
        if tvm_ffi.structural_equal(own, place) and not uses(other, stage.output):
            return tirx.Mul(other, like(other, -1)) if negated else other
    return None


def slides(exprs: Any, summed: list[Any], axes: list[Any]) -> bool:
    """Whether an index mixes a summed axis with another, as a convolution's does."""
    indices = [index for load in find(exprs, Load) for index in load.indices if not find(index, Load)]
    return any(uses(index, *summed) and uses(index, *axes) for index in indices)


def factorize(func: tirx.PrimFunc, stage: Stage, term: Expr, nested: bool) -> Product | None:
    """With `nested`, a factor that is itself a sum adds its axis to this one's."""
    splitter = _Splitter(func, stage, nested)
    factors = splitter.split(term)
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
    for factor, divides in factors:
        factor = tidy(substitute(factor, axes), analyzer)
        block = _block_of(factor, product.k)
        if block == 1 and not divides:
            product.operands.append(factor)
            continue
        if block == 1:
            return None
        scale = tirx.Div(cast("float32", 1), cast("float32", factor)) if divides else factor
        (product.scales if block is None else product.block_scales).append(scale)
        product.block = product.block if block is None else math.gcd(block, product.block or block)
    return product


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

    def __init__(self, func: tirx.PrimFunc, stage: Stage, nested: bool) -> None:
        self.func, self.stage, self.nested = func, stage, nested
        self.stages = plain_stages(func)
        self.summed = {axis: stage.extent(axis) for axis in stage.reduction_axes}

    def split(self, expr: Expr) -> list[tuple[Expr, bool]]:
        """The factors, each with whether it divides."""
        dtype = dtype_of(expr)
        if is_narrow(expr) or not uses(expr, *self.summed):
            return [(expr, False)]
        if isinstance(expr, tirx.Mul) and ("float" in dtype or bits_of(dtype) >= 32):  # short integers wrap
            return self.split(expr.a) + self.split(expr.b)
        if isinstance(expr, tirx.Div) and "float" in dtype:
            return [*self.split(expr.a), (expr.b, True)]
        inner = self._definition(expr)
        if inner is None:
            return [(expr, False)]
        factors = self.split(inner)
        if any(is_narrow(x) and uses(x, *self.summed) for x, _ in factors) or _widens(inner, expr):
            return factors
        return factors if len(factors) == 1 and _widens(factors[0][0], expr) else [(expr, False)]

    def _definition(self, expr: Expr) -> Expr | None:
        if isinstance(expr, tirx.Cast):
            keeps_value = "float" in dtype_of(expr) or _widens(expr.value, expr)
            return expr.value if keeps_value else None
        producer = self._producer(expr.source) if isinstance(expr, Load) else None
        if producer is None:
            return None
        place = dict(zip(producer.store.indices, expr.indices, strict=True))
        if producer.is_map:
            return substitute(producer.store.value, place)
        term = added(producer) if producer.starts_in_place and is_zero(producer.block.init.value) else None
        if not self.nested or term is None or not is_private(self.func, expr.source, [producer, self.stage]):
            return None
        axes = producer.reduction_axes
        if (
            not producer.is_permutation([*producer.store.indices, *axes])
            or len(self.stage.loads(expr.source)) > 1
        ):
            return None
        self.summed |= {axis: producer.extent(axis) for axis in axes}
        return substitute(term, place)

    def _producer(self, buffer: Buffer) -> Stage | None:
        """The stage that defines a temporary, if its expression still holds where the sum runs."""
        writers = [x for x in self.stages if x.output.same_as(buffer) and x.position < self.stage.position]
        if not writers or not is_temporary(self.func, buffer):
            return None
        return writers[-1] if is_settled(self.func, writers[-1]) else None


def is_settled(func: tirx.PrimFunc, stage: Stage) -> bool:
    """Whether nothing else writes the stage's output, and nothing writes its inputs after it."""
    stores = find(func.body, tirx.BufferStore)
    own = find(stage.nest, tirx.BufferStore)
    after = stores[max(at for at, store in enumerate(stores) if store in own) + 1 :]
    alone = all(store in own for store in stores if store.buffer.same_as(stage.output))
    return alone and not any(stage.loads(store.buffer) for store in after)


def _widens(inner: Expr, outer: Expr) -> bool:
    """Whether the outer type holds every value of the inner one."""
    small, large = dtype_of(inner), dtype_of(outer)
    if ("float" in small and "float" not in large) or (small.startswith("int") and large.startswith("uint")):
        return False
    return bits_of(small) < bits_of(large)
