"""`KVCache`: the paged FP8 cache as a module of `relax.frontend.nn`."""

import json
import math
from typing import Any

from tvm import relax
from tvm.relax.frontend import nn

from ..errors import Error
from ..hardware.formats import E4M3
from ..ir import Expr, static
from ..kernels.attention.append import AppendSpec, append_func
from ..kernels.attention.kernel import attention_func
from ..kernels.attention.spec import AttentionSpec, Tiling
from ..kernels.attention.values import merge_func
from ..ops.attention import MOST_PACKED_ROWS, Options, padded_size
from ..ops.kv_cache import Form
from ..ops.operands import FLOATS
from ..schedule import attention as heuristic
from .attention import MANY_ROWS, KernelCalls
from .dataflow import dtype_of, operation, same_shape, shape_of

_ATTEND = "tvm_fp8.cached_attention"  # no such function exists: `FuseMatmuls` replaces each call of it


class KVCache(nn.Module):
    """As `tvm_fp8.KVCache`. Its three parameters are its pages: pass zeros, which each call changes."""

    def __init__(self, pages: int, page_size: int, kv_heads: int, d: int) -> None:
        self.form = Form.checked(pages, page_size, kv_heads, d)
        self.key_cache, self.value_cache, self.scale_cache = (nn.Parameter(*x) for x in self.form.arrays)

    def forward(
        self,
        qkv: nn.Tensor,
        page_table: nn.Tensor,
        lengths: nn.Tensor,
        rope: tuple[nn.Tensor, nn.Tensor] | None = None,
        *,
        window: int | None = None,
        softmax_scale: float | None = None,
        softcap: float | None = None,
    ) -> nn.Tensor:
        """Appends the keys and values in `qkv`, and gives the causal attention of its queries.

        `qkv` is (batch, tokens, heads + 2 * kv_heads, d), and the result is (batch, tokens, heads, d).
        `lengths` count these tokens too. `rope` is their cosines and sines, float32 (batch, tokens, d / 2).
        """
        *_, kv_heads, d = self.form
        shape = shape_of(qkv._expr) or []
        all_heads = static(shape[2]) or 0 if len(shape) == 4 and static(shape[3]) == d else 0
        if all_heads <= 2 * kv_heads or all_heads % kv_heads or qkv.dtype not in FLOATS:
            raise Error(
                f"`qkv` is {qkv.dtype} {shape}: pass floats of shape (batch, tokens, heads + {2 * kv_heads}, "
                f"{d}), with a static multiple of {kv_heads} heads"
            )
        if rope and d % 2:
            raise Error(f"`rope` turns pairs of columns, but a head has {d}: leave it out")
        batch, tokens = shape[:2]
        _require("page_table", page_table, "int32", [batch, *(shape_of(page_table._expr) or [0])[-1:]])
        _require("lengths", lengths, "int32", [batch])
        for x in rope or ():
            _require("rope", x, "float32", [batch, tokens, d // 2])
        options = Options.checked(True, window, softmax_scale, softcap, None, False, None)
        pages = self.key_cache, self.value_cache, self.scale_cache
        arguments = [x._expr for x in (qkv, *(rope or ()), page_table, lengths, *pages)]
        result = relax.TensorType([batch, tokens, all_heads - 2 * kv_heads, d], qkv.dtype)
        call = relax.call_pure_packed(_ATTEND, json.dumps([self.form, options]), *arguments, ty_args=result)
        return nn.wrap_nested(call, "attention")


def _require(name: str, x: nn.Tensor, dtype: str, shape: list[Any]) -> None:
    if x.dtype != dtype or not same_shape(shape_of(x._expr), shape):
        raise Error(f"`{name}` is {x.dtype} {x.shape}: pass {dtype} of shape {shape}")


class CachedAttention(KernelCalls):
    """The rule that turns a call of a `KVCache` into its kernels."""

    def __call__(self, builder: relax.BlockBuilder, call: Any) -> Expr:
        found = operation(call, "call_pure_packed")
        if not found or getattr(found.args[0], "global_symbol", "") != _ATTEND:
            return call
        self.builder, (_, text, *inputs) = builder, found.args
        form, options = (kind(*x) for kind, x in zip((Form, Options), json.loads(text.value), strict=True))
        (batch, tokens, heads, d), (table, lengths) = call.ty.shape.values, inputs[-5:-3]
        spec = self._spec(form, options, int(heads), static(tokens), dtype_of(call))
        turns, rows = spec.heads // spec.kv_heads, batch * tokens
        planes = [batch, spec.kv_heads, tokens * turns, spec.d]

        sizes = form.kv_heads, form.d, spec.d, form.page_size
        append = AppendSpec(*sizes, spec.out_dtype, False, spec.heads, len(inputs) > 6, spec.packed)
        results = [
            relax.TensorType(planes if spec.packed else [batch, tokens, heads, spec.d], E4M3.dtype),
            relax.TensorType([batch, tokens, heads], "float32"),
        ]
        k, v, scales, q, by_q = self._call(append_func, (append, self.on_gpu), rows, inputs, results, 3)
        (slots, *_), (units, *_, unit) = (shape for shape, _ in form.arrays[:2])
        shape = planes if spec.packed else [batch, 1, tokens, heads * spec.d]
        operands = [
            self._view(q, shape),
            self._view(k, [1, slots, spec.kv_heads * spec.d]),
            self._view(v, [units, spec.kv_heads * spec.d, unit]),
            lengths,
            table,
            by_q,
            self._view(scales, [units, spec.kv_heads, 2 * unit]),
        ]
        if not spec.packed:
            return self._attend(spec, operands, call.ty)

        most = (static(table.ty.shape.values[1]) or form.pages) * form.page_size
        seen = min(most, (spec.window or math.inf) + int(tokens))
        count = heuristic.splits(
            (static(batch) or 1) * spec.kv_heads, int(seen), spec.tiling.resident, self.target
        )
        results = [relax.TensorType([count, *x], "float32") for x in (planes, planes[:-1])]
        parts = self._call(attention_func, (spec.in_parts,), rows, operands, results)
        merge = spec.heads, turns, int(d), spec.d, spec.out_dtype, False, self.on_gpu
        return self._call(merge_func, merge, rows, parts, [call.ty])[0]

    def _spec(
        self, form: Form, options: Options, heads: int, tokens: int | None, dtype: str
    ) -> AttentionSpec:
        size, turns = padded_size(form.d), heads // form.kv_heads
        packed = bool(tokens and tokens * turns <= MOST_PACKED_ROWS)
        rows = (tokens or MANY_ROWS) * (turns if packed else 1)
        return AttentionSpec(
            heads,
            form.kv_heads,
            size,
            form.d**-0.5 if options.softmax_scale is None else options.softmax_scale,
            Tiling(*heuristic.tiling(size, rows, True, False, self.target)),
            out_dtype=dtype,
            causal=True,
            window=options.window,
            softcap=options.softcap,
            scales=(True, False, False),
            token_scales=True,
            page_size=form.page_size,
            packed=packed,
        )
