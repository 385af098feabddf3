"""TVM's buffer compaction, made safe for ragged tiles."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from ..ir import Call, Expr, op_name, rewrite

_GUARD = "fp8_guard"


def compact_buffers() -> Any:
    """Shrinks each buffer to the whole tile that its loops span, whatever part of it the guards let through.

    TVM bug: under `io * 16 + i < m`, CompactBufferAllocation sizes a tile at m rows or more, or throws.
    """
    return tvm.transform.Sequential([_hide_guards, s_tir.transform.CompactBufferAllocation(), _show_guards])


def _hidden(condition: Expr) -> Expr:
    known = isinstance(condition, tirx.IntImm)
    return condition if known else tirx.call_pure_extern("bool", _GUARD, condition)


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.HideGuards")
def _hide_guards(func: Any, _mod: Any, _context: Any) -> Any:
    def hide(node: Any) -> Any:
        if isinstance(node, tirx.IfThenElse):
            return tirx.IfThenElse(_hidden(node.condition), node.then_case, node.else_case)
        return s_tir.SBlockRealize(node.iter_values, _hidden(node.predicate), node.block)

    return func.with_body(rewrite(func.body, (tirx.IfThenElse, s_tir.SBlockRealize), hide))


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.ShowGuards")
def _show_guards(func: Any, _mod: Any, _context: Any) -> Any:
    def show(call: Any) -> Expr:
        is_guard = op_name(call).endswith("call_pure_extern") and call.args[0].value == _GUARD
        return call.args[1] if is_guard else call

    return func.with_body(rewrite(func.body, Call, show))
