"""Lowers the marks of the CPU's schedules: the three things that schedule primitives cannot say."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from ..ir import (
    Call,
    Expr,
    Load,
    Stmt,
    Var,
    all_of,
    conjuncts,
    find,
    op_name,
    rewrite,
    static,
    substitute,
    uses,
    when,
)

DECODED = "fp8.decoded"  # on a block that `unsafe_set_dtype` made store a wide copy of narrow values
VECTOR = "fp8.vector"  # on a loop to vectorise wherever its guards hold in every lane
TASK = "fp8.task"  # on the loop over tiles: a tile is skipped if it would store nothing
STRIP = "fp8.strip"  # on a loop over strips of this many of a tile's rows, which are skipped likewise
STORED_ROWS = "fp8.stored_rows"  # on the loop over a tile's rows that stores them


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.KeepDecoded")
def keep_decoded(func: Any, _mod: Any, _context: Any) -> Any:
    """`unsafe_set_dtype` narrows each value again as it is read, only for the reader to widen it.

        + T.Cast("float32", T.Cast("float8_e4m3fn", a_pad_global[...])) *
    ->
        + a_pad_global[...] *
    """
    blocks = find(func.body, s_tir.SBlock, lambda block: DECODED in block.annotations)
    decoded = {block.writes[0].source for block in blocks}

    def shorten(cast: Any) -> Expr:
        load = cast.value.value if isinstance(cast.value, tirx.Cast) else None
        return load if isinstance(load, Load) and load.source in decoded and load.ty == cast.ty else cast

    return func.with_body(rewrite(func.body, tirx.Cast, shorten)) if decoded else func


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.LowerCpuTiles")
def lower_tiles(func: Any, _mod: Any, _context: Any) -> Any:
    """Runs after LowerOpaqueBlock.

        for ax1_1 in T.serial(T.int64(16), annotations={"fp8.vector": 1}):
    ->
        for ax1_1 in T.vectorized(T.int64(16)):
    """

    def lower(loop: Any) -> Stmt:
        if VECTOR in loop.annotations:
            return _vectorize(loop)
        return _skip_unstored(loop) if TASK in loop.annotations else loop

    return func.with_body(rewrite(func.body, tirx.For, lower))


def _vectorize(loop: Any) -> Stmt:
    """TVM runs a vector loop lane by lane if a guard depends on the lane. Here only a tile's edge does."""
    lane = loop.loop_var
    assumed: list[Expr] = []

    def rest(condition: Expr) -> Expr | None:
        parts = conjuncts(condition)
        bounds = [part for part in parts if _bounds(part, lane)]
        assumed.extend(substitute(part, {lane: loop.min + loop.extent - 1}) for part in bounds)
        return all_of(part for part in parts if not any(part.same_as(bound) for bound in bounds))

    def unguard(node: Any) -> Any:
        if isinstance(node, tirx.IfThenElse):
            return when(rest(node.condition), node.then_case) if node.else_case is None else node
        if not op_name(node).endswith("if_then_else"):
            return node
        condition = rest(node.args[0])
        return node.args[1] if condition is None else tirx.if_then_else(condition, *node.args[1:])

    whole = _with(loop, rewrite(loop.body, (tirx.IfThenElse, Call), unguard), tirx.ForKind.VECTORIZED)
    if not assumed:
        return whole
    # Each variable must be defined once, and the lane is not the only one: roundings bring their own.
    fresh = {x: Var(x.name, x.ty) for x in (lane, *(let.var for let in find(loop.body, tirx.Let)))}
    edge = rewrite(_with(loop, loop.body, tirx.ForKind.SERIAL), Var, lambda x: fresh.get(x, x))
    return tirx.IfThenElse(all_of(assumed), whole, edge)


def _skip_unstored(task: Any) -> Stmt:
    """Rows past M, or past the end of their group, are padding: they need not be computed."""
    (rows,) = find(task.body, tirx.For, lambda loop: STORED_ROWS in loop.annotations)
    inner = [loop.loop_var for loop in find(rows.body, tirx.For)]
    guarded = find(rows.body, tirx.IfThenElse, lambda stmt: stmt.else_case is None)
    guards = [part for stmt in guarded for part in conjuncts(stmt.condition)]
    bounds = [x for x in guards if _bounds(x, rows.loop_var) and not uses(x, *inner)]

    def stores_from(row: Expr) -> Expr | None:
        return all_of(substitute(bound, {rows.loop_var: row}) for bound in bounds)

    def skip(loop: Any) -> Stmt:
        if STRIP not in loop.annotations:
            return loop
        return _with(loop, when(stores_from(loop.loop_var * int(loop.annotations[STRIP])), loop.body))

    return _with(task, when(stores_from(0), rewrite(task.body, tirx.For, skip)))


def _bounds(condition: Expr, var: Any) -> bool:
    """Whether the condition is an upper bound on the variable."""
    if not isinstance(condition, tirx.LT | tirx.LE) or not uses(condition, var):
        return False
    gap = condition.a - condition.b
    return (static(tvm.sym.Analyzer().simplify(substitute(gap, {var: var + 1}) - gap)) or 0) > 0


def _with(loop: Any, body: Stmt, kind: Any = None) -> Stmt:
    """The loop with another body, and without its marks."""
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind if kind is None else kind, body)
