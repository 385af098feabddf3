"""`nn.attention` as our FP8 kernels, in the functions that ask for it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx
from tvm.target import Target

from ..errors import Error
from ..hardware.formats import E4M3
from ..ir import Expr, ceil_div, static
from ..kernels.attention.kernel import attention_func
from ..kernels.attention.spec import HEAD_SIZES, UNIT, AttentionSpec, Diagonal, Tiling
from ..kernels.attention.values import transpose_func
from ..ops.attention import padded_size
from ..ops.operands import FLOATS
from ..schedule import attention as heuristic
from . import kernels
from .dataflow import dtype_of, operation, shape_of
from .views import view

ATTENTION = "fp8.attention"  # the attribute that asks
_DIAGONALS: dict[Any, Diagonal] = {None: "last", "TopLeft": "first", "BottomRight": "absolute"}
MANY_ROWS = 4096  # to plan for, where they are symbolic


class KernelCalls:
    """What the rules for `rewrite_calls` that emit attention have in common. Equal layers share kernels."""

    builder: relax.BlockBuilder

    def __init__(self, target: Target) -> None:
        self.target, self.on_gpu, self.names = target, target.kind.name != "llvm", dict[Any, Any]()

    def _attend(self, spec: AttentionSpec, operands: list[Expr], ty: relax.TensorType) -> Expr:
        """In one split."""
        batch, tokens, heads, d = ty.shape.values
        result = relax.TensorType([1, batch, 1, tokens, heads * spec.d], spec.out_dtype)
        (out,) = self._call(attention_func, (spec,), batch * tokens, operands, [result])
        if spec.d == int(d):
            return view(out, ty)
        return relax.op.strided_slice(self._view(out, [batch, tokens, heads, spec.d]), [3], [0], [d])

    def _call(
        self,
        make: Callable[..., tirx.PrimFunc],
        arguments: tuple[Any, ...],
        rows: Expr,
        operands: list[Expr],
        results: list[relax.TensorType],
        changed: int = 0,
    ) -> list[Expr]:
        """Of the kernel `make(*arguments)`, unless there are no rows. It changes that many last operands."""
        if (key := (make, arguments)) not in self.names:
            hint = f"fp8_{make.__name__.removesuffix('_func')}"
            name = kernels.add_public(self.builder, make(*arguments), f"{hint}_kernel")
            self.names[key] = self.builder.add_func(
                kernels.dispatcher([(0, name)], len(operands + results)), hint
            )
        given = [relax.prim_value(rows), *operands]
        if changed:
            places = [*range(len(given) - changed, len(given)), *[-1] * len(results)]
            results = [x.ty for x in given[-changed:]] + results
            values = self.builder.emit(relax.call_tir_inplace(self.names[key], given, places, results))
        elif len(results) == 1:
            return [self.builder.emit(relax.call_tir(self.names[key], given, results[0]))]
        else:
            values = self.builder.emit(relax.call_tir(self.names[key], given, results))
        return [self.builder.emit(values[at]) for at in range(len(results))]

    def _view(self, x: Expr, shape: Sequence[Any]) -> Expr:
        return self.builder.emit(view(x, relax.TensorType(shape, dtype_of(x))))


class Attention(KernelCalls):
    def __call__(self, builder: relax.BlockBuilder, call: Any) -> Expr:
        if not (found := operation(call, "nn.attention", "nn.attention_bias", "nn.attention_var_len")):
            return call
        if obstacle := _obstacle(found.args):
            warnings.warn(f"an attention stays in floats, as {obstacle}", RuntimeWarning, stacklevel=1)
            return call
        self.builder, spec = builder, self._spec(found.args, found.attrs)
        (batch, tokens, heads, _), keys = found.args[0].ty.shape.values, found.args[1].ty.shape.values[1]
        (q, by_q), (k, by_k), (v, by_v) = (self._quantized(x, spec.d) for x in found.args)
        v, scales = self._transposed(v, by_k, by_v, spec)
        q, k = (
            self._view(q, [batch, 1, tokens, heads * spec.d]),
            self._view(k, [batch, keys, v.ty.shape.values[1]]),
        )
        return self._attend(spec, [q, k, v, by_q, scales], call.ty)

    def _spec(self, operands: list[Expr], attributes: Any) -> AttentionSpec:
        (_, tokens, heads, d), (_, _, kv_heads, _) = (x.ty.shape.values for x in operands[:2])
        mask, window, size = attributes.causal_mask, attributes.window_size, padded_size(int(d))
        if mask not in _DIAGONALS or (window is not None and (not mask or int(window) < 1)):
            raise Error(
                f"attention has the mask {mask!r} and the window {window}: use 'TopLeft' or 'BottomRight', "
                "and a positive window or none"
            )
        return AttentionSpec(
            int(heads),
            int(kv_heads),
            size,
            int(d) ** -0.5 if attributes.scale is None else float(attributes.scale),
            Tiling(*heuristic.tiling(size, static(tokens) or MANY_ROWS, True, False, self.target)),
            out_dtype=dtype_of(operands[0]),
            causal=bool(mask),
            diagonal=_DIAGONALS[mask],
            window=None if window is None else int(window),
            scales=(True, False, False),
            token_scales=True,
        )

    def _quantized(self, x: Expr, size: int) -> tuple[Expr, Expr]:
        """Its codes, and a scale for each head of each token."""
        batch, tokens, heads, d = x.ty.shape.values
        if size != int(d):
            x = self.builder.emit(relax.op.nn.pad(x, [0] * 7 + [size - int(d)]))
        rows, recipe = batch * tokens * heads, (size, dtype_of(x), E4M3.dtype, True, self.target)
        results = [relax.TensorType([rows], "float32"), relax.TensorType([1, rows, size], E4M3.dtype)]
        scales, codes = self._call(kernels.quantizer, recipe, rows, [self._view(x, [1, rows, size])], results)
        return codes, self._view(scales, [batch, tokens, heads])

    def _transposed(self, v: Expr, by_k: Expr, by_v: Expr, spec: AttentionSpec) -> tuple[Expr, Expr]:
        """V, and the scales of K and V, as the kernel reads them."""
        (batch, keys, heads), columns = by_v.ty.shape.values, spec.kv_heads * spec.d
        units, options = batch * ceil_div(keys, UNIT), (spec.kv_heads, spec.d, E4M3.dtype, 0, False, True)
        words = self.builder.emit(relax.op.memory.view(v, [batch, keys, columns // 4], "uint32"))
        results = [
            relax.TensorType([units, columns, UNIT // 4], "uint32"),
            relax.TensorType([units, heads, 2 * UNIT], "float32"),
        ]
        words, scales = self._call(
            transpose_func, (*options, self.on_gpu), units, [words, by_k, by_v], results
        )
        return self.builder.emit(relax.op.memory.view(words, [units, columns, UNIT], E4M3.dtype)), scales


def _obstacle(operands: list[Expr]) -> str | None:
    if len(operands) != 3:
        return "it has a bias or offsets: use `causal_mask`, or call `tvm_fp8.attention`"
    if any(dtype_of(x) not in FLOATS for x in operands):
        return f"it is of {dtype_of(operands[0])}: use {' or '.join(FLOATS)}"
    q, k, v = ([*map(static, (shape_of(x) or [])[2:])] for x in operands)
    if not (q and k and all(q + k) and k == v and k[1] <= HEAD_SIZES[-1] and q[0] % k[0] == 0):  # type: ignore[operator]
        return f"its heads are {q}, {k} and {v}: make them static, of one size of at most {HEAD_SIZES[-1]}"
    return None
