"""Cheap forms of the functions that activations call. Their errors are far inside the sum's own."""

import math
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ...ir import Call, Expr, Stmt, dtype_of, op_name, rewrite
from ..cuda.lanes import pure_ptx

_EXP2 = "ex2.approx.ftz.f32"  # as `exp2f`, but what would be subnormal is zero
# 1 - 2^p(|x|), where p is a minimax fit of log2(erfc). It is within 8e-7 of erf everywhere.
_ERF = """__device__ __forceinline__ float fp8_erf(float x) {
  float t = fabsf(x), p = fmaf(t, -0.00294415777f, 0.0295900422f);
  p = fmaf(t, fmaf(t, fmaf(t, p, -0.148665629f), -0.918509365f), -1.62788901f);
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(p * t));
  return copysignf(1.0f - t, x);
}
"""


def approximated(body: Stmt) -> Stmt:
    """`erf` and `tanh` lose their relative accuracy near zero, so they change only in `constant + ...`."""

    def on_sum(add: Any) -> Expr:
        constant = any(isinstance(x, tirx.FloatImm) and x.value for x in (add.a, add.b))
        return tirx.Add(_term(add.a), _term(add.b)) if constant else add

    body = rewrite(body, Call, lambda x: _sigmoid(x.args[0]) if _is(x, "sigmoid") else x)
    body = rewrite(body, Call, lambda x: pure_ptx(_EXP2, "float32", x.args[0]) if _is(x, "exp2") else x)
    return rewrite(body, tirx.Add, on_sum)


def _term(term: Expr) -> Expr:
    if isinstance(term, tirx.Mul) and any(isinstance(x, tirx.FloatImm) for x in (term.a, term.b)):
        return tirx.Mul(_term(term.a), _term(term.b))
    if _is(term, "tanh"):
        return _sigmoid(term.args[0] * 2) * 2 - 1
    return _erf(term.args[0]) if _is(term, "erf") else term


def _is(expr: Expr, name: str) -> bool:
    return op_name(expr).endswith(f".{name}") and dtype_of(expr) == "float32"


def _sigmoid(x: Expr) -> Expr:
    """A fifth of the exact one's instructions, and no branch."""
    return pure_ptx("rcp.approx.ftz.f32", "float32", 1.0 + pure_ptx(_EXP2, "float32", x * -math.log2(math.e)))


def _erf(x: Expr) -> Expr:
    return T.cuda.func_call("fp8_erf", x, source_code=_ERF, return_type="float32")
