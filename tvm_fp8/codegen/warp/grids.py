"""Makes launches with a symbolic grid safe."""

from typing import Any

from tvm import tirx

from ... import ir
from ...ir import Stmt
from .kernel import THREAD_TAGS, is_launch, launches, map_children


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.SettleGrids")
def settle_grids(func: tirx.PrimFunc, _mod: Any, _ctx: Any) -> tirx.PrimFunc:
    """Skips a grid of no blocks, which CUDA takes for an error.

        T.launch_thread("blockIdx.x", ...)
    ->
        if ... > 0:
            T.launch_thread("blockIdx.x", ...)

    Runs after ThreadSync, which would put no barrier under a condition.
    """

    def visit(stmt: Stmt) -> Stmt:
        if not is_launch(stmt):
            return map_children(stmt, visit)
        stmt = _with_host_extents(stmt)
        extents = [extent for tag, (_, extent) in launches(stmt).items() if tag not in THREAD_TAGS]
        return ir.when(ir.all_of(extent > 0 for extent in extents if not ir.static(extent)), stmt)

    return func.with_body(visit(func.body)) if launches(func.body) else func


def _with_host_extents(kernel: Stmt) -> Stmt:
    """TVM bug: CommonSubexprElim binds parts of an inner launch's extent where the host cannot see them."""
    bound = {bind.var: bind.value for bind in ir.find(kernel, tirx.Bind)}

    def expand(launch: Any) -> Stmt:
        if not is_launch(launch):
            return launch
        extent = launch.value
        while any(var in bound for var in ir.find(extent, ir.Var)):
            extent = ir.rewrite(extent, ir.Var, lambda var: bound.get(var, var))
        return tirx.AttrStmt(launch.node, launch.attr_key, extent, launch.body)

    return ir.rewrite(kernel, tirx.AttrStmt, expand)
