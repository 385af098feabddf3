"""Functions whose meaning lies in the order of their loops, or that need restating to be a matmul."""

import numpy as np
from tvm import te, tirx
from tvm.script import tirx as T

from tests.support.spellings import (
    BF16,
    E4M3,
    F32,
    A,
    B,
    C,
    K,
    M,
    N,
    Spelling,
    blocks,
    f32,
    func,
    matmul,
    of_term,
    plain,
    summed,
    tensor,
)

CASES = {}  # each has a matmul that tensor cores can take
LOWER = np.tri(M, N, dtype=bool)


def case(define):
    CASES[define.__name__] = define
    return define


@T.inline
def multiply(a, b, c):
    for i, j, k in T.grid(M, N, K):
        with T.sblock("sum"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = T.Cast(F32, 0)
            c[vi, vj] += T.Cast(F32, a[vi, vk]) * T.Cast(F32, b[vj, vk])


@case
def beta_times_c():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j in T.grid(M, N):
            c[i, j] = c[i, j] * T.float32(2)
            for k in range(K):
                c[i, j] += T.Cast(F32, a[i, k]) * T.Cast(F32, b[j, k])

    return Spelling(main, lambda a, b, c: 2 * c + plain(a, b), epilogues=1)


@case
def masked_in_place():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        multiply(a, b, c)
        for i, j in T.grid(M, N):
            if j > i:
                c[i, j] = T.float32(0)

    return Spelling(main, lambda a, b, _: np.tril(plain(a, b)), epilogues=1)


@case
def a_store_guarded_by_the_sum():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        total = T.alloc_buffer((M, N), F32)
        multiply(a, b, total)
        for i, j in T.grid(M, N):
            if total[i, j] > 0:
                c[i, j] = total[i, j]

    return Spelling(main, lambda a, b, c: np.where(plain(a, b) > 0, plain(a, b), c), epilogues=0)


@case
def a_guard_on_the_whole_sum():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j in T.grid(M + 3, N):
            if i < M and j <= i:
                c[i, j] = T.float32(0)
                for k in range(K):
                    c[i, j] += T.Cast(F32, a[i, k]) * T.Cast(F32, b[j, k])

    return Spelling(main, lambda a, b, c: np.where(LOWER, plain(a, b), c))


@case
def a_predicate_that_is_always_false():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        multiply(a, b, c)
        for i, j in T.grid(M, N):
            with T.sblock("never"):
                T.where(False)
                vi, vj = T.axis.remap("SS", [i, j])
                c[vi, vj] = c[vi, vj] + T.float32(1)

    return Spelling(main, plain)


@case
def an_operand_overwritten_afterwards():
    @T.prim_func(s_tir=True)
    def main(b: B, a: A, c: C):
        total = T.sblock_alloc_buffer((M, N), F32)
        multiply(a, b, total)
        for i, k in T.grid(M, K):
            a[i, k] = T.Cast(E4M3, T.float32(1))
        for i, j in T.grid(M, N):
            c[i, j] = total[i, j] + T.Cast(F32, a[i, 0])

    return Spelling(main, lambda b, a, _: (np.ones_like(a), plain(a, b) + 1), epilogues=0)


@case
def an_output_read_before_the_epilogue_replaces_it():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C, old: T.Buffer((N, M), BF16)):
        total = T.sblock_alloc_buffer((M, N), F32)
        multiply(a, b, total)
        for i, j in T.grid(M, N):
            old[j, i] = T.Cast(BF16, c[i, j])
        for i, j in T.grid(M, N):
            c[i, j] = total[i, j] * T.float32(2)

    return Spelling(main, lambda a, b, c, _: (2 * plain(a, b), c.T), epilogues=0)


@case
def one_accumulator_for_two_sums():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, w: T.Buffer((N, K), E4M3), c: C, d: T.Buffer((M, N), BF16)):
        total = T.sblock_alloc_buffer((M, N), F32)
        multiply(a, b, total)
        for i, j in T.grid(M, N):
            c[i, j] = total[i, j] + T.float32(1)
        multiply(a, w, total)
        for i, j in T.grid(M, N):
            d[i, j] = T.Cast(BF16, total[i, j])

    return Spelling(main, lambda a, b, w, *_: (plain(a, b) + 1, plain(a, w)), epilogues=1)


@case
def a_triangle_of_loops():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j in T.grid(M, N):
            for k in range(i):
                c[i, j] += T.Cast(F32, a[i, k]) * T.Cast(F32, b[j, k])

    return Spelling(main, lambda a, b, c: c + plain(np.tril(a, -1), b))


@case
def flat_buffers():
    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((M * K,), E4M3), b: T.Buffer((K * N,), E4M3), c: T.Buffer((M * N,), F32)):
        for i, j in T.grid(M, N):
            c[i * N + j] = T.float32(0)
            for k in range(K):
                c[i * N + j] += T.Cast(F32, a[i * K + k]) * T.Cast(F32, b[k * N + j])

    return Spelling(main, lambda a, b, _: (a.reshape(M, K) @ b.reshape(K, N)).ravel())


