"""`attention`, and what it shares with a cache's."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from ..errors import Error
from ..hardware.formats import E4M3
from ..ir import ceil_div
from ..kernels.attention.addressing import traced
from ..kernels.attention.spec import HEAD_SIZES, UNIT, AttentionSpec, Tiling
from ..kernels.attention.values import fill_func, merge_func, transpose_func
from ..records.attention import Call
from ..runtime.arrays import CPU, Array, dtype_name
from ..runtime.cache import Kernel
from ..schedule import attention as heuristic
from .dispatch import attention_for
from .operands import FLOATS, FP8
from .plan import Plan
from .program import Operation
from .quantize import ROW, _quantize

MOST_PACKED_ROWS = 128  # up to here, a tile holds all the heads that share their keys
_MOST_INDEX = 2**31 - 2**10


class Options(NamedTuple):
    """Those of `attention` that are no arrays."""

    causal: bool
    window: int | None
    softmax_scale: float | None
    softcap: float | None
    score: str | None
    return_lse: bool
    out_dtype: str | None

    @classmethod
    def checked(
        cls, causal: Any, window: Any, scale: Any, softcap: Any, score: Any, lse: Any, out_dtype: Any
    ) -> "Options":
        if not (window is None or (isinstance(window, Integral) and int(window) > 0)):
            raise Error(
                f"`window` is {window!r}: pass the number of keys that a query sees, its own included"
            )
        if not (scale is None or (isinstance(scale, Real) and math.isfinite(scale))):
            raise Error(f"`softmax_scale` is {scale!r}: pass a finite number, or None for 1/√d")
        if not (softcap is None or (isinstance(softcap, Real) and 0 <= float(softcap) < math.inf)):
            raise Error(f"`softcap` is {softcap!r}: pass a positive number, or None")
        return cls(
            bool(causal) or window is not None,
            None if window is None else min(int(window), _MOST_INDEX // 2),
            None if scale is None else float(scale),
            float(softcap) if softcap else None,
            None if score is None else _traced(score),
            bool(lse),
            None if out_dtype is None else dtype_name(out_dtype),
        )


class Keys(NamedTuple):
    """K and V as the kernel takes them: see `Buffers`."""

    heads: int
    d: int  # before any padding
    most: int  # of a sequence
    k: Array
    v: Array
    bounds: Array | None = None
    page_table: Array | None = None
    scales: tuple[Array | None, Array | None] = (None, None)
    token_scales: Array | None = None
    page_size: int | None = None
    ones: int = 0


def attention(
    q: Any,
    k: Any,
    v: Any,
    scale_q: Any = None,
    scale_k: Any = None,
    scale_v: Any = None,
    *,
    causal: bool = False,
    window: int | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    score: Callable[..., Any] | None = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    return_lse: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """`softmax(q @ k.T * softmax_scale) @ v`, in FP8, shaped as `q`.

    `q` is (batch, tokens, heads, d), and `k` and `v` are (batch, keys, kv_heads, d). Each is FP8, with
    float32 scales for the tensor, each head or each token; or it is a wider float, and is quantized here.
    A causal mask ends at the last key, and `window` counts the keys that a query sees, its own included.
    docs/attention.md has the rest.
    """
    options = Options.checked(causal, window, softmax_scale, softcap, score, return_lse, out_dtype)
    return _attention((q, k, v, scale_q, scale_k, scale_v, sinks, q_offsets, kv_offsets, out), (options,))


@Operation
def _attention(
    plan: Plan,
    q: Array,
    k: Array | None,
    v: Array | None,
    scale_q: Array | None,
    scale_k: Array | None,
    scale_v: Array | None,
    sinks: Array | None,
    q_offsets: Array | None,
    kv_offsets: Array | None,
    out: Array | None,
    options: Options,
) -> Array | tuple[Array, ...]:
    if k is None or v is None or (q_offsets is None) != (kv_offsets is None):
        raise Error("pass `k` and `v`, and for a ragged batch both `q_offsets` and `kv_offsets`")
    batch = batch_of(q, q_offsets)
    if k.ndim != q.ndim or k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1] or v.shape != k.shape:
        layout = "(keys, kv_heads, d)" if q_offsets else "(batch, keys, kv_heads, d)"
        raise Error(f"`q` is {q.shape}, so `k` {k.shape} and `v` {v.shape} must both be {layout}")
    if kv_offsets is not None:
        kv_offsets.require_dtype("int32")
        kv_offsets.require_shape((batch + 1,))
        kv_offsets = plan.packed(kv_offsets)
    *_, length, heads, d = k.shape
    (k, by_k), (v, by_v) = _in_fp8(plan, k, scale_k, batch), _in_fp8(plan, v, scale_v, batch)
    # A tensor cannot be empty, so no keys become one key of zeros, in a batch whose offsets leave it out.
    sequences, rows, columns = k.shape[0], max(length, 1), heads * padded_size(d)
    k, v = (plan.packed(x, (sequences, length, heads, padded_size(d))) if length else x for x in (k, v))
    units = length // UNIT + batch if kv_offsets else batch * ceil_div(length, UNIT)
    by_token = any(x and x.shape[1] > 1 and x.strides[1] for x in (by_k, by_v))
    # Probabilities are rounded before they meet the ones, and the log-sum-exp should not be.
    ones = 0 if by_token or options.return_lse else heuristic.ones(padded_size(d), q.shape[-3], plan.target)
    transposed = plan.empty((max(units, 1), columns + heads * ones, UNIT), v.dtype, "v")
    token_scales = plan.empty((max(units, 1), heads, 2 * UNIT), "float32", "scales") if by_token else None
    if by_token and not (by_k and by_v):
        one = _ones(plan).broadcast((batch, length, heads))
        by_k, by_v = by_k or one, by_v or one
    if k.size and q.size:
        form = heads, padded_size(d), v.dtype, ones, bool(kv_offsets), by_token
        kernel = Kernel(transpose_func, (*form, plan.device != CPU))
        words = transposed.view((units, transposed.shape[1], UNIT // 4), dtype="uint32")
        given = [kv_offsets, *((by_k, by_v) if by_token else ()), words, token_scales]
        plan.launch(kernel, v.view((sequences, rows, columns // 4), dtype="uint32"), *filter(None, given))
    by_head = [None if by_token or not x else x.view((batch, heads), x.strides[::2]) for x in (by_k, by_v)]
    k = (k if length else replace(transposed, dtype=k.dtype)).view((sequences, length, columns))
    keys = Keys(heads, d, length, k, transposed, kv_offsets, None, (by_head[0], by_head[1]), token_scales)
    return attend(plan, q, scale_q, q_offsets, keys._replace(ones=ones), sinks, out, options)


def attend(
    plan: Plan,
    q: Array,
    scale_q: Array | None,
    offsets: Array | None,
    keys: Keys,
    sinks: Array | None,
    out: Array | None,
    options: Options,
) -> Array | tuple[Array, ...]:
    batch, shape, (tokens, heads, d) = batch_of(q, offsets), q.shape, q.shape[-3:]
    if d != keys.d or keys.heads == 0 or heads % keys.heads:
        raise Error(
            f"`q` has {heads} heads of {d}: pass a multiple of the keys' {keys.heads}, of size {keys.d}"
        )
    dtype = options.out_dtype or (out.dtype if out else "bfloat16")
    if dtype not in FLOATS:
        raise Error(f"the result cannot be {dtype}: it can be {', '.join(FLOATS)}")
    if sinks is not None:
        sinks.require_dtype("float32")
        sinks.require_shape((heads,))
    destination, result = plan.output(out, shape, dtype, keep=bool(offsets))
    lse = plan.empty((*shape[:-3], heads, tokens), "float32", "lse") if options.return_lse else None
    q, by_q = _in_fp8(plan, q, scale_q, batch)
    if result.size == 0 or batch == 0:
        return (result, lse) if lse else result

    (sequences, *_), size, turns = q.shape, padded_size(d), heads // keys.heads
    packed = not offsets and tokens * turns <= MOST_PACKED_ROWS
    rows = tokens * turns if packed else tokens
    spec = AttentionSpec(
        heads,
        keys.heads,
        size,
        d**-0.5 if options.softmax_scale is None else options.softmax_scale,
        Tiling(*heuristic.tiling(size, rows, bool(keys.token_scales), bool(options.score), plan.target)),
        (q.dtype, keys.k.dtype, keys.v.dtype),
        dtype,
        options.causal,
        options.window,
        options.softcap,
        options.score,
        sinks is not None,
        options.return_lse,
        (bool(by_q), bool(keys.scales[0]), bool(keys.scales[1])),
        keys.token_scales is not None,
        bool(offsets),
        keys.page_size,
        packed,
        ones=keys.ones,
    )
    if packed:  # (batch, key heads, tokens, turns, d)
        across, down, along, column = q.strides
        q = q.view((batch, keys.heads, tokens, turns, d), (across, along * turns, down, along, column))
    form = (batch, keys.heads, rows, size) if packed else (sequences, 1, tokens, heads * size)
    q = plan.packed(q, (*q.shape[:-1], size)).view(form)
    given = [
        offsets and plan.packed(offsets),
        keys.bounds,
        keys.page_table,
        by_q,
        *keys.scales,
        keys.token_scales,
    ]
    inputs = [q, keys.k, keys.v, *filter(None, [*given, sinks and plan.packed(sinks)])]

    def launch(spec: AttentionSpec, *arrays: Array) -> None:
        each = batch if offsets and not keys.page_size else 1
        sizes = batch, ceil_div(rows, batch) if offsets else rows, keys.most // each
        plan.launch(attention_for(Call(spec, tuple(x.shape for x in arrays), *sizes), plan.target), *arrays)

    seen = min(keys.most, (options.window or keys.most) + tokens)
    count = heuristic.splits(batch * keys.heads, seen, spec.tiling.resident, plan.target) if packed else 1
    if packed and (count, tokens, size) != (1, 1, d):  # else the rows lie as the result's do
        parts, weights = (plan.empty((count, *x), "float32") for x in (form, form[:-1]))
        launch(spec.in_parts, *inputs, parts, weights)
        merge = Kernel(merge_func, (heads, turns, d, size, dtype, bool(lse), plan.device != CPU))
        plan.launch(merge, parts, weights, destination, *filter(None, [lse]))
    else:
        wide = destination if size == d else plan.packed(destination, (*shape[:-1], size))
        each_row = [lse.view((1, sequences, keys.heads if packed else heads, rows))] if lse else []
        launch(spec, *inputs, wide.view((1, *form)), *each_row)
        if size != d:
            plan.copy(wide.view(shape, wide.strides), destination)
    return (result, lse) if lse else result


def batch_of(x: Array, offsets: Array | None) -> int:
    """Also checks the rank of `x`, and the offsets of a ragged batch."""
    if x.ndim != (3 if offsets else 4):
        layout = "with offsets, (tokens, heads, d)" if offsets else "(batch, tokens, heads, d)"
        raise Error(f"`{x.name}` has shape {x.shape}, but must be {layout}")
    if math.prod(x.shape[:-1]) > _MOST_INDEX:
        raise Error(f"`{x.name}` has shape {x.shape}, which is more than 2³¹ heads in all: split the batch")
    if offsets is None:
        return x.shape[0]
    offsets.require_dtype("int32")
    if offsets.ndim != 1 or offsets.size == 0:
        raise Error(
            f"`{offsets.name}` has shape {offsets.shape}: pass each sequence's first row, then the end"
        )
    return offsets.size - 1


def padded_size(d: int) -> int:
    if not 0 < d <= HEAD_SIZES[-1]:
        raise Error(f"a head has {d} values, but must have from 1 to {HEAD_SIZES[-1]}")
    return next(size for size in HEAD_SIZES if d <= size)


def _in_fp8(plan: Plan, x: Array, scale: Array | None, batch: int) -> tuple[Array, Array | None]:
    """As (sequences, tokens, heads, d), and its scales as (batch, tokens, heads)."""
    x.require_dtype(*FP8, *FLOATS)
    *rows, _ = x.shape
    if x.dtype in FLOATS:
        if scale is not None:
            raise Error(f"`{x.name}` is {x.dtype}, and is quantized here: leave `{scale.name}` out")
        x, scale = _quantize.planner(plan, x, E4M3.dtype, ROW, False, False, False)  # type: ignore[misc]
    x = x.broadcast((1, *x.shape)[-4:])
    if scale is None:
        return x, None
    scale.require_dtype("float32")
    scale, heads = scale if scale.aligned else plan.packed(scale), rows[-1]
    if scale.shape in (tuple(rows), (*rows, 1)) and not (len(rows) == 2 and scale.shape == (batch, heads)):
        scale = scale.view(scale.shape[: len(rows)], scale.strides[: len(rows)])
    elif scale.shape == (batch, heads):
        scale = scale.view((batch, 1, heads), (scale.strides[0], 0, scale.strides[1]))
    elif scale.size == 1:
        scale = scale.view(())
    elif scale.shape not in ((heads,), (batch, 1, heads), (1, 1, heads)):
        raise Error(
            f"`{scale.name}` has shape {scale.shape}: pass one scale, {(heads,)} or {(batch, heads)} for "
            f"heads, or {(*rows, 1)} for tokens"
        )
    return x, scale.broadcast((batch, *rows[-2:]))


def _ones(plan: Plan) -> Array:
    one = plan.empty((1,), "float32", "scale")
    plan.launch(Kernel(fill_func, ("float32", 1, plan.device != CPU)), one)
    return one


@functools.lru_cache(maxsize=64)
def _traced(score: Callable[..., Any]) -> str:
    try:
        return traced(score)
    except Exception as error:  # the caller's own code
        raise Error(
            f"`score` must make a TIR expression of (x, head, position, key), but: {error}"
        ) from error
