"""Reads and rewrites dataflow blocks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from ..ir import Expr, Var, static
from ..ops.operands import HALVES

Constant = tvm.ir.expr.GenericConst


class Operation(NamedTuple):
    """A call of an op. Unlike TVM's node, it can be a condition."""

    args: list[Expr]
    attrs: Any


def operation(value: Any, *names: str) -> Operation | None:
    """If `value` calls one of these ops, named without their "relax."."""
    is_op = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    if is_op and value.op.name.removeprefix("relax.") in names:
        return Operation(list(value.args), value.attrs)
    return None


class Dataflow:
    """What defines each variable of one block, and what uses it."""

    def __init__(self, block: relax.DataflowBlock) -> None:
        self.bindings = list(block.bindings)
        self.values = {x.var: x.value for x in self.bindings if isinstance(x, relax.VarBinding)}
        self.users: dict[Var, list[Var | None]] = defaultdict(list)  # None: something after the block
        for binding in self.bindings:
            for var in relax.analysis.free_vars(binding.value):
                self.users[var].append(binding.var)
            if not isinstance(binding.var, relax.DataflowVar):
                self.users[binding.var].append(None)

    def call(self, expr: Expr, *names: str) -> Operation | None:
        """The call that gives `expr`, if it is of one of these ops."""
        return operation(self.values.get(expr), *names)

    def widened(self, expr: Expr) -> Expr | None:
        """The 16-bit floats that `expr` holds in float32."""
        cast = self.call(expr, "astype")
        return (
            cast.args[0]
            if cast and dtype_of(expr) == "float32" and dtype_of(cast.args[0]) in HALVES
            else None
        )

    def stored(self, expr: Expr) -> tuple[Expr, bool]:
        """A matrix as it was before any widening or transposing, and whether `expr` is its transpose."""
        if (source := self.widened(expr)) is not None:
            return self.stored(source)
        if (source := self.transposed(expr)) is not None:
            source, transposed = self.stored(source)
            return source, not transposed
        return expr, False

    def transposed(self, expr: Expr) -> Expr | None:
        """The matrix whose transpose `expr` is."""
        call = self.call(expr, "permute_dims")
        if call is None or expr.ty.ndim != 2:
            return None
        return call.args[0] if call.attrs.axes is None or int(call.attrs.axes[0]) % 2 else None


def rewrite_blocks(
    mod: tvm.IRModule, function: relax.Function, rewrite: Callable[[relax.BlockBuilder, Dataflow], None]
) -> tuple[tvm.IRModule, relax.Function]:
    """`rewrite` emits each dataflow block anew, and must bind the same variables. It may add functions."""

    @relax.expr_functor.mutator
    class Mutator(relax.PyExprMutator):
        def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
            self.builder_._begin_dataflow_block()
            rewrite(self.builder_, Dataflow(block))
            return self.builder_._end_block()

    mutator = Mutator(mod)
    function = relax.analysis.remove_all_unused(mutator.visit_expr(function))
    return mutator.builder_.get(), function


def rewrite_calls(
    mod: tvm.IRModule, rule: Callable[[relax.BlockBuilder, Any], Expr], asking: str | None = None
) -> tvm.IRModule:
    """`rule` gives what replaces a call of an op. It may emit bindings, and add functions.

    With `asking`, only the functions that have set this attribute change.
    """

    @relax.expr_functor.mutator
    class Mutator(relax.PyExprMutator):
        def visit_call_(self, call: Any) -> Expr:
            call = self.visit_expr_post_order(call)
            return rule(self.builder_, call) if isinstance(call.op, tvm.ir.Op) else call

    mutator = Mutator(mod)
    for name, function in functions(mod):
        if asking is None or function.attrs.get(asking):
            mutator.builder_.update_func(name, mutator.visit_expr(function))
    return mutator.builder_.get()


def in_dataflow(mod: tvm.IRModule) -> tvm.IRModule:
    """A copy whose pure bindings all lie in dataflow blocks, with no aliases and nothing dead."""
    t = relax.transform
    mod = t.ConvertToDataflow(min_size=1)(t.Normalize()(mod.clone()))
    return t.DeadCodeElimination()(t.CanonicalizeBindings()(mod))


def functions(mod: tvm.IRModule) -> list[tuple[tvm.ir.GlobalVar, relax.Function]]:
    """Those that are ours to change: another compiler has claimed the rest."""
    found = [(name, f) for name, f in mod.functions_items() if isinstance(f, relax.Function)]
    return [(name, f) for name, f in found if not {"Codegen", "Primitive", "Composite"} & set(f.attrs.keys())]


def shape_of(expr: Expr) -> list[Expr] | None:
    shape = expr.ty.shape if isinstance(expr.ty, relax.TensorType) else None
    return list(shape.values) if isinstance(shape, relax.ShapeExpr) else None


def static_shape(expr: Expr) -> tuple[int, ...] | None:
    shape = shape_of(expr)
    extents = [static(extent) for extent in shape or ()]
    return None if shape is None or None in extents else tuple(extents)  # type: ignore[arg-type]


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype) if isinstance(expr.ty, relax.TensorType) else ""


def same_shape(these: list[Expr] | None, those: list[Expr] | None) -> bool:
    if these is None or those is None or len(these) != len(those):
        return False
    return all(map(tvm.sym.Analyzer().can_prove_equal, these, those))


def constant(array: np.ndarray) -> Expr:
    return relax.const(tvm.runtime.tensor(np.array(array, order="C")))


def is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, Constant) and bool((expr.value.numpy().astype("float32") == value).all())
