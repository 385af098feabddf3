"""Simplifies indices, drops guards that always hold, and gives each fragment its whole width."""

from typing import Any

from tvm import tirx

from ...ir import (
    Expr,
    Load,
    Stmt,
    all_of,
    ceil_div,
    dtype_of,
    find,
    overshoot,
    rewrite,
    static,
    substitute,
    uses,
    when,
)
from ...tensor_intrin.table import INSTRUCTIONS
from . import marks
from .kernel import COLUMN_GROUP, Nest, analyzer_for, redirect, rewrite_loops, serial, with_body
from .ops import AsyncMma

_MOST_COPIED = 1024


def tidy_tiles(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Here a tile is wider than its output, so TVM has cut the store short.

    for fragment in 40:        for fragment in 128:
      out = f(sum)        ->     if:; out = f(sum)
    """
    return func.with_body(rewrite_loops(func.body, marks.TILE, _tidy))


def _tidy(nest: Stmt) -> Stmt:
    nest = _widen_fragments(nest)
    analyzer = analyzer_for(nest)
    nest = rewrite(nest, tirx.For, lambda loop: _with_static_extent(loop, analyzer))
    tiles = [x.loop_var - x.extent for x in find(nest, tirx.For, lambda x: marks.TILE in x.annotations)]

    def on_or(either: Any) -> Expr:
        # TVM bug: for a symbolic M, reverse_compute_at adds `tile < tiles or ...`, which it cannot prove.
        excess = overshoot(either.a)
        holds = excess is not None and any(static(analyzer.simplify(excess - x)) == 0 for x in tiles)
        return tirx.const(True, "bool") if holds else either

    def on_nest(loop: Any) -> Stmt:
        parsed = Nest.parse(loop, marks.FRAGMENT)
        if parsed is None or len(parsed.loops) > 1:
            return loop
        store = tirx.BufferStore(parsed.buffer, parsed.value, list(parsed.indices))
        return with_body(loop, when(all_of(g for g in parsed.guards if not analyzer.can_prove(g)), store))

    nest = rewrite(rewrite(nest, tirx.Or, on_or), tirx.For, on_nest)
    return redirect(nest, lambda buffer, indices: (buffer, [analyzer.simplify(x) for x in indices]))


def _with_static_extent(loop: Any, analyzer: Any) -> Stmt:
    """How many blocks of scales a tile touches may depend on where it starts."""
    most = int(analyzer.const_int_bound(loop.extent).max_value)
    if not marks.has(loop, marks.COPY) or static(loop.extent) is not None or most > _MOST_COPIED:
        return loop
    guarded = rewrite(loop.body, tirx.BufferStore, lambda store: when(loop.loop_var < loop.extent, store))
    return with_body(loop, guarded, most)


def _widen_fragments(nest: Stmt) -> Stmt:
    """Cuts a store's columns into whole fragments: it may span several, or a small extent may shorten it."""
    widths = {mma.d.source: INSTRUCTIONS[mma.instruction].shape.n for mma in AsyncMma.within(nest)}
    fragments = [
        x
        for loop in find(nest, tirx.For)
        if (x := Nest.parse(loop, marks.FRAGMENT)) and x.loops[1:] and all(static(y.extent) for y in x.loops)
    ]
    for x in fragments:
        if x.buffer.scope() == "local":
            widths.setdefault(x.buffer, x.extents[-1])
    wanted = {}
    for x in fragments:
        if x.buffer.scope() == "global" and (sources := find(x.value, Load, lambda y: y.source in widths)):
            width, own = min(widths[load.source] for load in sources), x.extents[-1]
            # A store may also mean to take only a fragment's first columns, and leave the next to others.
            sweeps = zip(x.indices, x.buffer.shape, strict=True)
            has_more = any(uses(at, x.variables[-1]) and (static(size) or 0) > width for at, size in sweeps)
            wanted[x.variables[-1]] = min(own, width) if has_more and own % COLUMN_GROUP == 0 else width

    def on_rows(rows: Any) -> Stmt:
        columns = rows.body
        width = wanted.get(getattr(columns, "loop_var", None))
        if width is None or width == int(columns.extent):
            return rows
        piece, var = tirx.Var("piece", dtype_of(columns.loop_var)), columns.loop_var
        body = substitute(when(var < columns.extent, columns.body), {var: piece * width + var})
        return serial(
            piece, ceil_div(int(columns.extent), width), with_body(rows, with_body(columns, body, width))
        )

    return rewrite(nest, tirx.For, on_rows)
