"""Divides many float32 values by one, exactly, for the price of one reciprocal and a few products."""

from typing import Any

from tvm import tirx

from ..ir import Expr, Load, find, rewrite
from ..legalize.values import constant, element_of, let, opaque

# An attribute of a function that divides loaded values by positive normal numbers or NaN, with quotients
# under 2^60 in size. Those under 2^-30 may be off in their last place.
SHARED_DIVISOR = "fp8.shared_divisor"

_TINY = 2.0**-64  # under this divisor, a remainder could underflow
_HUGE = 2.0**127


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.ShareDivisions")
def share_divisions(func: Any, _mod: Any, _context: Any) -> Any:
    """Goes after `VectorizeLoop`, which does not know `fmaf`."""
    return func.with_body(rewrite(func.body, tirx.Div, _divide)) if func.attrs.get(SHARED_DIVISOR) else func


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
    return tirx.call_pure_extern(a.ty, "fmaf", a, b, c)


def _negated(value: Expr) -> Expr:
    return tirx.Mul(value, constant(value, -1.0))
