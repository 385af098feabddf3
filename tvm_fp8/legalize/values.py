"""The types of TIR values, and the few expressions that every narrow-float pass builds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import PointerType, PrimType

from ..hardware.formats import FORMATS, Format
from ..ir import Call, Expr, Var, ceil_div, dtype_of, find, op_name

REINTERPRET = "tirx.reinterpret"
IF_THEN_ELSE = op_name(tirx.if_then_else(Var("c", "bool"), 0, 1))
ADDRESS_OF = "tirx.address_of"


@functools.cache
def split_dtype(dtype: str) -> tuple[str, int]:
    """("float32", 4) for "float32x4". A scalable vector counts as one lane of an unknown element."""
    element, _, lanes = dtype.rpartition("x")
    return (element, int(lanes)) if element and lanes.isdigit() else (dtype, 1)


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def dtype_in(ty: Any) -> str:
    """The dtype of a value, or that a buffer or a pointer holds; "" for any other type."""
    if isinstance(ty, PrimType):
        return str(ty.dtype)
    if isinstance(ty, PointerType):
        return dtype_in(ty.element_type)
    return dtype_in(ty.dtype) if isinstance(ty, tirx.BufferType) else ""


def element_of(expr: Expr) -> str:
    """The dtype of one lane; "" for a buffer or a pointer."""
    return split_dtype(dtype_of(expr))[0] if isinstance(expr.ty, PrimType) else ""


def lanes_of(expr: Expr) -> int:
    return split_dtype(dtype_of(expr))[1] if isinstance(expr.ty, PrimType) else 1


def format_of(expr: Expr) -> Format | None:
    return FORMATS.get(element_of(expr))


@functools.cache
def bits_of(element: str) -> int:
    return int(tvm.runtime.DataType(element).bits)


def container(element: str) -> str:
    """The unsigned integer that holds an element's bits."""
    return f"uint{max(bits_of(element), 8)}"


def elements_in(root: Any) -> set[str]:
    """The element types of all values, buffers and pointers under a node."""
    origins = find(root, (Var, Call, tirx.Cast, tirx.FloatImm))
    return {split_dtype(dtype_in(node.ty))[0] for node in origins}


def formats_in(root: Any) -> set[Format]:
    return {FORMATS[element] for element in elements_in(root) & FORMATS.keys()}


def convert(element: str, value: Expr) -> Expr:
    """A cast of each lane, which unlike `astype` never folds a constant without rounding it."""
    return value if element_of(value) == element else tirx.Cast(vector(element, lanes_of(value)), value)


def reinterpret(dtype: str, value: Expr) -> Expr:
    """Unlike TVM's, it lets a sub-byte code stand in the low bits of a byte."""
    if op_name(value) == REINTERPRET and dtype_of(value) != dtype and isinstance(value.args[0].ty, PrimType):
        inner = value.args[0]
        if bits_of(element_of(value)) % 8 == 0 or format_of(value):
            value = inner
    return value if dtype_of(value) == dtype else Call(REINTERPRET, [value], ret_ty=dtype)


def from_bits(element: str, bits: Expr) -> Expr:
    return reinterpret(vector(element, lanes_of(bits)), bits)


def to_bits(value: Expr) -> Expr:
    return from_bits(container(element_of(value)), value)


def opaque(value: Expr) -> Expr:
    """The same value, hidden from the simplifier.

    TVM bug: it folds casts of constants without rounding, and rewrites floats as if there were no NaN.
    """
    return Call(REINTERPRET, [value], ret_ty=value.ty)


def is_opaque(value: Expr) -> bool:
    return op_name(value) == REINTERPRET and element_of(value) != "" and value.ty == value.args[0].ty


def bare(value: Expr) -> Expr:
    """The inverse of `opaque`."""
    return bare(value.args[0]) if is_opaque(value) else value


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def constant(model: Expr, value: float, element: str | None = None) -> Expr:
    """A constant with the lanes of `model`, and by default its element type."""
    return splat(tirx.const(value, element or element_of(model)), lanes_of(model))


def pick(value: Expr, lanes: Sequence[int]) -> Expr:
    """Some lanes of a vector, in any order."""
    if list(lanes) == list(range(lanes_of(value))):
        return value
    if lanes_of(value) == 1:
        return splat(value, len(lanes))
    copies = ceil_div(len(lanes), lanes_of(value))  # a shuffle cannot be longer than its sources
    return tirx.Shuffle([value] * copies, list(lanes))


def concatenate(parts: Sequence[Expr]) -> Expr:
    return parts[0] if len(parts) == 1 else tirx.Shuffle(list(parts), list(range(sum(map(lanes_of, parts)))))


def let(value: Expr, body: Callable[[Expr], Expr], name: str = "v") -> Expr:
    """`body(value)`, with the value computed once.

    TVM bug: its analyzer aborts if the value of a nested `Let` simplifies to a constant or a variable.
    """
    if isinstance(value, Var):
        return body(value)
    var = Var(name, value.ty)
    return tirx.Let(var, value if is_opaque(value) else opaque(value), body(var))


def is_number(value: Expr) -> Expr:
    """False for NaN. The value is used twice."""
    return opaque(tirx.EQ(value, opaque(value)))
