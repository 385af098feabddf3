"""The Relax ops that TVM gets wrong for narrow floats, in terms of those that it gets right."""

import math
from typing import Any

import tvm
from tvm import relax

from ..hardware.formats import FORMATS, SUB_BYTE
from ..ir import Expr, cast, ceil_div
from .dataflow import dtype_of, is_constant, rewrite_calls, shape_of

_WORD = 4  # bytes: a GPU may store part of a byte by an atomic on the word around it
_LARGEST = {"float16": 65504.0, "bfloat16": 2.0**128 - 2.0**120}


def spell_quantize(builder: relax.BlockBuilder, call: Any) -> Expr:
    """`x / scale + zero` in float32, narrowed. TVM would round a half's quotient twice, and lose NaN."""
    if call.op.name != "relax.quantize" or dtype_of(call) not in FORMATS:
        return call
    x, scale, zero = _operands(builder, call)
    quotient = builder.emit(x / scale)
    return (quotient if zero is None else builder.emit(quotient + zero)).astype(dtype_of(call))


def spell_dequantize(builder: relax.BlockBuilder, call: Any) -> Expr:
    """`(q - zero) * scale` in float32, kept within a half's range. TVM would cast q to an integer."""
    if call.op.name != "relax.dequantize" or dtype_of(call.args[0]) not in FORMATS:
        return call
    q, scale, zero = _operands(builder, call)
    value = builder.emit((q if zero is None else builder.emit(q - zero)) * scale)
    if largest := _LARGEST.get(dtype_of(call)):
        for beyond, limit in ((relax.op.greater, largest), (relax.op.less, -largest)):
            bound = relax.const(limit, "float32")
            value = builder.emit(relax.op.where(beyond(value, bound), bound, value))
    return value.astype(dtype_of(call))


def _operands(builder: relax.BlockBuilder, call: Any) -> list[Any]:
    """In float32, ready to be broadcast. A zero point of 0 is None."""
    data, scale, zero = call.args
    later_axes = data.ty.ndim - 1 - int(call.attrs.axis) % max(data.ty.ndim, 1)

    def widened(x: Expr) -> Expr:
        return x if dtype_of(x) == "float32" else builder.emit(x.astype("float32"))

    def placed(x: Expr) -> Expr:
        if x.ty.ndim == 0:
            return widened(x)
        shape = [-1, *[1] * later_axes] if data.ty.ndim else []
        return widened(x if x.ty.ndim == len(shape) == 1 else builder.emit(relax.op.reshape(x, shape)))

    return [widened(data), placed(scale), None if is_constant(zero, 0) else placed(zero)]


@tvm.transform.module_pass(opt_level=0, name="fp8.AllocateBytes")
def allocate_bytes(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
    """The VM allocates only whole bytes an element. Goes after `CallTIRRewrite`.

        R.builtin.alloc_tensor(R.shape([128]), R.dtype("float4_e2m1fn"), ...)
    ->
        gv: ... = R.builtin.alloc_tensor(R.shape([128]), R.dtype("uint8"), ...)
        R.memory.view(gv, R.shape([128]), R.dtype("float4_e2m1fn"), ...)
    """

    def rule(builder: relax.BlockBuilder, call: Any) -> Expr:
        if call.op.name != "relax.builtin.alloc_tensor" or (dtype := dtype_of(call)) not in SUB_BYTE:
            return call
        count = cast("int64", math.prod(shape_of(call) or ()))  # `view` wants room for a byte each
        size = relax.ShapeExpr([ceil_div(count, _WORD) * _WORD])
        memory = builder.emit(relax.op.builtin.alloc_tensor(size, "uint8", *call.args[2:]))
        return relax.op.memory.view(memory, call.args[0], dtype)

    return rewrite_calls(mod, rule)
