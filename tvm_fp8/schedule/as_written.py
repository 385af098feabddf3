"""Keeps the meaning of the nests that no matmul schedule takes, where TVM's own handling would lose it."""

import math
import warnings
from typing import Any

from tvm import s_tir, tirx

from ..ir import Load, Stmt, Var, dtype_of, find, like, rewrite, seq, static, substitute, uses, when
from ..ir.blocks import Stage, host_accesses, make_nest, make_serial_nest, plain_stages, top_nests
from ..match import untangle
from ..match.effects import distinct_axes
from ..match.matmul import Matmul, summand
from ..match.sums import is_never_empty

_MOST_SERIAL_TURNS = 1 << 16  # that one GPU thread may take with no warning


def in_blocks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Only a block can be given to a GPU's threads, so loads and stores outside any move into one.

    if n[0] > 0: for i: y[i] = 1    ->    for i: block(i): if n[0] > 0: y[i] = 1
    """
    return untangle.attach_inits(untangle.untangle(func)) if host_accesses(func, in_blocks=False) else func


def serialize_collisions(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Where two turns of an update may meet in one element, their loops move inside the block.

    for i, j: block(i, j): y[to[i], j] += x[i, j]    ->    for j: block(j): for i: y[to[i], j] += x[i, j]
    """
    new = {}
    for stage in plain_stages(func):
        if stage.loads(stage.output) and stage.block.init is None and stage.reads_in_place:
            apart = distinct_axes(stage.store.indices, stage.spatial_extents)
            if len(apart) < len(stage.spatial_extents):
                new[stage] = [_serial(stage, apart)]
    return untangle.with_stages(func, new) if new else func


def _serial(stage: Stage, apart: list[Any]) -> Stmt:
    (realize,) = find(stage.nest, s_tir.SBlockRealize)
    axis_of = dict(zip(realize.iter_values, stage.axes, strict=True))
    body = stage.block.body
    for loop in find(stage.nest, tirx.For):  # the innermost first
        if not uses(apart, axis := axis_of[loop.loop_var]):
            body = tirx.For(
                loop.loop_var, loop.min, loop.extent, loop.kind, substitute(body, {axis: loop.loop_var})
            )
    return make_serial_nest(stage.block.name_hint, {axis: stage.extent(axis) for axis in apart}, body)


def as_one_sum(matmul: Matmul) -> dict[Stage, list[Stmt]]:
    """For block scales that no family takes: the partial sums would fill memory if they were stored."""
    product, total = matmul.product, matmul.total
    if product is total:
        return {}
    term = summand(total)
    load, *others = total.loads(product.output)
    if others or not _is_factor(load, term):
        return {}
    inner = substitute(summand(product), dict(zip(product.store.indices, load.indices, strict=True)))
    value = rewrite(total.store.value, Load, lambda x: inner if x.source.same_as(product.output) else x)
    spatial, summed = [*total.spatial_extents], [*total.reduction_axes, *product.reduction_axes]
    store = tirx.BufferStore(total.output, value, total.store.indices)
    nest = make_nest(
        total.block.name_hint,
        [*total.spatial_extents.values()],
        [total.extent(summed[0]), product.extent(summed[1])],
        lambda *at: substitute(store, dict(zip(spatial + summed, at, strict=True))),
    )
    return {product: [], total: [nest]}


def _is_factor(load: Any, term: Any) -> bool:
    if isinstance(term, tirx.Mul):
        return _is_factor(load, term.a) or _is_factor(load, term.b)
    if isinstance(term, tirx.Cast) and "float" in dtype_of(term):
        return _is_factor(load, term.value)
    return bool(term.same_as(load))


def start_empty_sums(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM runs an init in the first turn of its reduction, and so never if the reduction has no turns.

    for k in range(n):                      if n <= 0: total[i] = 0
        block(init: total[i] = 0)     ->    for k in range(n): ...
    """

    def on_loop(loop: Any) -> Stmt:
        loops, realize = [loop], loop.body
        while isinstance(realize, tirx.For):
            loops, realize = [*loops, realize], realize.body
        if not isinstance(realize, s_tir.SBlockRealize) or realize.block.init is None:
            return loop
        bound = [*zip(realize.block.iter_vars, realize.iter_values, strict=True)]
        summed = [value for axis, value in bound if axis.iter_type == tirx.IterVar.CommReduce]
        reduces = [x for x in loops if uses(summed, x.loop_var)]
        doubtful = [x.extent for x in reduces if not is_never_empty(x.extent)]
        outermost = set(find(summed, Var)) & variables <= {x.loop_var for x in loops}
        serial = all(x.kind == tirx.ForKind.SERIAL for x in loops)
        if not (doubtful and outermost and serial and reduces[0] is loop) or uses(doubtful, *variables):
            return loop
        places = {axis.var: value for axis, value in bound}
        start = substitute(when(realize.predicate, realize.block.init), places)
        start = substitute(start, {x.loop_var: 0 for x in reduces})
        for inner in reversed([x for x in loops if x not in reduces]):
            var = Var(inner.loop_var.name, inner.loop_var.ty)
            start = tirx.For(
                var, inner.min, inner.extent, inner.kind, substitute(start, {inner.loop_var: var})
            )
        return seq(when(tirx.any(*(x <= like(x, 0) for x in doubtful)), start), loop)

    blocks = find(func.body, s_tir.SBlock, lambda block: block.init is not None)
    if all(is_never_empty(axis.dom.extent) for block in blocks for axis in block.iter_vars if axis.iter_type):
        return func
    variables = {loop.loop_var for loop in find(func.body, tirx.For)}
    return func.with_body(rewrite(func.body, tirx.For, on_loop))


def warn_of_single_threads(before: tirx.PrimFunc, after: tirx.PrimFunc) -> None:
    """Of each long nest that has been given to one thread of a GPU."""
    known = {
        loop.loop_var for loop in find(before.body, tirx.For, lambda x: x.kind == tirx.ForKind.THREAD_BINDING)
    }
    for nest in top_nests(after):
        threads = find(nest, tirx.For, lambda loop: loop.kind == tirx.ForKind.THREAD_BINDING)
        if len(threads) == 1 and static(threads[0].extent) == 1 and threads[0].loop_var not in known:
            extents = [static(loop.extent) for loop in find(nest, tirx.For)]
            if None in extents or math.prod(filter(None, extents)) > _MOST_SERIAL_TURNS:
                name = find(nest, tirx.BufferStore)[-1].buffer.name
                message = (
                    f"one GPU thread computes all of {name}, since its turns cannot be proved independent: "
                    "give each an element of its own, or schedule it yourself"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)
