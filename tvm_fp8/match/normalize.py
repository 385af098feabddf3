"""Rewrites the natural spellings of a matmul of 8 or 16 bits into the two that `recognize` knows.

docs/spellings.md lists the spellings.
"""

from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir import Expr, Load, Var, find, rewrite, static, substitute, uses
from ..ir.blocks import Stage, as_stage, make_nest, plain_stages, root_block
from . import summands, untangle
from .effects import distinct_axes, effects_of, is_injective
from .indices import widen_mixed_indices
from .matmul import describe, recognize
from .sums import Sum, is_tileable, restate

_SUMS = ("float32", "float16", "bfloat16", "int32")
_MOST_UNFOLDED = 2**31  # elements of a convolution's input, once each window has a row of its own


def normalize(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function itself, if it has no matmul that needs rewriting."""
    if not isinstance(func, tirx.PrimFunc) or func.attrs.get("tirx.is_scheduled"):
        return func
    root = root_block(func)
    if root and (root.match_buffers or root.annotations):
        return func
    if not find(func.body, tirx.BufferStore, lambda store: uses(store.value, store.buffer)):
        return func  # it sums nothing
    result = untangle.attach_inits(untangle.untangle(func))
    sums = [stage for stage in plain_stages(result) if stage.reduction_axes]
    if not (any(_find_sum(result, stage) for stage in sums) or recognize(result)):
        return func
    result = untangle.one_writer_each(widen_mixed_indices(result))
    for _ in sums:  # each is rewritten at most once
        if (rewritten := _rewrite_one(result)) is None:
            break
        result = rewritten
    result = untangle.without_idle_stages(untangle.one_writer_each(result))
    return func if _is_same(result, func) else result


def _is_same(func: tirx.PrimFunc, other: tirx.PrimFunc) -> bool:
    names = [[block.name_hint for block in find(x, s_tir.SBlock)] for x in (func, other)]
    return names[0] == names[1] and bool(tvm_ffi.structural_equal(func, other))


def _rewrite_one(func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    """The last stage comes first, since it may be the outer one of two sums."""
    stages = [stage for stage in plain_stages(func) if stage.reduction_axes]
    sums = [found for stage in stages if (found := _as_sum(func, stage, nested=False))]
    known = [(found, describe(func, found.stage)) for found in sums]
    finished = {x.index for found, m in known if m and _is_canonical(found) for x in (m.product, m.total)}
    for stage in reversed(stages):
        if stage.index not in finished and (found := _find_sum(func, stage)):
            nests, allocated = restate(found)
            return untangle.without_idle_stages(untangle.with_stages(func, {stage: nests}, allocated))
    return None


def _find_sum(func: tirx.PrimFunc, stage: Stage) -> Sum | None:
    """A product of two matrices if it can be seen as one, else of a matrix and a vector."""
    by_vector = None
    for spelling in _with_axes_split(stage):
        found = _as_sum(func, spelling, nested=True) or _as_sum(func, spelling, nested=False)
        if found and found.rows and found.columns:
            return found
        by_vector = by_vector or found
    return by_vector


def _with_axes_split(stage: Stage) -> Iterator[Stage]:
    """The stage; then, while it has `x // n` and `x % n` of some spatial axis x, with an axis for each."""
    yield stage
    analyzer, extents = tvm.sym.Analyzer(), stage.spatial_extents
    kinds = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
    parts = find(stage.block.body, kinds, lambda x: x.a in extents and not uses(x.b, *stage.axes))
    parts = [x for x in parts if static(x.b) != 1 and analyzer.can_prove(extents[x.a] % x.b == 0)]
    parts = [x for x in parts if not analyzer.can_prove_equal(extents[x.a], x.b) and not find(x.b, Load)]
    if not parts or not (stage.block.init is None or stage.starts_in_place):
        return
    whole, size = min(((x.a, x.b) for x in parts), key=lambda pair: static(pair[1]) or 0)
    others = [axis for axis in extents if not axis.same_as(whole)]
    shape = [*map(extents.get, others), analyzer.simplify(extents[whole] // size), size]

    def moved(node: Any) -> Any:
        def at(*axes: Expr) -> Any:
            (outer, inner), summed = axes[len(others) : len(shape)], axes[len(shape) :]

            def part(x: Any) -> Expr:
                if not (
                    x.a.same_as(whole) and not uses(x.b, *stage.axes) and analyzer.can_prove(x.b % size == 0)
                ):
                    return x
                if analyzer.can_prove_equal(x.b, size):
                    return outer if isinstance(x, tirx.FloorDiv | tirx.Div) else inner
                times = analyzer.simplify(x.b // size)
                return (
                    outer // times
                    if isinstance(x, tirx.FloorDiv | tirx.Div)
                    else outer % times * size + inner
                )

            places = dict(zip(others + stage.reduction_axes, (*axes[: len(others)], *summed), strict=True))
            return substitute(rewrite(node, kinds, part), places | {whole: outer * size + inner})

        return at

    start = None if stage.block.init is None else moved(stage.block.init.value)
    depths = [*map(stage.extent, stage.reduction_axes)]
    nest = make_nest(stage.block.name_hint, shape, depths, moved(stage.block.body), start)
    if split := as_stage(nest, stage.position, stage.index):
        yield from _with_axes_split(split)


def _as_sum(func: tirx.PrimFunc, stage: Stage, nested: bool) -> Sum | None:
    term, init, effects = summands.added(stage), stage.block.init, effects_of(func)
    if term is None or str(stage.output.dtype) not in _SUMS or effects.accesses[stage.index].ordered:
        return None
    if init is not None and not (stage.starts_in_place and not uses(init, *stage.reduction_axes)):
        return None
    if any(x.source.same_as(stage.output) and not stage.is_own(x.indices) for x in find(init, Load)):
        return None
    product = summands.factorize(effects, stage, term, nested)
    if product is None or not product.suits_tensor_cores:
        return None
    if uses(stage.store.indices, *stage.reduction_axes) or not is_injective(stage):
        return None
    axes = [*dict.fromkeys(find(stage.store.indices, Var, lambda var: var in stage.spatial_extents))]
    unfolds = summands.slides(product.operands, [product.k], axes) and not _is_flat(product, stage)
    a, b = product.operands
    sides = [_side(stage, axes, a, b, unfolds), _side(stage, axes, b, a, unfolds)]
    if not any(sides) or ((nested or unfolds) and not all(sides)):
        return None
    position = {axis: at for at, axis in enumerate(axes)}
    if (position[sides[0][-1]] if sides[0] else -1) > (position[sides[1][-1]] if sides[1] else -1):
        product.operands.reverse()
        sides.reverse()
    found = Sum(stage, product, axes, *sides)
    return None if unfolds and found.operand_size > _MOST_UNFOLDED else found


def _is_flat(product: summands.Product, stage: Stage) -> bool:
    """Whether no element of an operand serves two terms of one row, as it does in a convolution."""
    extents = stage.spatial_extents | {product.k: product.depth}
    loads = find(product.operands, Load, lambda x: summands.slides(x, [product.k], [*stage.spatial_extents]))
    return all(product.k in set(distinct_axes(load.indices, extents)) for load in loads)


def _side(stage: Stage, axes: list[Any], operand: Expr, other: Expr, together: bool) -> list[Any]:
    """The axes that only this operand has: all together, or the last whose extent is not one."""
    own = [axis for axis in axes if uses(operand, axis) and not uses(other, axis)]
    if together or not own:
        return own
    return [max(reversed(own), key=lambda axis: static(stage.extent(axis)) != 1)]


def _is_canonical(found: Sum) -> bool:
    """For a stage that `recognize` knows. Tensor intrinsics also want the row's operand to come first."""
    stage, product = found.stage, found.product
    operands = [x.source for x in product.operands if isinstance(x, Load)]
    loaded = [x.source for x in find(stage.store.value.b, Load)]
    return (
        tvm_ffi.structural_equal([operands, operands], [loaded, [x.source for x in stage.block.reads]])
        and not (product.scales or product.block_scales or found.is_empty)
        and is_tileable(product.depth)
        and str(stage.output.dtype) == found.dtype
        and tvm_ffi.structural_equal([stage.store.indices[-2]], found.rows)
    )
