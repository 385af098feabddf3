"""Attention as one TVMScript function: two matmuls, with an online softmax between them.

It is plain loops, which compute the same with or without their marks. docs/attention.md explains those.
"""

# mypy: disable-error-code="no-untyped-def, valid-type, name-defined"
# ruff: noqa: B023

import math
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from ...codegen.tiles import marks
from ...ir import Expr, uses
from .addressing import Addressing, Buffers, held_key
from .spec import AttentionSpec

LOG2_E = math.log2(math.e)
HEADROOM = 8  # probabilities are 2^8 times too large, which keeps the small ones within e4m3's range
LOWEST = -1e30  # finite, so that a row that has seen no key yet computes no NaN


def marked(annotations: dict[str, int]) -> Any:
    return lambda extent: T.serial(extent, annotations=annotations)


def f32(x: Expr) -> Expr:
    return T.Cast("float32", x)


def attention_func(spec: AttentionSpec) -> tirx.PrimFunc:
    """`main` takes those of the `Buffers` that the spec needs, in their order."""
    (GROUPS, ROWS, KEYS, WIDTH, STAGES, SKEW, RESIDENT), D, PIECE = spec.tiling, spec.d, spec.piece
    D_SUMS, SUMS = D + spec.ones, WIDTH + spec.ones  # ones go only with a WIDTH of D
    LAG = int(D > 2 * WIDTH and not spec.token_scales)  # whether a part is added under the next one's MMAs
    tiles = marked({marks.TILE: 1, marks.SNAKE: int(spec.causal)})
    stages = marked({marks.STAGES: STAGES, marks.SKEW: int(SKEW), marks.RESIDENT: RESIDENT})
    x, warpgroups, mma = Buffers.of(spec), marked({marks.WARPGROUP: 1}), marked({marks.MMA: 1})

    # fmt: off
    @T.prim_func(s_tir=True)
    def main(Q: x.q, K: x.k, V: x.v, query_starts: x.query_starts, key_bounds: x.key_bounds,
             page_table: x.page_table, scale_q: x.scale_q, scale_k: x.scale_k, scale_v: x.scale_v,
             token_scales: x.token_scales, sinks: x.sinks, out: x.out, lse: x.lse):
        T.func_attr({"tirx.is_scheduled": True, "tirx.noalias": True})
        at = T.meta_var(Addressing(spec, Buffers(Q, K, V, query_starts, key_bounds, page_table, scale_q,
                                                 scale_k, scale_v, token_scales, sinks, out, lse)))
        for b in tiles(at.batch):
            for split, tile, head in T.grid(at.splits, at.tiles(b), at.heads):
                top: T.let = at.top(b, tile)
                first: T.let = at.key_tiles(b, split, top)[0]
                steps: T.let = at.key_tiles(b, split, top)[1]
                t = T.meta_var(at.tile(b, split, head, top))
                q = T.alloc_buffer((GROUPS * ROWS, D), Q.dtype, scope="shared.dyn")
                sums = T.alloc_buffer((GROUPS, ROWS, D_SUMS), scope="local")
                peak = T.alloc_buffer((GROUPS, ROWS), scope="local")  # the largest exponent so far
                total = T.alloc_buffer((GROUPS, ROWS), scope="local")  # of the probabilities so far
                scale = T.alloc_buffer((GROUPS, ROWS), scope="local")  # from a product to its score
                rate = T.alloc_buffer((GROUPS, ROWS), scope="local")  # from `s` to a power of two
                unit = T.alloc_buffer((GROUPS, ROWS), scope="local")  # what 2^8 in `p` stands for
                for i, c in T.grid(GROUPS * ROWS, D):
                    q[i, c] = t.query(i, c)
                for w in warpgroups(GROUPS):
                    for i in range(ROWS):
                        scale[w, i] = t.scale(w * ROWS + i)
                    for i in range(ROWS):  # unless the scores get it first, the scale costs no instruction
                        rate[w, i] = LOG2_E * (1 if spec.changes_scores else scale[w, i])
                    for i in range(ROWS):
                        peak[w, i] = T.max(t.sink(w * ROWS + i) * LOG2_E, LOWEST)
                    for i in range(ROWS):
                        total[w, i] = T.exp2(t.sink(w * ROWS + i) * LOG2_E - peak[w, i] + HEADROOM)
                    for i in range(ROWS):
                        unit[w, i] = 0.0 if spec.token_scales else 2.0**HEADROOM
                    for left in T.unroll(D // WIDTH):
                        for i, c in T.grid(ROWS, SUMS):
                            sums[w, i, left * WIDTH + c] = 0.0

                for step in stages(steps):
                    key = T.meta_var((first + step) * KEYS)
                    k = T.alloc_buffer((KEYS, D), K.dtype, scope="shared.dyn")
                    v = T.alloc_buffer((D_SUMS, KEYS), V.dtype, scope="shared.dyn")
                    scales = T.alloc_buffer((KEYS // PIECE, 2 * PIECE), scope="shared.dyn")
                    for piece, j, c in T.grid(KEYS // PIECE, PIECE, D):  # a piece lies within one page
                        k[piece * PIECE + j, c] = t.key(key + piece * PIECE, j, c)
                    for piece, c, j in T.grid(KEYS // PIECE, D_SUMS, PIECE):
                        v[c, piece * PIECE + j] = t.value(key + piece * PIECE, j, c)
                    if spec.token_scales:
                        for piece, j in T.grid(KEYS // PIECE, 2 * PIECE):
                            scales[piece, j] = t.token_scale(key + piece * PIECE, j)

                    for w in warpgroups(GROUPS):
                        s = T.alloc_buffer((ROWS, KEYS), scope="local")
                        edge = T.alloc_buffer((ROWS,), "int32", scope="local")
                        for i, j in T.grid(ROWS, KEYS):
                            s[i, j] = 0.0
                        for i in mma(ROWS):
                            for j, c in T.grid(KEYS, D):
                                s[i, j] += f32(q[w * ROWS + i, c]) * f32(k[j, c])
                        if spec.changes_scores:
                            for i, j in T.grid(ROWS, KEYS):
                                score = T.meta_var(s[i, j] * scale[w, i] * t.of_token(scales, j, 0))
                                s[i, j] = t.score(score, w * ROWS + i, key + j)
                        elif spec.token_scales:
                            for i, j in T.grid(ROWS, KEYS):
                                s[i, j] *= t.of_token(scales, j, 0)

                        @T.inline
                        def mask(values, hidden):
                            if t.end(w * ROWS) < key + KEYS:  # few steps need one
                                for i in range(ROWS):
                                    edge[i] = t.end(w * ROWS + i) - key
                                for i, j in T.grid(ROWS, KEYS):
                                    values[i, j] = T.Select(j < edge[i], values[i, j], hidden)
                            if t.begins_after(w * ROWS + ROWS - 1, key):
                                for i in range(ROWS):
                                    edge[i] = t.begin(w * ROWS + i) - key
                                for i, j in T.grid(ROWS, KEYS):
                                    values[i, j] = T.Select(j < edge[i], hidden, values[i, j])

                        mask(s, -math.inf)
                        most = T.alloc_buffer((ROWS,), scope="local")
                        shrink = T.alloc_buffer((ROWS,), scope="local")  # what came before, by this
                        for i in range(ROWS):
                            most[i] = -math.inf
                        for i, j in T.grid(ROWS, KEYS):
                            most[i] = T.max(most[i], s[i, j])
                        for i in range(ROWS):
                            most[i] = T.max(most[i] * rate[w, i], peak[w, i])
                        for i in range(ROWS):
                            shrink[i] = T.exp2(peak[w, i] - most[i])
                        for i in range(ROWS):
                            peak[w, i] = most[i]
                        for i in range(ROWS):
                            most[i] = HEADROOM - most[i]
                        e = T.alloc_buffer((ROWS, KEYS), scope="local")  # a skew lets no MMA run beside it
                        for i, j in T.grid(ROWS, KEYS):
                            e[i, j] = s[i, j] * rate[w, i] + most[i]
                        for i, j in T.grid(ROWS, KEYS):
                            e[i, j] = T.exp2(e[i, j])
                        for i in range(ROWS):
                            total[w, i] *= shrink[i]
                        if spec.ones == 0:
                            for i, j in T.grid(ROWS, KEYS):
                                total[w, i] += e[i, j]
                        if spec.token_scales:  # V's go into the probabilities, which are then scaled anew
                            for i, j in T.grid(ROWS, KEYS):
                                e[i, j] *= t.of_token(scales, j, 1)
                            mask(e, 0.0)  # a hidden key's scale may be NaN
                            for i in range(ROWS):
                                shrink[i] *= unit[w, i]
                            for i in range(ROWS):
                                unit[w, i] = T.max(shrink[i], -1 / LOWEST)
                            for i, j in T.grid(ROWS, KEYS):
                                unit[w, i] = T.max(unit[w, i], T.fabs(e[i, j]))
                            for i in range(ROWS):  # a division would branch
                                most[i] = 2**HEADROOM * T.rsqrt(unit[w, i]) * T.rsqrt(unit[w, i])
                            for i in range(ROWS):
                                shrink[i] *= most[i] / 2**HEADROOM
                            for i, j in T.grid(ROWS, KEYS):
                                e[i, j] *= most[i]

                        p = T.alloc_buffer((ROWS, KEYS), "float8_e4m3fn", scope="local")
                        part = T.alloc_buffer((1 + LAG, ROWS, SUMS), scope="local")
                        for i, j in T.grid(ROWS, KEYS):
                            p[i, j] = T.Cast(p.dtype, e[i, held_key(j)])

                        @T.inline
                        def multiply(n):  # afresh: tensor cores would cut a long sum short
                            for i, c in T.grid(ROWS, SUMS):
                                part[n % (1 + LAG), i, c] = 0.0
                            for i in mma(ROWS):
                                for c, j in T.grid(SUMS, KEYS):
                                    part[n % (1 + LAG), i, c] += f32(p[i, j]) * f32(v[n * WIDTH + c, j])

                        @T.inline
                        def add(n):
                            for i, c in T.grid(ROWS, SUMS):
                                old = T.meta_var(sums[w, i, n * WIDTH + c])
                                sums[w, i, n * WIDTH + c] = old * shrink[i] + part[n % (1 + LAG), i, c]

                        if LAG > 0:
                            multiply(0)
                        for n in T.unroll(D // WIDTH - LAG):
                            multiply(n + LAG)
                            add(n)
                        if LAG > 0:
                            add(D // WIDTH - 1)

                for w in warpgroups(GROUPS):
                    if spec.ones > 0:
                        for i, c in T.grid(ROWS, spec.ones):
                            total[w, i] += sums[w, i, D + c] * (1 / spec.ones)
                    for i in range(ROWS):
                        whole = T.meta_var(t.value_scale() * (unit[w, i] / 2**HEADROOM))
                        scale[w, i] = T.Select(total[w, i] == 0, 0.0, whole / total[w, i])
                    for left in T.unroll(D // WIDTH):
                        for i, c in T.grid(ROWS, WIDTH):
                            if t.has(w * ROWS + i):
                                result = T.meta_var(sums[w, i, left * WIDTH + c] * scale[w, i])
                                out[t.output(w * ROWS + i, left * WIDTH + c)] = T.Cast(out.dtype, result)
                    if spec.lse:
                        for i in range(ROWS):
                            if t.has(w * ROWS + i):
                                exponent = T.meta_var(peak[w, i] + T.log2(total[w, i]) - HEADROOM)
                                lse[split, t.sequence, head, t.row(w * ROWS + i)] = exponent / LOG2_E
    # fmt: on

    needed = [param for param in main.params if uses(main.body, param)]
    return tirx.PrimFunc(needed, main.body, main.ret_type, main.attrs)
