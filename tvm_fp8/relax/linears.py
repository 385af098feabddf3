"""The FP8 linear layer as one call, and the pass that makes a float model use it."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import tvm
from tvm import relax

from ..errors import Error
from ..ir import Expr, Var, static
from ..ops import weights
from ..ops.operands import FLOATS, FNUZ, FP8, scale_shapes
from ..ops.quantize import ROW, quantize
from . import packing
from .dataflow import (
    Constant,
    Dataflow,
    constant,
    dtype_of,
    functions,
    in_dataflow,
    operation,
    rewrite_blocks,
    shape_of,
    static_shape,
)

_LINEAR = "tvm_fp8.linear"  # no such function exists: `FuseMatmuls` replaces each call of it
_HEAD = ("lm_head*",)


def linear(x: Expr, weight: Expr, scale: Expr, out_dtype: str | None = None) -> Expr:
    """`x @ (weight * scale).T`, with `x` (..., K) quantized on every call; by default in the dtype of `x`.

    `weight` is FP8, of static shape (N, K). `scale` is float32: one value, one a row, or one a 128×128 block.
    """
    typed = all(isinstance(getattr(arg, "ty", None), relax.TensorType) for arg in (x, weight, scale))
    if not typed or not (shape := shape_of(x)):
        raise Error("`linear` takes tensors of known shape: bind each to a variable first")
    weight_shape, scale_shape = static_shape(weight), static_shape(scale)
    if weight_shape is None or scale_shape is None:
        raise Error("the weight and its scale need static shapes")
    weights.block_of(weight_shape, scale_shape)
    if static(shape[-1]) != weight_shape[1]:
        raise Error(
            f"the input has shape {shape}, but the weight {weight_shape} takes (..., {weight_shape[1]})"
        )
    out_dtype = out_dtype or dtype_of(x)
    for name, dtype, allowed in (
        ("x", dtype_of(x), FLOATS),
        ("weight", dtype_of(weight), (*FP8, *FNUZ)),
        ("scale", dtype_of(scale), ("float32",)),
        ("out_dtype", out_dtype, FLOATS),
    ):
        if dtype not in allowed:
            raise Error(f"`{name}` is {dtype}, but must be {' or '.join(allowed)}")
    result = relax.TensorType([*shape[:-1], weight_shape[0]], out_dtype)
    return relax.call_pure_packed(_LINEAR, x, weight, scale, ty_args=result)


def linear_arguments(flow: Dataflow, expr: Expr) -> list[Expr] | None:
    """x, the weight and its scale, if `expr` is the result of `linear`."""
    return arguments_if_linear(flow.values.get(expr))


def arguments_if_linear(value: Any) -> list[Expr] | None:
    call = operation(value, "call_pure_packed")
    return list(call.args)[1:] if call and getattr(call.args[0], "global_symbol", "") == _LINEAR else None


@tvm.transform.module_pass(opt_level=0, name="fp8.QuantizeLinears")
class QuantizeLinears:
    """Turns each float matmul by a weight into `linear`. `block` is (128, 128), (1, -1) or None.

    A constant weight is quantized now. A parameter `w` after the function's `num_input` becomes the two
    parameters `w` and `w_scale`, whose values `convert_parameters` makes. `skip` holds patterns for the names
    of parameters, or of matmuls, to leave.

        def main(x: ..., w: R.Tensor((128, 128), dtype="float16"))
            = R.matmul(x, lv, ...)
    ->
        def main(x: ..., w: R.Tensor((128, 128), dtype="float8_e4m3fn"), w_scale: ...)
            = R.call_pure_packed("tvm_fp8.linear", x, w, w_scale, ...)
    """

    def __init__(
        self, block: weights.Block = weights.SQUARE, skip: str | Iterable[str] | None = _HEAD
    ) -> None:
        self.block = weights.checked_block(block)
        self.skip = weights.patterns(skip)
        self._expected = [] if skip is _HEAD else self.skip  # not every model has a head

    def transform_module(self, mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        mod, tuples = packing.unpacked(mod)
        mod = in_dataflow(mod)
        called = {name for _, f in functions(mod) for name in relax.analysis.all_global_vars(f)}
        before = dict(functions(mod))
        self._warn_of_idle_patterns(before.values())
        agreed = self._agreed(mod, [before[name] for name in tuples if name in before])
        for name, function in before.items():
            parameters = [] if name in called else packing.parameters(function)
            if name in tuples:
                converter = _Converter(self.block, self.skip, [x for x in parameters if x.name in agreed])
                converter.pairs = {x: converter.pair(x) for x in converter.parameters}
            else:
                converter = _Converter(self.block, self.skip, parameters)
            mod[name] = converter.convert(mod, function)
        if all(mod[name].same_as(f) for name, f in before.items()):
            raise Error(
                "the module has no float matmul by a weight: bind the weights as constants, or put them last "
                'among the parameters and set the attribute "num_input"'
            )
        for name in tuples.keys() & before.keys():
            mod[name] = packing.packed(mod[name], tuples[name])
        return relax.transform.Normalize()(mod)

    def _agreed(self, mod: tvm.IRModule, sharing: list[relax.Function]) -> set[str]:
        """One tuple serves all of these, so a weight is quantized only if none of them needs its floats."""
        quantized, kept = set[str](), set[str]()
        for function in sharing:
            parameters = set(packing.parameters(function))
            result = _Converter(self.block, self.skip, parameters).convert(mod, function)
            quantized |= {x.name for x in parameters - set(result.params)}
            kept |= {x.name for x in parameters & set(relax.analysis.free_vars(result.body))}
        return quantized - kept

    def _warn_of_idle_patterns(self, found: Iterable[relax.Function]) -> None:
        names = [x.name for function in found for x in relax.analysis.bound_vars(function)]
        for pattern in self._expected:
            if not any(_matches(name, pattern) for name in names):
                message = (
                    f"`skip` has {pattern!r}, which matches no parameter and no matmul: see the names in "
                    "`mod.show()`. A constant has none, so import the weights as parameters"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)


def _matches(name: str, pattern: str) -> bool:
    """A tuple's fields have underscores for dots. `torch.export` also puts "p_" and the whole path first."""
    flat = pattern.replace(".", "_")
    exported = name.startswith("p_") and fnmatchcase(f"{name}_", f"*_{flat.lower()}_*")
    return exported or fnmatchcase(name, pattern) or ("." not in name and fnmatchcase(name, flat))