@case
def one_flat_axis_over_a_batch():
    def term(a, b, x, k):
        return f32(a[x // N * K + k]) * f32(b[x // (M * N), x % N, k])

    shapes = (2 * M * K,), (2, N, K)
    return of_term(term, lambda a, b, _: plain(a.reshape(2, M, K), b).ravel(), shapes, out=(2 * M * N,))


@case
def a_causal_term():
    return of_term(
        lambda a, b, i, j, k: tirx.Select(k <= i, f32(a[i, k]) * f32(b[j, k]), 0.0),
        lambda a, b, _: plain(np.tril(a), b),
    )


@case
def a_mask_that_keeps_loads_in_bounds():
    return of_term(
        lambda a, b, i, j, k: tirx.if_then_else(k < K, f32(a[i, k]) * f32(b[j, k]), 0.0),
        depth=K + 40,
        epilogues=0,
    )


@case
def queries_keys_and_values():
    x, *weights = tensor(M, K), tensor(N, K), tensor(8, K), tensor(8, K)
    return Spelling(
        func(x, *weights, *(matmul(x, w) for w in weights)),
        lambda x, *rest: tuple(plain(x, w) for w in rest[:3]),
    )


@case
def an_operand_that_is_also_the_residual():
    a, b = tensor(M, K), tensor(K, K)
    c = matmul(a, b)
    out = te.compute(c.shape, lambda i, j: c[i, j] + f32(a[i, j]))
    return Spelling(func(a, b, out), lambda a, b, _: plain(a, b) + a, epilogues=1)


@case
def a_symbolic_k():
    return of_term(
        lambda a, b, i, j, k: f32(a[i, k]) * f32(b[j, k]), shapes=((M, k := te.var("k")), (N, k)), depth=k
    )


@case
def a_symbolic_k_with_block_scales():
    k = te.var("k", "int64")
    return of_term(
        lambda a, b, s, i, j, k: f32(a[i, k]) * f32(b[j, k]) * s[j, k // 128],
        lambda a, b, s, _: plain(a, b * blocks(s, b.shape, (1, 128))),
        ((M, k), (N, k), (N, 1)),
        depth=k,
    )


@case
def gathered_experts_and_their_scales():
    x, w, s, chosen = (
        tensor(2, M, 256),
        tensor(3, N, 256),
        tensor(3, 2, 2, dtype=F32),
        tensor(2, dtype="uint8"),
    )

    def term(g, i, j, k):
        expert = chosen[g].astype("int32")
        return f32(x[g, i, k]) * f32(w[expert, j, k]) * s[expert, j // 128, k // 128]

    def meaning(x, w, s, chosen, _):
        return plain(x, np.array([w[e] * blocks(s[e], w[e].shape, (128, 128)) for e in chosen.astype(int)]))

    return Spelling(func(x, w, s, chosen, summed((2, M, N), 256, term)), meaning)


@case
def a_padded_and_strided_convolution():
    x, w = tensor(2, 9, 8, 16), tensor(24, 3, 3, 16)
    r, s, c = (te.reduce_axis((0, extent)) for extent in w.shape[1:])

    def pixel(n, p, q, c):
        inside = tirx.all(p >= 1, p < 10, q >= 1, q < 9)
        return tirx.if_then_else(inside, x[n, p - 1, q - 1, c], tirx.const(0, E4M3))

    padded = te.compute((2, 11, 10, 16), pixel)
    out = te.compute(
        (2, 5, 4, 24),
        lambda n, p, q, o: te.sum(f32(padded[n, 2 * p + r, 2 * q + s, c]) * f32(w[o, r, s, c]), [r, s, c]),
    )

    def meaning(x, w, _):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x, [(0,), (1,), (1,), (0,)]), (3, 3), (1, 2)
        )
        return np.einsum("npqcrs,orsc->npqo", windows[:, ::2, ::2], w)

    return Spelling(func(x, w, out), meaning)


@case
def one_row_with_its_loops_the_other_way_round():
    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((1, K), E4M3), b: B, c: T.Buffer((1, N), F32)):
        for j, i in T.grid(N, 1):
            total = T.float32(1)
            for k in range(K):
                total += T.Cast(F32, a[i, k]) * T.Cast(F32, b[j, k])
            c[i, j] = T.max(total, T.float32(0))

    return Spelling(main, lambda a, b, _: np.maximum(plain(a, b) + 1, 0))


@case
def an_amax_down_the_rows_of_the_sums():
    a, b, within = tensor(256, K), tensor(8, K), te.reduce_axis((0, 128))
    c = matmul(a, b)
    flipped = te.compute((8, 256), lambda j, i: c[i, j])
    amax = te.compute((8, 2), lambda j, g: te.max(flipped[j, g * 128 + within], within))
    out = te.compute((8, 256), lambda j, i: flipped[j, i] - amax[j, i // 128])

    def meaning(a, b, _):
        return plain(b, a) - plain(b, a).reshape(8, 2, 128).max(2).repeat(128, 1)

    return Spelling(func(a, b, out), meaning)


@case
def halves_summed_in_half():
    return of_term(lambda a, b, i, j, k: a[i, k] * b[j, k], dtypes=("float16", "float16"))


@case
def gathered_block_scales():
    def meaning(a, b, chosen, s, _):
        return plain(a, b * blocks(s[chosen.astype(int)], b.shape, (1, 128)))

    return of_term(
        lambda a, b, chosen, s, i, j, k: f32(a[i, k]) * f32(b[j, k]) * s[chosen[j].astype("int32"), k // 128],
        meaning,
        ((M, K), (N, K), (N,), (3, 3)),
        (E4M3, E4M3, "uint8"),
    )


@case
def floats_beside_integers():
    a, b, x, w = tensor(M, K), tensor(N, K), tensor(M, K, dtype="int8"), tensor(N, K, dtype="int8")
    return Spelling(
        func(a, b, x, w, matmul(a, b), matmul(x, w)), lambda a, b, x, w, *_: (plain(a, b), plain(x, w))
    )


@case
def a_gate_of_two_inputs():
    a, b = tensor(2, te.var("m"), K), tensor(2, N, K)
    c = summed((*a.shape[:2], N), K, lambda g, i, j, k: f32(a[g, i, k]) * f32(b[g, j, k]))
    out = te.compute(c.shape[1:], lambda i, j: c[0, i, j] * c[1, i, j])
    return Spelling(func(a, b, out), lambda a, b, _: plain(a, b).prod(0))
