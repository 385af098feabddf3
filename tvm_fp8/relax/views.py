"""Reshapes that are sure to share their memory."""

from typing import Any

import tvm
from tvm import relax

from ..ir import Expr
from .dataflow import operation, rewrite_calls

_RESHAPE = "vm.builtin.reshape"


def view(x: Expr, ty: relax.TensorType) -> Expr:
    """Until it is legalized, Relax's `reshape` may become a copy, or be fused away from its neighbour."""
    return relax.call_pure_packed(_RESHAPE, x, ty.shape, ty_args=ty)


@tvm.transform.module_pass(opt_level=0, name="fp8.ViewsAsReshapes")
def views_as_reshapes(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
    """Goes after `LegalizeOps`. TVM plans memory, and goes on with a CUDA graph, only through its own op.

        R.call_pure_packed("vm.builtin.reshape", x, R.shape([128]), ...)
    ->
        R.reshape(x, R.shape([128]))
    """

    def rule(_builder: relax.BlockBuilder, call: Any) -> Expr:
        packed = operation(call, "call_pure_packed")
        is_view = packed and getattr(packed.args[0], "global_symbol", "") == _RESHAPE
        return relax.op.reshape(*call.args[1:]) if is_view else call

    return rewrite_calls(mod, rule)
