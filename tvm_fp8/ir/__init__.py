"""Helpers for reading and building TIR: expressions and statements here, and block nests in `blocks`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Expr = Any  # a TIR expression, or a Python number that stands for one
Stmt = Any
Buffer = Any
Var = tvm.ir.Var
Call = tvm.ir.Call
Load = tvm.ir.TensorLoad


def find(root: Any, cls: Any, where: Callable[..., Any] | None = None) -> list[Any]:
    """The nodes of a class under `root`, children first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (cls, found.append))
    return found if where is None else [node for node in found if where(node)]


def rewrite(root: Any, cls: Any, rule: Callable[[Any], Any]) -> Any:
    """`root` with each node of a class replaced by `rule(node)`, children first."""
    return tvm_ffi.structural_map(root, (cls, rule))


def substitute(root: Any, values: Mapping[Any, Expr]) -> Any:
    table = {var: like(var, value) for var, value in values.items()}
    return rewrite(root, Var, lambda var: table.get(var, var))


def uses(root: Any, *variables: Any) -> bool:
    return any(var.same_as(other) for var in find(root, Var) for other in variables)


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def cast(dtype: str, value: Expr) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int | float) else value.astype(dtype)


def like(model: Expr, value: Expr) -> Expr:
    return cast(dtype_of(model), value)


def static(expr: Expr) -> int | None:
    """The value of a constant integer expression."""
    return int(expr) if isinstance(expr, int | tirx.IntImm) else None


def ceil_div(a: Expr, b: Expr) -> Expr:
    return (a + (b - 1)) // b


def seq(*parts: Any) -> Stmt:
    """Statements, expressions to evaluate, and what has a `stmt()`, in order."""
    flat = [s for part in parts for s in statements(_as_statement(part))]
    if not flat:
        return tirx.Evaluate(0)
    return flat[0] if len(flat) == 1 else tirx.SeqStmt(flat)


def _as_statement(part: Any) -> Stmt:
    if isinstance(part, tirx.Stmt):
        return part
    return part.stmt() if hasattr(part, "stmt") else tirx.Evaluate(part)


def statements(stmt: Stmt) -> list[Stmt]:
    """The inverse of `seq`."""
    if isinstance(stmt, tirx.SeqStmt):
        return [s for part in stmt.seq for s in statements(part)]
    return [] if isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, tirx.IntImm) else [stmt]


def when(condition: Expr | None, *body: Any) -> Stmt:
    return seq(*body) if condition is None else tirx.IfThenElse(condition, seq(*body), None)


def all_of(conditions: Iterable[Expr | None]) -> Expr | None:
    """The conjunction, where None stands for true."""
    present = [c for c in conditions if c is not None]
    return tirx.all(*present) if present else None


def op_name(node: Any) -> str:
    """The name of the op that a call, or a statement of one call, invokes; else ""."""
    call = node.value if isinstance(node, tirx.Evaluate) else node
    return str(getattr(call.op, "name", "")) if isinstance(call, Call) else ""


def conjuncts(condition: Expr | None) -> list[Expr]:
    """The inverse of `all_of`."""
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [] if condition is None else [condition]


def zero_filled(value: Expr) -> tuple[Expr, list[Expr]]:
    """Takes `if_then_else(guards, x, 0)` apart into x and the guards."""
    guards: list[Expr] = []
    while op_name(value).endswith("if_then_else") and is_zero(value.args[2]):
        guards += conjuncts(value.args[0])
        value = value.args[1]
    return value, guards


def is_zero(value: Expr) -> bool:
    while isinstance(value, tirx.Cast):
        value = value.value
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and value.value == 0


def overshoot(condition: Expr) -> Expr | None:
    """For a comparison `a < b` or `a <= b`, an expression that is negative just where it holds."""
    if not isinstance(condition, tirx.LT | tirx.LE):
        return None
    return condition.a - condition.b - int(isinstance(condition, tirx.LE))


def only_clips(guard: Expr, buffer: Buffer, indices: Iterable[Expr], analyzer: Any) -> bool:
    """Whether the guard holds wherever the indices lie inside the buffer."""
    if analyzer.can_prove(guard):
        return True
    excess = overshoot(guard)
    # A guard may count blocks where the index counts elements: a block's size is then among its constants.
    return excess is not None and any(
        analyzer.can_prove(analyzer.simplify(index - extent - excess * size) >= 0)
        for index, extent in zip(indices, buffer.shape, strict=True)
        for size in sorted({1, *(int(x) for x in find(index, tirx.IntImm) if int(x) > 0)})
    )


def bits(dtype: Any) -> int:
    return int(tvm.DataType(str(dtype)).bits)


def itemsize(dtype: Any) -> int:
    """In bytes."""
    return bits(dtype) // 8


def unpacked_size(dtype: Any) -> int:
    """In bytes, where FP6 and FP4 take one each: in shared memory and in registers."""
    return max(itemsize(dtype), 1)
