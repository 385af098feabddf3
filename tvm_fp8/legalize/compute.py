"""Compute legalization: arithmetic on narrow floats becomes wide arithmetic between two casts.

Afterwards a narrow value is only loaded, stored, chosen, reinterpreted, or cast to and from float32. Each
operation rounds by itself, so a result does not depend on what is kept in registers.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx
from tvm.tirx import Select

from ..hardware.formats import FORMATS
from ..ir import Call, Expr, Load, Var, op_name, rewrite
from . import software
from .maxima import start_maxima_low
from .support import emulated_types
from .tables import TABULATED, look_up
from .values import (
    REINTERPRET,
    bits_of,
    constant,
    convert,
    element_of,
    format_of,
    from_bits,
    is_number,
    is_opaque,
    lanes_of,
    let,
    opaque,
    to_bits,
    vector,
)

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_EXTREMES = {tirx.Min: tirx.LT, tirx.Max: tirx.GT}
BINARY = (*_ARITHMETIC, *_COMPARISONS, *_EXTREMES)
_ODD = {f"tirx.{name}" for name in ("erf", "sin", "tanh")}
_ROUNDING = {f"tirx.{name}" for name in ("floor", "nearbyint", "round", "trunc")} | {"prim.ceil"}
_POWERS = {f"tirx.{name}" for name in ("exp", "exp2", "log", "log10", "pow", "rsqrt", "sqrt")} | {"prim.log2"}
_OTHERS = {f"tirx.{name}" for name in ("atan2", "cos", "fabs", "sigmoid")}
_IN_FLOAT32 = _ODD | _ROUNDING | _POWERS | _OTHERS | TABULATED.keys()
_FLOAT64_DIGITS = 53


def legalize_compute(func: tirx.PrimFunc) -> tirx.PrimFunc:
    emulated = emulated_types(func)
    if not emulated:
        return func

    def rule(node: Expr) -> Expr:
        if isinstance(node, tirx.Cast):
            involved = {element_of(node), element_of(node.value)} & emulated
            return _cast(element_of(node), node.value, emulated) if involved else node
        if isinstance(node, Call):
            return _call(node, emulated)
        return _binary(node) if element_of(node.a) in emulated else node

    func = _widen_scalar_parameters(start_maxima_low(func))
    return func.with_body(rewrite(func.body, (tirx.Cast, Call, *BINARY), rule))


def _widen_scalar_parameters(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM's calling convention has no narrow scalars: a caller passes a float, and the function rounds it."""
    wide = {param: Var(param.name, "float32") for param in func.params if format_of(param)}
    if not wide or "global_symbol" not in func.attrs:
        return func
    body = rewrite(func.body, Var, lambda var: convert(element_of(var), wide[var]) if var in wide else var)
    return tirx.PrimFunc([wide.get(param, param) for param in func.params], body, func.ret_type, func.attrs)


def constant_bits(literal: tirx.FloatImm) -> Expr:
    """The bits of a narrow literal, whose value TVM keeps unrounded."""
    if fmt := format_of(literal):
        return tirx.const(fmt.code(literal.value), "uint8")
    return tirx.const(int(np.array(literal.value).astype(ml_dtypes.bfloat16).view("uint16")), "uint16")


def _binary(node: Expr) -> Expr:
    kind, element = type(node), element_of(node.a)
    if kind in _EXTREMES:
        return _once(node.a, lambda a: _once(node.b, lambda b: _extreme(_EXTREMES[kind], a, b)))
    if kind in _COMPARISONS:
        return _compare(kind, _widen(node.a), _widen(node.b))
    # float32 has over twice the digits, so rounding twice is harmless; but e8m0 would overrun its range.
    wide = "float32" if element not in FORMATS or FORMATS[element].has_zero else "float64"
    a, b = convert(wide, _widen(node.a)), opaque(convert(wide, _widen(node.b)))
    return _narrow(element, kind(a, b))


def _compare(kind: type, a: Expr, b: Expr) -> Expr:
    if kind is tirx.NE:  # TVM bug: on LLVM, NaN != x is false.
        return tirx.Not(_compare(tirx.EQ, a, b))
    return opaque(kind(a, opaque(b)))


def _extreme(beats: type, a: Expr, b: Expr) -> Expr:
    """As in NumPy, a NaN wins. The targets' own min and max disagree about that."""
    wide = _widen(a)
    return Select(tirx.Or(_compare(beats, wide, _widen(b)), tirx.Not(is_number(wide))), a, b)


