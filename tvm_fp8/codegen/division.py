"""Divides many float32 values by one, exactly, for the price of one reciprocal and a few products."""

from typing import Any

from tvm import tirx
from tvm.target import Target

from ..ir import Expr, Load, find, rewrite
from ..legalize.support import target_of
from ..legalize.values import (
    constant,
    element_of,
    format_of,
    from_bits,
    is_opaque,
    lanes_of,
    let,
    opaque,
    splat,
    to_bits,
)

# An attribute of a function that divides loaded values by positive normal numbers or NaN, with quotients
# under 2^60 in size. Those under 2^-30 may be off in their last place.
SHARED_DIVISOR = "fp8.shared_divisor"
# An attribute of any function. A vector that is divided by a scalar and then narrowed keeps its bits.
NARROWED_QUOTIENTS = "fp8.narrowed_quotients"

_TINY = 2.0**-64  # under this divisor, a remainder could underflow
_HUGE = 2.0**127
_SIGN_BIT = 31


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.ShareDivisions")
def share_divisions(func: Any, _mod: Any, _context: Any) -> Any:
    """Goes after `VectorizeLoop`, which does not know `fmaf`.

        x_1[i] = x_1[i] / scale
    ->
        x_1[i] = ..."llvm.fma", T.min(..."llvm.fma", ...T.float32(1.0) / ...scale
    """
    with target_of(func):
        if func.attrs.get(SHARED_DIVISOR):
            return func.with_body(rewrite(func.body, tirx.Div, _divide))
        if func.attrs.get(NARROWED_QUOTIENTS):
            return func.with_body(rewrite(func.body, tirx.Cast, _narrowed))
    return func


def _narrowed(cast: Any) -> Expr:
    """A format with a zero rounds tiny quotients to it, and saturates huge ones."""

    def clamped(value: Expr) -> Expr:
        if is_opaque(value):
            return opaque(clamped(value.args[0]))
        if isinstance(value, tirx.Min | tirx.Max):
            return type(value)(clamped(value.a), clamped(value.b))
        shared = isinstance(value, tirx.Div) and isinstance(value.b, tirx.Broadcast)
        return _divide_by_any(value.a, value.b.value) if shared else value

    fmt = format_of(cast)
    wanted = fmt and fmt.has_zero and element_of(cast.value) == "float32"
    return tirx.Cast(cast.ty, clamped(cast.value)) if wanted else cast


def _divide_by_any(dividends: Expr, scalar: Expr) -> Expr:
    """As `_divide`, for a divisor that may be negative, zero, subnormal or infinite."""

    def spread(value: Expr) -> Expr:
        return splat(value, lanes_of(dividends))

    def scaled(given: Expr) -> Expr:
        size = tirx.abs(given)
        boost = tirx.Select(size < _TINY, constant(size, 1 / _TINY), constant(size, 1.0))
        boost = tirx.Select(size > 1 / _TINY, constant(size, _TINY), boost)
        sign = to_bits(given) >> _SIGN_BIT << _SIGN_BIT
        return let(from_bits("float32", to_bits(boost) | sign), lambda signed: divide(given * signed, signed))

    def divide(divisor: Expr, boost: Expr) -> Expr:
        reciprocal = opaque(constant(divisor, 1.0) / opaque(divisor))
        finite = spread(_negated(tirx.min(reciprocal, constant(divisor, _HUGE))))

        def correct(dividend: Expr, estimate: Expr) -> Expr:
            excess = tirx.min(_fma(estimate, spread(divisor), _negated(dividend)), constant(estimate, _HUGE))
            return _fma(tirx.max(excess, constant(estimate, -_HUGE)), finite, estimate)

        return let(dividends * spread(boost), lambda x: let(x * spread(reciprocal), lambda y: correct(x, y)))

    return let(scalar, scaled)


def _divide(node: Any) -> Expr:
    """Markstein's step: with a correctly rounded reciprocal, one correction rounds the quotient correctly.

    All that depends on the divisor alone is left to the device compiler to compute once.
    """
    if element_of(node) != "float32" or not find(node.a, Load):
        return node
    one = constant(node, 1.0)
    boost = tirx.Select(node.b < constant(node, _TINY), constant(node, 1 / _TINY), one)
    divisor = opaque(node.b * boost)
    reciprocal = opaque(one / divisor)

    def correct(dividend: Expr, estimate: Expr) -> Expr:
        # The signs keep −0. An infinite dividend leaves NaN here, which the minimum drops.
        excess = tirx.min(_fma(estimate, divisor, _negated(dividend)), constant(node, _HUGE))
        return _fma(excess, _negated(reciprocal), estimate)

    return let(node.a * boost, lambda x: let(x * reciprocal, lambda estimate: correct(x, estimate)))


def _fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """TVM's own `fma` need not be fused. Only CUDA's vectors are split before they reach a C function."""
    if Target.current().kind.name == "cuda":
        return tirx.call_pure_extern(a.ty, "fmaf", a, b, c)
    return tirx.call_llvm_pure_intrin(a.ty, "llvm.fma", a, b, c)


def _negated(value: Expr) -> Expr:
    return tirx.Mul(value, constant(value, -1.0))
