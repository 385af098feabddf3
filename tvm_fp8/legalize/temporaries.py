"""Keeps the intermediate values of conversions in one-element local buffers, which compilers make registers.

TVM bug: its analyzer, which LLVM code generation also runs, substitutes every variable. A software conversion
uses its input about ten times, so a chain of four operations in nested `Let`s would never finish compiling.
"""

from typing import Any

import tvm_ffi
from tvm import tirx

from ..ir import Call, Expr, Stmt, Var, dtype_of, find, op_name, rewrite, seq
from .buffers import flattened
from .values import IF_THEN_ELSE, bare, element_of

_ON_THE_STACK = {"disable_lower_builtin": tirx.const(1)}


def spill_lets(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def rule(stmt: Stmt) -> Stmt:
        before: list[Stmt] = []
        if isinstance(stmt, tirx.IfThenElse):
            stmt = tirx.IfThenElse(_spill(stmt.condition, before), stmt.then_case, stmt.else_case)
        else:
            stmt = _spill(stmt, before)
        return seq(*before, stmt) if before else stmt

    kinds = (tirx.BufferStore, tirx.Bind, tirx.Evaluate, tirx.Return, tirx.IfThenElse)
    return func.with_body(flattened(rewrite(func.body, kinds, rule)))


def _spill(root: Any, before: list[Stmt], loads: dict[Expr, Expr] | None = None) -> Any:
    """`root` with no `Let`, given that the statements added to `before` have run."""
    known = {} if loads is None else loads

    def temporary(name: str, value: Expr) -> Any:
        buffer = tirx.decl_buffer([1], dtype_of(value), name, scope="local", layout=None)
        before.append(tirx.AllocBuffer(buffer, annotations=_ON_THE_STACK))
        return buffer

    def let(node: tirx.Let, mutator: Any) -> Expr:
        if not element_of(node.var):
            return node
        value = mutator.mutate(bare(node.value))
        buffer = temporary(node.var.name, value)
        before.append(tirx.BufferStore(buffer, value, [0]))
        known[node.var] = buffer[0]
        return mutator.mutate(node.body)

    def call(node: Any, mutator: Any) -> Expr:
        if op_name(node) != IF_THEN_ELSE or not element_of(node) or not find(node.args[1:], tirx.Let):
            return mutator.default_mutate(node)
        condition, result, sides = mutator.mutate(node.args[0]), temporary("chosen", node), []
        for value in node.args[1:]:  # a branch may read memory only if it is taken
            steps: list[Stmt] = []
            store = tirx.BufferStore(result, _spill(value, steps, known), [0])
            sides.append(seq(*steps, store))
        before.append(tirx.IfThenElse(condition, *sides))
        return result[0]

    if loads is None and not find(root, tirx.Let):
        return root
    return tvm_ffi.structural_mutate(
        root, [(tirx.Let, let), (Call, call), (Var, lambda v, _: known.get(v, v))]
    )