def _once(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    return let(_rounded(value), body)


def _call(call: Any, emulated: set[str]) -> Expr:
    name, element = op_name(call), element_of(call)
    if name == REINTERPRET:
        return _reinterpret(call, emulated)
    if not (name in _IN_FLOAT32 or name in _FORMULAS) or element_of(call.args[0]) not in emulated:
        return call
    if name in TABULATED and element in FORMATS:
        as_bytes = Call(REINTERPRET, call.args, ret_ty=vector("uint8", lanes_of(call)))
        code = look_up(name, FORMATS[element], _reinterpret(as_bytes, emulated))
        return _reinterpret(Call(REINTERPRET, [code], ret_ty=call.ty), emulated)
    first, *others = map(_widen, call.args)

    def apply(x: Expr) -> Expr:
        if name in _FORMULAS:
            return _FORMULAS[name](x, *others)
        result = Call(call.op, [x, *others], ret_ty=x.ty)
        # Some of TVM's own approximations lose the sign of zero.
        return Select(_compare(tirx.EQ, x, constant(x, 0)), x, result) if name in _ODD else result

    result = let(first, apply)
    return _narrow(element, result) if element in emulated else result


def _exact(value: Expr) -> Expr:
    return opaque(convert("float64", value))


def _hypot(a: Expr, b: Expr) -> Expr:
    squares = [let(_exact(x), lambda x: x * x) for x in (a, b)]
    return tirx.sqrt(squares[0] + squares[1])


# What some target lacks, or would round twice.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    "tirx.copysign": lambda a, b: from_bits("float32", to_bits(a) << 1 >> 1 | to_bits(b) >> 31 << 31),
    "tirx.fma": lambda a, b, c: tirx.Add(tirx.Mul(_exact(a), _exact(b)), _exact(c)),
    "tirx.fmod": lambda a, b: tirx.Mod(a, opaque(b)),
    "tirx.hypot": _hypot,
    "tirx.isnan": lambda a: tirx.Not(is_number(a)),
}


def _reinterpret(call: Any, emulated: set[str]) -> Expr:
    value, element = call.args[0], element_of(call)
    source = element_of(value)
    if not {source, element} & emulated or is_opaque(call):
        return call
    # TVM bug: it cannot vectorize the reinterpretation of FP6 as a byte. The converter gives the same bits.
    if sorted(map(bits_of, (source, element))) == [6, 8] and not isinstance(value, tirx.IntImm):
        if bits_of(source) == 6:
            return from_bits(element, software.encode(source, _widen(value)))
        return _narrow(element, software.decode(element, convert("uint32", to_bits(value)) & 0x3F))
    return Call(REINTERPRET, [_rounded(value) if source in emulated else value], ret_ty=call.ty)


def _cast(element: str, value: Expr, emulated: set[str]) -> Expr:
    source = element_of(value)
    if source in emulated:
        value = _widen(value)
    if element in emulated:
        return _narrow(element, value)
    if element == "bool":
        return _compare(tirx.NE, value, constant(value, 0))
    if source in FORMATS and "int" in element:
        return let(value, lambda wide: _to_integer(element, wide))
    return convert(element, value)


def _rounded(value: Expr) -> Expr:
    """A literal as its bits, which no later folding can take for the unrounded number."""
    if isinstance(value, tirx.Broadcast):
        return tirx.Broadcast(_rounded(value.value), value.lanes)
    return from_bits(element_of(value), constant_bits(value)) if isinstance(value, tirx.FloatImm) else value


def _widen(value: Expr) -> Expr:
    value = _rounded(value)
    may_fold = not isinstance(value, tirx.Cast | Load) and op_name(value) != REINTERPRET
    return convert("float32", opaque(value) if may_fold else value)


def _narrow(element: str, value: Expr) -> Expr:
    source = element_of(value)
    if "int" in source and bits_of(source) >= 32 and element in FORMATS and not FORMATS[element].has_zero:
        # Only e8m0 has values beyond the integers that float32 holds. Its ties go up, so low bits can go.
        value = convert("float64", let(value, _top_bits) if bits_of(source) > _FLOAT64_DIGITS else value)
    if element_of(value) == "float64":
        value = let(opaque(value), lambda x: let(convert("float32", x), lambda near: _round_to_odd(x, near)))
    value = convert("float32", value)
    return convert(element, value if is_opaque(value) else opaque(value))


def _top_bits(integer: Expr) -> Expr:
    spare = 64 - _FLOAT64_DIGITS
    return Select(integer >> _FLOAT64_DIGITS > 0, integer >> spare << spare, integer)


def _round_to_odd(exact: Expr, nearest: Expr) -> Expr:
    """Of the two float32 around a float64, the odd one: it is never a tie, so it narrows as `exact` does."""
    back = opaque(convert("float64", opaque(nearest)))
    overshot = to_bits(back) > to_bits(exact)  # they have one sign
    odd = (to_bits(nearest) - convert("uint32", overshot)) | 1
    inexact = tirx.Or(_compare(tirx.LT, back, exact), _compare(tirx.GT, back, exact))
    return Select(inexact, from_bits("float32", odd), nearest)


def _to_integer(element: str, wide: Expr) -> Expr:
    """Towards zero and saturating, with 0 for NaN. A plain cast leaves those to the target."""
    signed = element.startswith("int")
    limit = 2 ** (bits_of(element) - signed)
    lowest = -limit * signed
    safe = Select(_compare(tirx.GT, wide, constant(wide, float(lowest))), wide, constant(wide, float(lowest)))
    inside = convert(element, Select(is_number(wide), safe, constant(wide, 0.0)))
    highest = tirx.max_value(element)
    highest = highest if lanes_of(wide) == 1 else tirx.Broadcast(highest, lanes_of(wide))
    return Select(_compare(tirx.GE, wide, constant(wide, float(limit))), highest, inside)
