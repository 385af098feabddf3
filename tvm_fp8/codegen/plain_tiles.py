"""Lowers a tile kernel that was written as plain loops, for a target that has no wgmma.

A tile becomes a task of the CPU, or a block of the GPU. Its buffers lie in memory that the block shares,
and its threads take the elements of each nest in turn. That uses no tensor cores.
"""

from functools import reduce
from math import prod
from operator import mul
from typing import Any

import tvm
from tvm import tirx

from ..ir import (
    Buffer,
    Call,
    Expr,
    Load,
    Stmt,
    cast,
    ceil_div,
    find,
    like,
    op_name,
    rewrite,
    seq,
    substitute,
    uses,
    when,
)
from .tiles import marks
from .tiles.kernel import redirect, rewrite_loops, serial, with_body
from .tiles.products import Product, with_implied_marks

_THREADS = 128
_BARRIER = "tirx.tvm_storage_sync"


def lower_plain_tiles(func: tirx.PrimFunc) -> tirx.PrimFunc:
    func, on_gpu = with_implied_marks(func), func.attrs["target"].kind.name != "llvm"
    return func.with_body(rewrite_loops(func.body, marks.TILE, lambda loop: _kernel(loop, on_gpu)))


def _kernel(tiles: Any, on_gpu: bool) -> Stmt:
    loops = find(tiles, tirx.For, lambda x: marks.TILE in x.annotations)[::-1]
    thread, task = tirx.Var("thread", "int32"), tirx.Var("task", "int32")
    body = _in_scope(loops[-1].body, "shared" if on_gpu else "global")
    if on_gpu:
        for mark in (marks.COPY, marks.FRAGMENT, marks.MMA):
            body = rewrite_loops(body, mark, lambda loop: _shared_out(loop, thread))
    else:
        body = rewrite_loops(body, marks.MMA, _by_rows)
    body = rewrite(body, tirx.For, lambda x: serial(x.loop_var, x.extent, x.body) if x.annotations else x)
    body = redirect(body, lambda buffer, indices: (buffer, [cast("int64", x) for x in indices]))

    # Where data limits a loop, its extent is min(that limit, the most tiles).
    most = [tirx.max(cast("int32", x.extent.b if find(x.extent, Load) else x.extent), 1) for x in loops]
    for at in reversed(range(len(loops))):
        var, place = loops[at].loop_var, task // reduce(mul, most[at + 1 :], 1) % most[at]
        body = seq(tirx.Bind(var, like(var, place)), when(var < loops[at].extent, body))
    if not on_gpu:
        return tirx.For(task, 0, reduce(mul, most), tirx.ForKind.PARALLEL, body)
    body = rewrite(body, tirx.IfThenElse, _around_barriers)
    return launched(launched(body, thread, _THREADS), task, reduce(mul, most), "block")


def launched(body: Stmt, var: Any, extent: Expr, level: str = "thread") -> Stmt:
    axis = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, f"{level}Idx.x")
    return tirx.AttrStmt(axis, "thread_extent", extent, body)


def _around_barriers(branch: Any) -> Stmt:
    """TVM allows no barrier under a condition, even one that the whole block shares. It does in a loop."""
    if not find(branch.then_case, Call, lambda x: op_name(x) == _BARRIER):
        return branch
    return serial(tirx.Var("once", "int32"), tirx.Select(branch.condition, 1, 0), branch.then_case)


def _in_scope(body: Stmt, scope: str) -> Stmt:
    """All of its buffers, allocated at its start."""
    old = [x.buffer for x in find(body, tirx.AllocBuffer)]
    new = {x: tirx.decl_buffer(x.shape, x.dtype, x.name, scope=scope, layout=None) for x in old}
    body = redirect(body, lambda buffer, indices: (new[buffer], indices) if buffer in new else None)
    used = [x for x in new.values() if uses(body, x)]
    return seq(*map(tirx.AllocBuffer, used), rewrite(body, tirx.AllocBuffer, lambda _: seq()))


def _shared_out(outer: Any, thread: Any) -> Stmt:
    """One thread computes the whole of each reduction."""
    loops, body, (store,) = [], outer, find(outer, tirx.BufferStore)
    while isinstance(body, tirx.For):
        loops.append(body)
        body = body.body
    spatial = [loop for loop in loops if uses(list(store.indices), loop.loop_var)]
    extents, turn = [int(loop.extent) for loop in spatial], tirx.Var("turn", "int32")
    element = turn * _THREADS + thread
    place = {x.loop_var: element // prod(extents[at + 1 :]) % extents[at] for at, x in enumerate(spatial)}
    body = when(element < prod(extents), substitute(body, place))
    for loop in reversed([x for x in loops if x not in spatial]):
        body = serial(loop.loop_var, loop.extent, body)
    work = serial(turn, ceil_div(prod(extents), _THREADS), body)
    return seq(work, tirx.call_intrin("int32", _BARRIER, "shared"))


def _by_rows(loop: Any) -> Stmt:
    """The second operand is widened and transposed once, so that vectors run along a row of sums."""
    product = Product.parse(loop)
    (rows, columns, depth), (_, j, k), d = product.loops, product.variables, product.d
    wide: Buffer = tirx.decl_buffer(product.extents[:0:-1], d.source.dtype, "wide", layout=None)
    fresh = {x: tirx.Var(x.name, x.ty) for x in (j, k)}
    widen = tirx.BufferStore(wide, like(d, product.b), [k, j])
    widen = serial(fresh[j], columns.extent, serial(fresh[k], depth.extent, substitute(widen, fresh)))
    add = tirx.BufferStore(d.source, d + like(d, product.a) * wide[k, j], list(d.indices))
    return seq(tirx.AllocBuffer(wide), widen, with_body(rows, with_body(depth, with_body(columns, add))))
