"""TVM's compaction and flattening of buffers, made safe by hiding from each what it gets wrong."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from ..ir import Call, Expr, Var, dtype_of, find, op_name, rewrite, static
from ..ir.blocks import root_block, top_nests, with_nests

_GUARD = "fp8_guard"


def compact_buffers() -> Any:
    """Shrinks each buffer to the whole tile that its loops span, whatever part of it the guards let through.

    TVM bug: under `io * 16 + i < m`, CompactBufferAllocation sizes a tile at m rows or more, or throws.
    """
    return tvm.transform.Sequential([_hide_guards, _compact, _show])


def flatten_buffers() -> Any:
    """TVM bug: FlattenBuffer gets wrong a quotient or a remainder of a shifted or a reversed index, such as
    `(2 - i) % 4` and `((i + 1) % 8 + 1) % 8`."""
    return tvm.transform.Sequential([_hide_shifts, tirx.transform.FlattenBuffer(), _show])


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.CompactBuffers")
def _compact(func: Any, _mod: Any, _context: Any) -> Any:
    """An array of symbolic size that the whole function shares passes for a parameter meanwhile.

    TVM bug: to bound an index such as `i * n + j`, it may suppose that n is zero, and then divide by it.

        tile = T.sblock_alloc_buffer((12,))
    ->
        tile = T.sblock_alloc_buffer((4,))
    """
    allocated = list(root.alloc_buffers) if (root := root_block(func)) else []
    whole = [x for x in allocated if x.scope() == "global" and None in map(static, x.shape)]
    if not whole:
        return _compacted(func)
    body = with_nests(func, top_nests(func), [x for x in allocated if x not in set(whole)]).body
    done = _compacted(tirx.PrimFunc([*func.params, *whole], body, func.ret_type, func.attrs))
    return func.with_body(with_nests(done, top_nests(done), [*root_block(done).alloc_buffers, *whole]).body)


def _compacted(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return s_tir.transform.CompactBufferAllocation()(tvm.IRModule({"main": func}))["main"]


def _hidden(value: Expr) -> Expr:
    return value if isinstance(value, tirx.IntImm) else tirx.call_pure_extern(value.ty, _GUARD, value)


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.HideGuards")
def _hide_guards(func: Any, _mod: Any, _context: Any) -> Any:
    """TVM cannot see through an external call.

        T.where(i * 4 + j < 10)
    ->
        T.where(T.call_pure_extern("bool", "fp8_guard", i * 4 + j < 10))
    """

    def hide(node: Any) -> Any:
        if isinstance(node, tirx.IfThenElse):
            return tirx.IfThenElse(_hidden(node.condition), node.then_case, node.else_case)
        return s_tir.SBlockRealize(node.iter_values, _hidden(node.predicate), node.block)

    return func.with_body(rewrite(func.body, (tirx.IfThenElse, s_tir.SBlockRealize), hide))


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.HideShifts")
def _hide_shifts(func: Any, _mod: Any, _context: Any) -> Any:
    """Only those that depend on a loop or a thread.

        x[(2 - j) % 4]
    ->
        x[T.call_pure_extern("int32", "fp8_guard", (2 - j) % 4)]
    """
    counters = {loop.loop_var for loop in find(func.body, tirx.For)}
    counters |= {x.node.var for x in find(func.body, tirx.AttrStmt) if isinstance(x.node, tirx.IterVar)}

    def varies(x: Expr) -> bool:
        return not counters.isdisjoint(find(x, Var))

    def shifts(x: Any) -> bool:
        if isinstance(x, tirx.Mul):
            return any((static(y) or 0) < 0 for y in (x.a, x.b))
        return varies(x.a) != varies(x.b) or (isinstance(x, tirx.Sub) and varies(x.b))

    def hide(node: Any) -> Expr:
        return _hidden(node) if find(node.a, (tirx.Add, tirx.Sub, tirx.Mul), shifts) else node

    def hide_subtracted(node: Any) -> Expr:  # of which it may make a division by zero
        reverses = "int" in dtype_of(node) and not varies(node.a) and varies(node.b)
        return tirx.Sub(node.a, _hidden(node.b)) if reverses and find(node.b, tirx.FloorMod) else node

    body = rewrite(func.body, (tirx.FloorDiv, tirx.FloorMod), hide)
    return func.with_body(rewrite(body, tirx.Sub, hide_subtracted))


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.ShowHidden")
def _show(func: Any, _mod: Any, _context: Any) -> Any:
    """Undoes both ways of hiding.

        x_1[T.call_pure_extern("int32", "fp8_guard", (2 - j) % 4)]
    ->
        x_1[(2 - j) % 4]
    """

    def show(call: Any) -> Expr:
        is_guard = op_name(call).endswith("call_pure_extern") and call.args[0].value == _GUARD
        return call.args[1] if is_guard else call

    return func.with_body(rewrite(func.body, Call, show))
