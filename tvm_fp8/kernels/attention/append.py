"""The kernel that quantizes new keys and values into a cache's pages, and can rotate them on the way."""

# mypy: disable-error-code="no-untyped-def, valid-type, index"
# ruff: noqa: SIM102

import math
from typing import NamedTuple

from tvm import tirx
from tvm.script import tirx as T

from ...codegen.division import SHARED_DIVISOR
from ...hardware.formats import E4M3
from ...ir import Expr, ceil_div
from .addressing import place_of_key, span
from .spec import UNIT
from .values import sizes, spread

_RUN = 8  # on a GPU, the columns that a thread has in each half of a head
_NEIGHBOURS = 8  # tokens, whose threads fill whole warps and write V's bytes to one sector
_WARP = 32
_SMALLEST_SCALE = 2.0**-126
_INFINITY = 0x7F80_0000  # as the bits of a float32


class AppendSpec(NamedTuple):
    kv_heads: int
    d: int
    padded: int
    page_size: int
    dtype: str
    ragged: bool = False
    heads: int = 0  # with any, `new` holds Q, K and V side by side, and `lengths` count its tokens too
    rotary: bool = False  # column c of Q and K turns with column c + d/2
    packed: bool = False  # Q's layout, as in `AttentionSpec`


def append_func(spec: AppendSpec, on_gpu: bool) -> tirx.PrimFunc:
    """`main` takes those of its parameters that the spec needs. A token's head has one scale.

    Where it holds an infinity or a NaN, that scale is NaN and its codes are zeros. An MMA multiplies even the
    values that no query sees by zero, so the cache must never hold a NaN code.
    """
    kv_heads, d, padded, page_size, dtype, ragged, heads, rotary, packed = spec
    sequences, tokens, ends, batch = sizes("sequences", "tokens", "ends", "batch")
    width, slots, units = sizes("width", "slots", "units")
    unit, half, all_heads = math.gcd(page_size, UNIT), ceil_div(d, 2), heads + 2 * kv_heads
    run, steps = (_RUN, T.unroll) if on_gpu else (padded // 2, T.serial)
    lanes, vector = padded // 2 // run, math.gcd(half, d - half, _RUN)
    turns = heads // kv_heads if packed else 1
    given = [T.Buffer((sequences, tokens, x, d), dtype) for x in (all_heads if heads else kv_heads, kv_heads)]
    angles = [T.Buffer((sequences, tokens, half), "float32") for _ in range(2)]
    queries = (sequences, kv_heads, tokens * turns, padded) if packed else (sequences, tokens, heads, padded)

    def column(lane: Expr, at: Expr) -> Expr:
        """Of a thread's value. The threads that have none of the head write its padding."""
        second, j = at // run, lane * run + at % run
        beyond = half + j + second * (padded // 2 - half)
        return tirx.Select(j < half, second * half + j, beyond) if d < padded else second * half + j

    # fmt: off
    @T.prim_func(s_tir=True)
    def main(new: given[0], v: given[1], cos: angles[0], sin: angles[1], offsets: T.Buffer((ends,), "int32"),
             page_table: T.Buffer((batch, width), "int32"), lengths: T.Buffer((batch,), "int32"),
             keys: T.Buffer((slots, kv_heads, padded), E4M3.dtype),
             values: T.Buffer((units, kv_heads, padded, unit), E4M3.dtype),
             token_scales: T.Buffer((units, kv_heads, unit, 2), "float32"),
             q: T.Buffer(queries, E4M3.dtype), scale_q: T.Buffer((sequences, tokens, heads), "float32")):
        for x in range(ceil_div(sequences * tokens, _NEIGHBOURS) * all_heads * _NEIGHBOURS * lanes):
            lane, head = T.meta_var((x % lanes, x // (lanes * _NEIGHBOURS) % all_heads))
            row: T.let = x // (lanes * _NEIGHBOURS * all_heads) * _NEIGHBOURS + x // lanes % _NEIGHBOURS
            s: T.let = T.min(row, sequences * tokens - 1) // tokens  # spare threads only join the shuffles
            i: T.let = T.min(row - s * tokens, tokens - 1)
            is_value, kv_head = T.meta_var((head >= heads + kv_heads, (head - heads) % kv_heads))
            held = T.alloc_buffer((2 * run,), scope="local")
            for piece in steps(2 * run // vector):
                left = T.meta_var(column(lane, piece * vector))
                if left >= d:
                    for c in T.vectorized(vector):
                        held[piece * vector + c] = 0.0
                elif is_value if heads == 0 else False:
                    for c in T.vectorized(vector):
                        held[piece * vector + c] = T.Cast("float32", v[s, i, kv_head, left + c])
                else:
                    for c in T.vectorized(vector):
                        held[piece * vector + c] = T.Cast("float32", new[s, i, head, left + c])
            if rotary:
                turn = T.alloc_buffer((2 * run,), scope="local")
                if not is_value:
                    for piece in steps(run // vector):
                        left = T.meta_var(T.min(lane * run + piece * vector, half - vector))
                        for c in T.vectorized(vector):
                            turn[piece * vector + c] = cos[s, i, left + c]
                        for c in T.vectorized(vector):
                            turn[run + piece * vector + c] = sin[s, i, left + c]
                    for c in steps(run):
                        first: T.let = held[c] * turn[c] - held[run + c] * turn[run + c]
                        held[run + c] = held[run + c] * turn[c] + held[c] * turn[run + c]
                        held[c] = first
            amax: T.int32 = 0
            for c in steps(2 * run):
                amax = T.max(amax, _magnitude(held[c]))
            for bit in T.unroll(lanes.bit_length() - 1):
                partner = T.meta_var(T.Cast("int32", x % _WARP) ^ 1 << bit)
                if on_gpu:
                    other: T.int32 = T.tvm_warp_shuffle(T.uint32(2**_WARP - 1), amax, partner, _WARP, _WARP)
                    amax = T.max(amax, other)
            scale: T.let = _scale(amax)
            codes = T.alloc_buffer((2 * run,), E4M3.dtype, scope="local")
            for piece in steps(2 * run // _RUN):
                for c in T.vectorized(_RUN):
                    quotient = T.meta_var(held[piece * _RUN + c] / scale)
                    codes[piece * _RUN + c] = T.Cast(codes.dtype, T.Select(amax < _INFINITY, quotient, 0.0))

            bounds = T.meta_var(lambda b: span(offsets, b, tokens) if ragged else (b * tokens, tokens))
            b: T.int64 = 0 if ragged else s
            if ragged:
                for later in range(1, batch):
                    if T.Cast("int64", offsets[later]) <= row:
                        b = later
            token: T.let = row - bounds(b)[0]
            start: T.let = T.Cast("int64", lengths[b]) - (tokens if heads > 0 else 0)
            position = T.meta_var(start + token)
            if heads > 0:
                if head < heads and token < tokens:
                    at = T.meta_var((s, head // turns, i * turns + head % turns) if packed else (s, i, head))
                    scale_q[s, i, head] = scale
                    for piece in steps(2 * run // vector):
                        for c in T.vectorized(vector):
                            q[(*at, column(lane, piece * vector) + c)] = codes[piece * vector + c]
            if head >= heads and token >= 0 and token < bounds(b)[1]:
                if start >= 0 and position < width * page_size:
                    page = T.meta_var(T.Cast("int64", page_table[b, position // page_size]))
                    slot: T.let = page * page_size + position % page_size
                    if slot >= 0 and slot < slots:
                        token_scales[slot // unit, kv_head, slot % unit, (head - heads) // kv_heads] = scale
                        if is_value:
                            place: T.let = place_of_key(slot % unit)
                            for c in steps(2 * run):
                                values[slot // unit, kv_head, column(lane, c), place] = codes[c]
                        else:
                            for piece in steps(2 * run // vector):
                                left = T.meta_var(column(lane, piece * vector))
                                for c in T.vectorized(vector):
                                    keys[slot, kv_head, left + c] = codes[piece * vector + c]
    # fmt: on

    return spread(main, on_gpu).with_attr(SHARED_DIVISOR, True)


def _magnitude(x: Expr) -> Expr:
    """An integer that orders magnitudes, with NaN on top."""
    return tirx.reinterpret("int32", x) & 0x7FFF_FFFF


def _scale(amax: Expr) -> Expr:
    scale = tirx.max(tirx.reinterpret("float32", amax) * (1 / E4M3.max), _SMALLEST_SCALE)
    return tirx.Select(amax < _INFINITY, scale, math.nan)
