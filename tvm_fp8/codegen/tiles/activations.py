"""Cheap forms of the functions that activations call. Their errors are far inside the sum's own."""

import math
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ...ir import Call, Expr, Stmt, dtype_of, op_name, rewrite
from ..cuda.lanes import pure_ptx

_EXP2 = "ex2.approx.ftz.f32"  # as `exp2f`, but what would be subnormal is zero
_MOST_FOLDED = 1e4
# erfc(t) is 2^p(t), within 8e-7 for any t >= 0. These are that minimax fit's factors of t, t^2 and so on.
_LOG_ERFC = (-1.62788901, -0.918509365, -0.148665629, 0.0295900422, -0.00294415777)
_ERF = """__device__ __forceinline__ float fp8_erf(
    float x, float low, float high, float p0, float p1, float p2, float p3, float p4, float p5) {
  float t = fabsf(x), p = fmaf(t, fmaf(t, fmaf(t, fmaf(t, fmaf(t, p5, p4), p3), p2), p1), p0);
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(p));
  return x < 0.0f ? (low == 0.0f ? t : low + t) : high - t;
}
"""


def approximated(body: Stmt) -> Stmt:
    """`erf` and `tanh` lose their relative accuracy near zero, so they change only in `constant + ...`."""

    def on_sum(add: Any) -> Expr:
        base, other = _constant_first(add)
        if not base:
            return add
        height, term = _factored(other)
        if _is(term, "tanh"):
            return _sigmoid(term.args[0] * 2) * (2 * height) + (base - height)
        return _erf(base, height, term.args[0]) if _is(term, "erf") else add

    body = rewrite(body, Call, lambda x: _sigmoid(x.args[0]) if _is(x, "sigmoid") else x)
    body = rewrite(body, Call, lambda x: pure_ptx(_EXP2, "float32", x.args[0]) if _is(x, "exp2") else x)
    return rewrite(body, tirx.Add, on_sum)


def _constant_first(node: Any) -> tuple[float, Expr]:
    """Of a sum or a product. Zero if neither side is a constant."""
    first, second = (node.b, node.a) if isinstance(node.b, tirx.FloatImm) else (node.a, node.b)
    return first.value if isinstance(first, tirx.FloatImm) else 0.0, second


def _factored(expr: Expr) -> tuple[float, Any]:
    """(a constant, the rest). A constant stays in the rest if its fifth power could leave float32's range."""
    factor, rest = _constant_first(expr) if isinstance(expr, tirx.Mul) else (0.0, expr)
    return (factor, rest) if 1 / _MOST_FOLDED < abs(factor) < _MOST_FOLDED else (1.0, expr)


def _is(expr: Expr, name: str) -> bool:
    return op_name(expr).endswith(f".{name}") and dtype_of(expr) == "float32"


def _sigmoid(x: Expr) -> Expr:
    """A fifth of the exact one's instructions, and no branch."""
    return pure_ptx("rcp.approx.ftz.f32", "float32", 1.0 + pure_ptx(_EXP2, "float32", x * -math.log2(math.e)))


def _erf(base: float, height: float, argument: Expr) -> Expr:
    """`base + height * erf(argument)`. The constants go into the fit, where they cost no instruction."""
    slope, x = _factored(argument)
    fit = [math.log2(abs(height)), *(p * abs(slope) ** n for n, p in enumerate(_LOG_ERFC, 1))]
    constants = [tirx.const(c, "float32") for c in (base - abs(height), base + abs(height), *fit)]
    rising = x if slope * height > 0 else -x
    return T.cuda.func_call("fp8_erf", rising, *constants, source_code=_ERF, return_type="float32")
