"""The small kernels around attention: they lay V out for it, and merge what its splits give."""

# mypy: disable-error-code="no-untyped-def, valid-type, index"

import math
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ...codegen.plain_tiles import launched
from ...hardware.formats import FORMATS
from ...ir import Buffer, Expr, Var, ceil_div, seq, substitute, uses, when
from .addressing import first_unit, held_key, span
from .kernel import LOG2_E
from .spec import UNIT

_THREADS = 128
_RUN = 16  # the keys that `held_key` mixes
_WORD = 4  # bytes
_SPLITS = 16  # that a merge loads at once, so that it waits for memory once


def transpose_func(
    kv_heads: int, d: int, dtype: str, ones: int, ragged: bool, scaled: bool, on_gpu: bool
) -> tirx.PrimFunc:
    """`main(v, [offsets], [scale_k, scale_v], transposed, [token_scales])`, as `Buffers` has them.

    Both forms of V come as words. A thread takes 16 keys of 4 columns, and what no key fills becomes zero.
    """
    sequences, keys, units, ends, batch = sizes("sequences", "keys", "units", "ends", "batch")
    words, runs, one = kv_heads * d // _WORD, UNIT // _RUN, FORMATS[dtype].code(1)
    shape = batch, keys, tirx.const(kv_heads, "int64")
    by_token = [T.Buffer(shape, "float32", strides=sizes(*["stride"] * len(shape))) for _ in "kv"]

    # fmt: off
    @T.prim_func(s_tir=True)
    def main(v: T.Buffer((sequences, keys, words), "uint32"), offsets: T.Buffer((ends,), "int32"),
             scale_k: by_token[0], scale_v: by_token[1],
             transposed: T.Buffer((units, kv_heads * (d + ones), UNIT // _WORD), "uint32"),
             token_scales: T.Buffer((units, kv_heads, 2 * UNIT), "float32")):
        bounds = T.meta_var(lambda b: span(offsets, b, keys) if ragged else (0, keys))
        for x in range(units * runs * words):
            # Two neighbours write one sector of a row, and a warp reads whole sectors too.
            unit, word = T.meta_var((x // (runs * words), x // 2 % words))
            run = T.meta_var(x // (2 * words) % (runs // 2) * 2 + x % 2)
            b: T.int64 = 0 if ragged else unit // ceil_div(keys, UNIT)
            if ragged:
                for later in range(1, ends - 1):
                    if first_unit(later, bounds(later), ragged) <= unit:
                        b = later
            first: T.let = (unit - first_unit(b, bounds(b), ragged)) * UNIT + run * _RUN
            row: T.let = bounds(b)[0] + first
            count: T.let = T.Select(first >= 0, bounds(b)[1] - first, T.int64(0))
            held = T.alloc_buffer((_RUN,), "uint32", scope="local")
            turned = T.alloc_buffer((_WORD,), "uint32", scope="local")
            for j in T.unroll(_RUN):
                key = T.meta_var(T.Cast("int64", held_key(j)))
                held[j] = T.if_then_else(key < count, v[0 if ragged else b, row + key, word], T.uint32(0))
            top = T.meta_var(word * _WORD + word * _WORD // d * ones)
            for c in T.unroll(_WORD):
                for w in T.unroll(_WORD):
                    turned[w] = _bytes_at(held, w * _WORD, c)
                for w in T.vectorized(_WORD):
                    transposed[unit, top + c, run * _WORD + w] = turned[w]
            if word * _WORD % d < ones:
                for c in T.unroll(_WORD):
                    for w in T.vectorized(_WORD):
                        transposed[unit, top + d + c, run * _WORD + w] = T.uint32(one * 0x01010101)
            if scaled:
                for j in range(T.Select(word < kv_heads, T.int64(_RUN), T.int64(0))):
                    at = T.meta_var(2 * (run * _RUN + j))
                    token_scales[unit, word, at] = T.if_then_else(j < count, scale_k[b, row + j, word], 0)
                    token_scales[unit, word, at + 1] = T.if_then_else(j < count, scale_v[b, row + j, word], 0)
    # fmt: on

    return spread(main, on_gpu)


def merge_func(
    heads: int, turns: int, d: int, padded: int, dtype: str, lse: bool, on_gpu: bool
) -> tirx.PrimFunc:
    """`main(parts, part_lse, out, [lse])`: weighs the splits of a packed kernel, in their order."""
    splits, batch, rows, tokens = sizes("splits", "batch", "rows", "tokens")

    # fmt: off
    @T.prim_func(s_tir=True)
    def main(parts: T.Buffer((splits, batch, heads // turns, rows, padded), "float32"),
             part_lse: T.Buffer((splits, batch, heads // turns, rows), "float32"),
             out: T.Buffer((batch, tokens, heads, d), dtype),
             whole_lse: T.Buffer((batch, heads, tokens), "float32")):
        for x in range(batch * tokens * heads * d):
            row, head, c = T.meta_var((x // (heads * d), x // d % heads, x % d))
            b: T.int64 = row // tokens
            token: T.int64 = row - b * tokens
            # Few warps run this, so its time is that of its instructions: one offset serves all loads.
            at: T.int64 = (b * (heads // turns) + head // turns) * rows + token * turns + head % turns
            count = T.meta_var(batch * (heads // turns) * rows)
            weights = T.decl_buffer((splits * count,), "float32", data=part_lse.data)
            values = T.decl_buffer((splits * count, padded), "float32", data=parts.data)
            peak: T.float32 = -3e38  # finite, so that a row that saw no key computes no NaN
            total: T.float32 = 0.0
            value: T.float32 = 0.0
            for run in range(ceil_div(splits, _SPLITS)):
                held = T.alloc_buffer((2, _SPLITS), scope="local")
                left: T.int32 = T.Cast("int32", splits - run * _SPLITS)
                for i in T.unroll(_SPLITS):
                    held[0, i] = weights[at]
                    held[1, i] = values[at, c]
                    at += T.Select(i + 1 < left, count, T.int64(0))
                before: T.float32 = peak
                for i in T.unroll(_SPLITS):
                    held[0, i] = T.Select(i < left, held[0, i], -math.inf)
                    peak = T.max(peak, held[0, i])
                total *= T.exp2((before - peak) * LOG2_E)
                value *= T.exp2((before - peak) * LOG2_E)
                for i in T.unroll(_SPLITS):
                    total += T.exp2((held[0, i] - peak) * LOG2_E)
                    value += T.exp2((held[0, i] - peak) * LOG2_E) * held[1, i]
            out[b, token, head, c] = T.Cast(dtype, T.Select(total == 0, 0.0, value / total))
            if lse:  # noqa: SIM102 (the parser decides this one)
                if c == 0:
                    whole_lse[b, head, token] = peak + T.log(total)
    # fmt: on

    return spread(main, on_gpu)


def fill_func(dtype: str, value: float, on_gpu: bool) -> tirx.PrimFunc:
    (size,) = sizes("size")

    @T.prim_func(s_tir=True)
    def main(array: T.Buffer((size,), dtype)):
        for x in range(size):
            array[x] = tirx.const(value, dtype)

    return spread(main, on_gpu)


def sizes(*names: str) -> list[Any]:
    return [Var(name, "int64") for name in names]


def _bytes_at(words: Buffer, first: Expr, byte: Expr) -> Expr:
    """That byte of each of four words, as one word."""
    shift, mask = byte.astype("uint32") * T.uint32(8), T.uint32(0xFF)
    one, *others = ((words[first + at] >> shift & mask) << T.uint32(8 * at) for at in range(_WORD))
    return sum(others, one)


def spread(func: tirx.PrimFunc, on_gpu: bool) -> tirx.PrimFunc:
    """Gives each turn of its one loop a thread, and drops the parameters that it does not use."""
    loop = func.body
    if on_gpu:
        block, thread = Var("block", "int64"), Var("thread", "int64")
        turn = substitute(
            when(loop.loop_var < loop.extent, loop.body), {loop.loop_var: block * _THREADS + thread}
        )
        threads = launched(seq(turn), thread, tirx.const(_THREADS, "int64"))
        body = launched(threads, block, ceil_div(loop.extent, _THREADS), "block")
    else:
        body = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.PARALLEL, loop.body)
    attributes = {"tirx.is_scheduled": True, "tirx.noalias": True}
    return tirx.PrimFunc([x for x in func.params if uses(body, x)], body, attrs=func.attrs).with_attr(
        attributes
    )
