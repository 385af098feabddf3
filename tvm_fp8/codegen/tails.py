"""Keeps a vectorized loop with a ragged end vectorized everywhere but at that end."""

from tvm import tirx

from ..ir import Stmt, Var, all_of, conjuncts, rewrite, static, substitute, uses
from ..legalize.buffers import holds_for_a_prefix


def peel_tails(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM makes the whole of a loop scalar if a condition in it depends on the lane."""
    return func.with_body(rewrite(func.body, tirx.For, _peel))


def _peel(loop: tirx.For) -> Stmt:
    lane, guards, body = loop.loop_var, [], loop.body
    if loop.kind != tirx.ForKind.VECTORIZED or static(loop.extent) is None:
        return loop
    while isinstance(body, tirx.IfThenElse) and body.else_case is None:
        guards += conjuncts(body.condition)
        body = body.then_case
    if not uses(guards, lane) or not all(holds_for_a_prefix(guard, lane) for guard in guards):
        return loop
    whole = tirx.For(lane, loop.min, loop.extent, loop.kind, body, annotations=loop.annotations)
    step = Var(f"{lane.name}_tail", lane.ty)
    tail = tirx.For(step, loop.min, loop.extent, tirx.ForKind.SERIAL, substitute(loop.body, {lane: step}))
    return tirx.IfThenElse(substitute(all_of(guards), {lane: loop.min + loop.extent - 1}), whole, tail)