class _Converter:
    def __init__(self, block: weights.Block, skip: list[str], parameters: Iterable[Var]) -> None:
        self.block, self.skip, self.parameters = block, skip, set(parameters)
        self.pairs: dict[Expr, tuple[Expr, Expr]] = {}  # a weight's FP8 values and scale
        self.constants: dict[tuple[Expr, bool], tuple[Expr, Expr]] = {}

    def convert(self, mod: tvm.IRModule, function: relax.Function) -> relax.Function:
        _, result = rewrite_blocks(mod, function, self._rewrite)
        # A weight that something else reads too, as an embedding may, has to stay.
        if shared := set(self.pairs) & set(relax.analysis.free_vars(result.body)):
            return _Converter(self.block, self.skip, self.parameters - shared).convert(mod, function)
        if not (self.pairs or self.constants):
            return function
        parameters = [new for old in function.params for new in self.pairs.get(old, (old,))]
        return relax.Function(parameters, result.body, function.ret_ty, function.is_pure, function.attrs)

    def pair(self, weight: Var) -> tuple[Var, Var]:
        shape: Any = static_shape(weight)
        scale_shape = {None: (), ROW: (shape[0], 1), weights.SQUARE: scale_shapes(shape)["128x128"]}
        return (
            Var(weight.name, relax.TensorType(shape, weights.DTYPE)),
            Var(f"{weight.name}_scale", relax.TensorType(scale_shape[self.block], "float32")),
        )

    def _rewrite(self, builder: relax.BlockBuilder, flow: Dataflow) -> None:
        for binding in flow.bindings:
            call = flow.call(binding.var, "matmul")
            if call and self._is_wanted(binding.var) and (pair := self._quantized(flow, *call.args)):
                value = linear(call.args[0], *pair, dtype_of(binding.var))
                binding = relax.VarBinding(binding.var, builder.normalize(value))
            builder.emit_normalized(binding)

    def _is_wanted(self, var: Var) -> bool:
        return dtype_of(var) in FLOATS and not any(_matches(var.name, pattern) for pattern in self.skip)

    def _quantized(self, flow: Dataflow, x: Expr, right: Expr) -> tuple[Expr, Expr] | None:
        weight, by_rows = flow.stored(right)
        shape, x_shape = static_shape(weight), shape_of(x)
        if not (shape and len(shape) == 2 and all(shape) and x_shape and static(x_shape[-1])):
            return None
        if dtype_of(x) not in FLOATS or dtype_of(weight) not in FLOATS:
            return None
        if isinstance(weight, Constant):
            if (key := (weight, by_rows)) not in self.constants:
                q, scale = quantize(weight.value.numpy(), weights.DTYPE, self.block, transpose=not by_rows)
                self.constants[key] = constant(q), constant(scale)
            return self.constants[key]
        if not by_rows or weight not in self.parameters or not self._is_wanted(weight):
            return None
        return self.pairs.setdefault(weight, self.pair(weight))
