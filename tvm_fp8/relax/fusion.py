"""`FuseMatmuls`: replaces each FP8 matmul of a Relax module, and its neighbours, with our kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from .. import tir
from ..codegen import overrides
from ..errors import Error
from ..hardware import targets
from ..ir import Expr, Var, cast, static
from ..kernels.gemm import ROW_ALIGNMENT, GemmSpec, Order, gemm_func
from ..match.matmul import ACCUMULATE, EXPECTED_ROWS
from ..ops import weights
from ..ops.operands import FNUZ, HALVES
from ..records import lookup
from ..schedule.reductions import MOST_ELEMENTS
from . import kernels, patterns
from .attention import ATTENTION, Attention
from .dataflow import (
    Constant,
    Dataflow,
    constant,
    dtype_of,
    functions,
    rewrite_blocks,
    rewrite_calls,
    shape_of,
)
from .kv_cache import CachedAttention
from .linears import linear_arguments
from .narrow_ops import spell_dequantize, spell_quantize
from .patterns import Broadcast
from .spellings import canonical
from .transposes import read_weights_in_place
from .views import view


@tvm.transform.module_pass(opt_level=0, name="fp8.FuseMatmuls")
class FuseMatmuls:
    """Makes one scheduled kernel of each FP8 matmul with its scales and the elementwise work after it.

    Run it before `LegalizeOps` and `FoldConstant`. The target is the current one, unless it is given.

        = R.call_pure_packed("tvm_fp8.linear", x, w, w_scale, ...)
        = R.nn.relu(lv1)
    ->
        = R.call_tir(cls.fp8_quantize, ...)
        = R.call_tir(cls.fp8_gemm, ...)
    """

    def __init__(self, target: str | Target | None = None) -> None:
        self.target = target

    def transform_module(self, mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        return fuse(mod, targets.target(self.target or Target.current(allow_none=True)), lookup.sources)


def fuse(mod: tvm.IRModule, target: Target, sources: lookup.Sources) -> tvm.IRModule:
    mod, plans = canonical(mod), dict[Any, Any]()
    mod = rewrite_calls(mod, spell_quantize)  # so that it can be an epilogue
    for name, function in functions(mod):
        mod, function = rewrite_blocks(mod, function, _Fuser(target, sources, function.attrs, plans).rewrite)
        mod, function = rewrite_blocks(mod, function, read_weights_in_place)
        mod[name] = function
    mod = rewrite_calls(mod, spell_dequantize)  # those that no matmul took as a scale
    mod = rewrite_calls(mod, Attention(target), asking=ATTENTION)
    mod = rewrite_calls(mod, CachedAttention(target))
    # TVM bug: FoldConstant computes with TVM's own FP8 conversions, which are wrong. So we fold first.
    with overrides.callback("tirx.build", _build_for_folding):
        return relax.transform.FoldConstant()(mod)


def _build_for_folding(func: tirx.PrimFunc, _target: Target) -> tvm.runtime.Module:
    if func.attrs.get(kernels.SCHEDULED):
        raise Error("a scheduled function is not folded")  # FoldConstant then keeps the call
    return tir.compile(func, targets.target("llvm")).mod


class _Fuser:
    def __init__(
        self, target: Target, sources: lookup.Sources, attributes: Any, plans: dict[Any, Any]
    ) -> None:
        self.target, self.sources = target, sources
        self.plans = plans  # equal layers share their kernels
        self.accumulate = str(attributes.get(ACCUMULATE, "precise"))
        rows = attributes.get(EXPECTED_ROWS, ())
        self.row_counts = [static(x) or 0 for x in (rows if isinstance(rows, Sequence) else [rows])]
        if EXPECTED_ROWS in attributes and min(self.row_counts, default=0) < 1:
            raise Error(f"the attribute {EXPECTED_ROWS} is {rows}: use a positive number, or a list of them")

    def rewrite(self, builder: relax.BlockBuilder, flow: Dataflow) -> None:
        """A group is emitted in place of its last binding. The others are then dead."""
        self.builder, self.flow = builder, flow
        self.quantized: dict[tuple[Expr, str, bool], tuple[Expr, Expr]] = {}
        groups: dict[Var, Callable[[], Expr]] = {}
        roots, taken = [], set[Var]()
        for var in flow.values:
            inputs = []  # that a group reads in place of a binding's own, so no epilogue may swallow them
            if found := patterns.row_quantizer(flow, var):
                x, scale = found
                inputs = [x]
                for at, result in enumerate((var, scale)):
                    groups[result] = partial(self._quantized_part, x, dtype_of(var), at)
            elif sides := patterns.factors(flow, var):
                roots.append(var)
                inputs = [x for side in sides for x in (side.data, *(scale.expr for scale in side.scales))]
            elif arguments := linear_arguments(flow, var):
                roots.append(var)
                if gated := patterns.swiglu(flow, arguments[0]):
                    taken.update(gated.interior)
            for x in inputs:
                flow.users[x].append(None)
        for root in [x for x in roots if x not in taken]:
            members, others = patterns.epilogue(flow, root, taken | set(groups))
            taken.update(members)
            groups[members[-1]] = partial(self._matmul, members, others)
            for other in others:
                flow.users[other.expr].append(None)
        self.taken = taken | set(groups)
        for binding in flow.bindings:
            if binding.var in groups:
                value = self._view(groups[binding.var](), shape_of(binding.var), force=True)
                binding = relax.VarBinding(binding.var, value)
            builder.emit_normalized(binding)

    def _quantized_part(self, x: Expr, dtype: str, at: int) -> Expr:
        return self._quantize(x, dtype, True)[at]

    def _matmul(self, members: list[Var], inputs: list[Broadcast]) -> Expr:
        root, scales = members[0], list[Broadcast]()
        *lead, columns = root.ty.shape.values
        rows = _product(lead)
        if arguments := linear_arguments(self.flow, root):
            spec, operands = self._linear(*arguments)
        else:
            a, b = patterns.factors(self.flow, root)  # type: ignore[misc]
            n, k = int(columns), int(a.data.ty.shape.values[-1])
            # Tensor cores read 16-bit weights in either order.
            as_stored = b.transposed and dtype_of(b.data) in HALVES and n * 2 % ROW_ALIGNMENT == 0
            weight = self._transposed(b.data) if b.transposed and not as_stored else b.data
            spec = GemmSpec(
                n,
                k,
                dtype_of(a.data),
                dtype_of(weight),
                m=static(rows),
                accumulate=self.accumulate,
                b_order=Order(as_stored),
            )
            operands, scales = [self._view(a.data, [rows, k]), weight], [*a.scales, *b.scales]
        passed = _passed(inputs)
        func = gemm_func(replace(spec, out_dtype="float32" if scales else dtype_of(root)))
        if scales or members[1:]:
            epilogue = partial(self._epilogue, members, [x.expr for x in passed])
            func = kernels.with_epilogue(
                func, [(x.down, x.across, dtype_of(x.expr)) for x in scales + passed], epilogue
            )
        operands += [
            self._view(x.expr, kernels.extents(x.down, x.across, rows, columns)) for x in scales + passed
        ]
        return self._gemm(func, rows, operands, [relax.TensorType([rows, columns], dtype_of(members[-1]))])

    def _epilogue(
        self,
        members: list[Var],
        inputs: list[Expr],
        builder: relax.BlockBuilder,
        value: Expr,
        given: Sequence[Var],
    ) -> Expr:
        """Emits the members' work on a matrix. `given` stands for the operands' scales, then for `inputs`."""

        def as_dtype(dtype: str, x: Expr) -> Expr:
            return x if dtype_of(x) == dtype else builder.emit(x.astype(dtype))

        scales = len(given) - len(inputs)
        for scale in given[:scales]:
            value = builder.emit(value * as_dtype("float32", scale))
        known = dict(zip(inputs, given[scales:], strict=True))
        known[members[0]] = as_dtype(dtype_of(members[0]), value)
        return self._replay(members[1:], known, builder) if members[1:] else known[members[0]]

    def _replay(self, members: list[Var], known: dict[Expr, Expr], builder: relax.BlockBuilder) -> Expr:
        """Emits these bindings again, on matrices. `known` stands for their inputs."""

        def argument(x: Expr) -> Expr:
            if x not in known and (half := self.flow.widened(x)) is not None:
                return builder.emit(relax.op.astype(known.get(half, half), "float32"))
            return known.get(x, x)

        for member in members:
            call = self.flow.values[member]
            args, name = [*map(argument, call.args)], call.op.name.removeprefix("relax.")
            if name == "reshape":
                known[member] = args[0]
            elif name in patterns.ROW_OPS:
                known[member] = builder.emit(patterns.ROW_OPS[name][1](call.attrs, *args))
            else:
                known[member] = builder.emit(relax.Call(call.op, args, call.attrs))
        return known[members[-1]]

    def _linear(self, x: Expr, weight: Expr, scale: Expr) -> tuple[GemmSpec, list[Expr]]:
        """The GEMM of a linear layer, and its operands."""
        (n, k), scale_shape = (tuple(map(int, arg.ty.shape.values)) for arg in (weight, scale))
        block = weights.block_of((n, k), scale_shape)
        dtype = FNUZ[0] if dtype_of(weight) in FNUZ else weights.DTYPE
        rows = _product(list(x.ty.shape.values)[:-1])
        if gated := patterns.swiglu(self.flow, x):
            spec, operands = self._linear(*gated.arguments)
            results = [
                relax.TensorType([rows, k], dtype),
                relax.TensorType(kernels.pitched_shape(rows, k), "float32"),
            ]
            pair = self._gemm(gemm_func(replace(spec, out_dtype=dtype, swiglu=True)), rows, operands, results)
            by_rows, (q, scale_x) = False, (self.builder.emit(pair[at]) for at in range(2))
        else:
            by_rows = block != weights.SQUARE and k <= MOST_ELEMENTS
            q, scale_x = self._quantize(x, dtype, by_rows)
        kind = weights.KINDS[block]
        spec = GemmSpec(n, k, dtype, dtype_of(weight), scale_a="row" if by_rows else "1x128", scale_b=kind)
        scale = self._view(scale, {"tensor": [1], "row": [n]}.get(kind, list(scale_shape)))
        return replace(spec, m=static(rows) or None, accumulate=self.accumulate), [q, weight, scale_x, scale]

    def _quantize(self, x: Expr, dtype: str, by_rows: bool) -> tuple[Expr, Expr]:
        if (x, dtype, by_rows) not in self.quantized:
            *lead, k = x.ty.shape.values
            rows, recipe = _product(lead), (int(k), dtype_of(x), dtype, by_rows)
            members, inputs = patterns.prologue(self.flow, x, self.taken)
            if members:
                shape, passed = [rows, k], _passed(inputs)
                operands = [self._view(y.expr, kernels.extents(y.down, y.across, rows, k)) for y in passed]
                kernel = self._quantizer_after(members, passed, recipe)
            else:
                shape = [1, rows, k]
                operands = [self._view(x, shape)]
                if recipe not in self.plans:
                    func = kernels.quantizer(*recipe, self.target)
                    self.plans[recipe] = self.builder.add_func(func, "fp8_quantize")
                kernel = self.plans[recipe]
            scales = [rows] if by_rows else kernels.pitched_shape(rows, int(k))
            results = [relax.TensorType(scales, "float32"), relax.TensorType(shape, dtype)]
            pair = self.builder.emit(relax.call_tir(kernel, operands, results))
            scale, q = (self.builder.emit(pair[at]) for at in range(2))
            self.quantized[x, dtype, by_rows] = self._view(q, [rows, k]), scale
        return self.quantized[x, dtype, by_rows]

    def _quantizer_after(
        self, members: list[Var], inputs: list[Broadcast], recipe: tuple[int, str, str, bool]
    ) -> tvm.ir.GlobalVar:
        def prologue(builder: relax.BlockBuilder, given: Sequence[Var]) -> Expr:
            return self._replay(members, {x.expr: y for x, y in zip(inputs, given, strict=True)}, builder)

        kinds = [(x.down, x.across, dtype_of(x.expr)) for x in inputs]
        func = kernels.quantizer_after(prologue, kinds, *recipe)
        if (key := tvm_ffi.StructuralKey(func)) not in self.plans:
            self.plans[key] = self.builder.add_func(kernels.scheduled(func, self.target), "fp8_quantize")
        return self.plans[key]

    def _gemm(self, func: tirx.PrimFunc, rows: Expr, operands: list[Expr], results: list[Any]) -> Expr:
        known = static(rows)
        if (key := (tvm_ffi.StructuralKey(func), known, *self.row_counts)) not in self.plans:
            counts = [known] if known else self.row_counts
            table, plans = kernels.by_rows(func, counts, self.target, self.sources)
            tops = {number: most for most, number in table}
            names = [
                kernels.add_public(self.builder, x, f"fp8_gemm_{tops[at]}") for at, x in enumerate(plans)
            ]
            named = [(most, names[number]) for most, number in table]
            self.plans[key] = self.builder.add_func(kernels.dispatcher(named, len(func.params)), "fp8_gemm")
        result = results if len(results) > 1 else results[0]
        return self.builder.emit(relax.call_tir(self.plans[key], [relax.prim_value(rows), *operands], result))

    def _transposed(self, weight: Expr) -> Expr:
        if isinstance(weight, Constant):
            return constant(weight.value.numpy().T)
        return self.builder.emit(relax.op.permute_dims(weight))

    def _view(self, x: Expr, shape: Any, force: bool = False) -> Expr:
        ty = relax.TensorType(shape, dtype_of(x))
        if x.ty == ty:
            return x
        return self.builder.normalize(view(x, ty)) if force else self.builder.emit(view(x, ty))


def _passed(inputs: list[Broadcast]) -> list[Broadcast]:
    """Each once. A constant number becomes part of the kernel."""
    distinct = {x.expr: x for x in inputs}.values()
    return [x for x in distinct if not (isinstance(x.expr, Constant) and x.expr.ty.ndim == 0)]


def _product(extents: Sequence[Expr]) -> Expr:
    return tvm.sym.Analyzer().simplify(cast("int64", math.prod(extents)))
