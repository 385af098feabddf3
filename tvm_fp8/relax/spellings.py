"""Respells what importers write, so that the patterns need to know one spelling. No value changes."""

from typing import Any

import tvm
from tvm import relax

from ..ir import Expr
from ..ops.operands import HALVES
from .dataflow import (
    Operation,
    dtype_of,
    in_dataflow,
    is_constant,
    operation,
    rewrite_calls,
    same_shape,
    shape_of,
)
from .linears import arguments_if_linear, linear


def canonical(mod: tvm.IRModule) -> tvm.IRModule:
    """This is how `torch.export` leaves a layer and its activation:

    y = reshape(linear(reshape(x, (6, K))), (2, 3, N))      ->     y = linear(x)
    z = astype(y, its own dtype); z * sigmoid(z)                   silu(y)
    """

    def rule(builder: relax.BlockBuilder, call: Any) -> Expr:
        respell = _RULES.get(call.op.name.removeprefix("relax."))
        return respell(builder, call) if respell else call

    return in_dataflow(rewrite_calls(in_dataflow(mod), rule))


def _source(builder: relax.BlockBuilder, expr: Expr) -> Expr:
    """What `expr` is another name for."""
    while isinstance(expr, relax.DataflowVar) and isinstance(builder.lookup_binding(expr), relax.Var):
        expr = builder.lookup_binding(expr)
    return expr


def _made_by(builder: relax.BlockBuilder, expr: Expr, name: str) -> Operation | None:
    """Only within the block, where the call's own arguments can still be read."""
    expr = _source(builder, expr)
    return operation(builder.lookup_binding(expr), name) if isinstance(expr, relax.DataflowVar) else None


def _astype(_builder: relax.BlockBuilder, call: Any) -> Expr:
    return call.args[0] if dtype_of(call.args[0]) == dtype_of(call) else call


def _reshape(builder: relax.BlockBuilder, call: Any) -> Expr:
    x = inner.args[0] if (inner := _made_by(builder, call.args[0], "reshape")) else call.args[0]
    return x if same_shape(shape_of(x), shape_of(call)) else relax.op.reshape(x, call.args[1])


def _multiply(builder: relax.BlockBuilder, call: Any) -> Expr:
    for x, other in (list(call.args), list(call.args)[::-1]):
        sigmoid = _made_by(builder, other, "sigmoid")
        if sigmoid and _source(builder, sigmoid.args[0]).same_as(_source(builder, x)):
            return relax.op.nn.silu(x)
    return call


def _power(_builder: relax.BlockBuilder, call: Any) -> Expr:
    x, exponent = call.args
    return relax.op.square(x) if is_constant(exponent, 2) and exponent.ty.ndim == 0 else call


def _matmul(builder: relax.BlockBuilder, call: Any) -> Expr:
    x, weight = call.args
    casts = [_made_by(builder, y, "astype") for y in call.args]
    sources = [cast.args[0] for cast in casts if cast]
    wide = {dtype_of(y) for y in (call, x, weight)} == {"float32"}
    if wide and len(sources) == 2 and dtype_of(sources[0]) == dtype_of(sources[1]) in HALVES:
        return relax.op.matmul(*sources, out_dtype="float32")  # their products are exact in float32
    if weight.ty.ndim == 2 and shape_of(call) and (x := _same_rows(builder, x)) is not None:
        return relax.op.reshape(builder.emit(relax.Call(call.op, [x, weight], call.attrs)), call.ty.shape)
    return call


def _linear(builder: relax.BlockBuilder, call: Any) -> Expr:
    arguments = arguments_if_linear(call)
    if arguments is None or (x := _same_rows(builder, arguments[0])) is None:
        return call
    return relax.op.reshape(
        builder.emit(linear(x, arguments[1], arguments[2], dtype_of(call))), call.ty.shape
    )


def _same_rows(builder: relax.BlockBuilder, expr: Expr) -> Expr | None:
    """What `expr` is a reshape of, if that keeps the last axis."""
    reshape = _made_by(builder, expr, "reshape")
    before, after = shape_of(reshape.args[0]) if reshape else None, shape_of(expr)
    return reshape.args[0] if reshape and before and after and same_shape(before[-1:], after[-1:]) else None


_RULES = {
    "astype": _astype,
    "reshape": _reshape,
    "multiply": _multiply,
    "power": _power,
    "matmul": _matmul,
    "call_pure_packed": _linear,
}
