"""Ways in which people write a narrow matmul, each with its meaning in NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_fp8
from tests.support.gemm_oracle import integers, rounded

E4M3, E5M2, F32, BF16 = "float8_e4m3fn", "float8_e5m2", "float32", "bfloat16"
M, N, K = 37, 136, 272
KB = -(-K // 128)
SYMBOLIC = 21  # what a symbolic extent is at run time


@dataclass(frozen=True)
class Spelling:
    func: tirx.PrimFunc
    meaning: Any  # from the arguments before the call, in float64, to the last one or ones
    scale_block: int | None = None
    epilogues: int | None = None  # the stages that are fused after the sum

    def check(self, target="llvm"):
        """Narrow inputs are small integers and the others powers of two, so every result is exact."""
        arrays = [_input(buffer, seed) for seed, buffer in enumerate(self.func.params)]
        wanted = self.meaning(*(x.astype("float64") for x in arrays))
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        tensors = [tvm.runtime.tensor(x, tvm.device("cpu" if target == "llvm" else "cuda")) for x in arrays]
        tvm_fp8.compile(self.func, target)[self.func.attrs["global_symbol"]](*tensors)
        for tensor, exact in zip(tensors[-len(wanted) :], wanted, strict=True):
            expected = rounded(exact, str(tensor.dtype)).astype("float64")
            np.testing.assert_array_equal(tensor.numpy().astype("float64"), expected, strict=True)


def _input(buffer, seed):
    shape = tuple(int(x) if isinstance(x, tirx.IntImm) else SYMBOLIC for x in buffer.shape)
    dtype = str(buffer.dtype)
    if "8" in dtype and "e8m0" not in dtype:
        return integers(shape, dtype, seed)
    return np.asarray(2.0 ** np.random.default_rng(seed).integers(-2, 2, shape)).astype(dtype)


def f32(x):
    return x.astype(F32)


def tensor(*shape, dtype=E4M3):
    return te.placeholder(shape, dtype)


def summed(shape, depth, term, name="compute"):
    """`out[...] = sum over k of term(..., k)`."""
    k = te.reduce_axis((0, depth))
    return te.compute(shape, lambda *at: te.sum(term(*at, k), k), name)


def matmul(a, b, name="compute"):
    return summed((a.shape[0], b.shape[0]), a.shape[1], lambda i, j, k: f32(a[i, k]) * f32(b[j, k]), name)


def func(*tensors):
    return te.create_prim_func(list(tensors))


def plain(a, b, *_):
    return a @ b.swapaxes(-1, -2)


def blocks(scale, shape, block):
    return scale.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]


SPELLINGS = {}


def spelling(define):
    SPELLINGS[define.__name__] = define
    return define


def of_term(term, meaning=plain, shapes=((M, K), (N, K)), dtypes=(E4M3, E4M3), out=(M, N), depth=K, **facts):
    """One sum. Inputs beyond `dtypes` are float32."""
    inputs = [tensor(*x, dtype=(*dtypes, *[F32] * 9)[at]) for at, x in enumerate(shapes)]
    return Spelling(func(*inputs, summed(out, depth, lambda *at: term(*inputs, *at))), meaning, **facts)


def _product(a, b, i, j, k):
    return f32(a[i, k]) * f32(b[j, k])


def _block_scaled(a_block, b_block, depth=K, m=M, dtype=F32):
    def term(a, b, sa, sb, i, j, k):
        x = f32(a[i, k]) * f32(sa[i // a_block[0], k // a_block[1]])
        return x * (f32(b[j, k]) * f32(sb[j // b_block[0], k // b_block[1]]))

    def meaning(a, b, sa, sb, _):
        return plain(a * blocks(sa, a.shape, a_block), b * blocks(sb, b.shape, b_block))

    sides = ((m, a_block), (N, b_block))
    scales = [(rows if x[0] == 1 else -(-rows // x[0]), -(-depth // x[1])) for rows, x in sides]
    size = min(a_block[1], b_block[1], 128)
    shapes, dtypes = ((m, depth), (N, depth), *scales), (E4M3, E4M3, dtype, dtype)
    return of_term(term, meaning, shapes, dtypes, (m, N), depth, scale_block=size if depth > size else None)


SPELLINGS |= {
    "casts_through_halves": lambda: of_term(
        lambda a, b, i, j, k: f32(a[i, k].astype("float16")) * f32(b[j, k].astype(BF16))
    ),
    "weight_first": lambda: of_term(lambda a, b, i, j, k: f32(b[j, k]) * f32(a[i, k])),
    "product_in_half": lambda: of_term(
        lambda a, b, i, j, k: f32(b[j, k].astype("float16") * a[i, k].astype("float16"))
    ),
    "bfloat16_sum": lambda: of_term(lambda a, b, i, j, k: a[i, k].astype(BF16) * b[j, k].astype(BF16)),
    "half_activations": lambda: of_term(
        lambda a, b, i, j, k: a[i, k] * b[j, k].astype("float16"), dtypes=("float16", E5M2)
    ),
    "integers_in_float": lambda: of_term(_product, dtypes=("int8", "uint8")),
    "integers_in_float_any_depth": lambda: of_term(
        _product, shapes=((M, k := te.var("k")), (N, k)), dtypes=("int8", "int8"), depth=k, scale_block=128
    ),
    "scales_inside": lambda: of_term(
        lambda a, b, sa, sb, i, j, k: sb[j] * f32(b[j, k]) * 0.5 * (f32(a[i, k]) / sa[()]),
        lambda a, b, sa, sb, _: plain(a, b) * sb / sa / 2,
        ((M, K), (N, K), (), (N,)),
        epilogues=1,
    ),
    "scales_1x128_by_128x128": lambda: _block_scaled((1, 128), (128, 128)),
    "scales_1x128_symbolic_m": lambda: _block_scaled((1, 128), (1, 128), 256, te.var("m", "int64")),
    "scales_of_256": lambda: _block_scaled((1, 256), (64, 256)),
    "scales_of_32": lambda: _block_scaled((1, 32), (1, 32), 96, dtype="float8_e8m0fnu"),
    "scales_of_64_and_128": lambda: _block_scaled((1, 64), (128, 128)),
    "one_block_of_scales": lambda: _block_scaled((1, 128), (128, 128), 112),
    "block_scales_on_one_side": lambda: of_term(
        lambda a, b, sa, sb, i, j, k: _product(a, b, i, j, k) * sa[i] * sb[k >> 7, j],
        lambda a, b, sa, sb, _: plain(a * sa[:, None], b * blocks(sb.T, b.shape, (1, 128))),
        ((M, K), (N, K), (M,), (KB, N)),
        scale_block=128,
    ),
    "shared_weight": lambda: of_term(
        lambda a, b, g, i, j, k: f32(a[g, i, k]) * f32(b[j, k]), shapes=((3, M, K), (N, K)), out=(3, M, N)
    ),
    "shared_weight_one_token": lambda: of_term(
        lambda a, b, g, i, j, k: f32(a[g, i, k]) * f32(b[j, k]), shapes=((M, 1, K), (N, K)), out=(M, 1, N)
    ),
    "heads_between_rows_and_columns": lambda: of_term(
        lambda a, b, i, h, j, k: f32(a[i, h, k]) * f32(b[h, j, k]),
        lambda a, b, _: np.einsum("ihk,hjk->ihj", a, b),
        ((M, 2, K), (2, N, K)),
        out=(M, 2, N),
    ),
    "constant_indices": lambda: of_term(
        lambda a, b, i, j, k: f32(a[0, k]) * f32(b[2, j, k]),
        lambda a, b, _: plain(a, b[2]),
        ((1, K), (3, N, K)),
        out=(1, N),
    ),
    "matrix_by_vector": lambda: of_term(
        lambda a, b, j, k: f32(a[k]) * f32(b[j, k]), lambda a, b, _: b @ a, ((K,), (N, K)), out=(N,)
    ),
    "part_of_each_operand": lambda: of_term(
        _product, lambda a, b, _: plain(a[:M, :200], b[:, :200]), ((M + 5, K), (N, K)), depth=200
    ),
    "one_operand_twice": lambda: of_term(
        lambda a, i, j, k: _product(a, a, i, j, k), lambda a, _: a @ a.T, ((M, K),), out=(M, M)
    ),
}


@spelling
def casts_and_transposes_in_producers():
    a, b = tensor(M, K), tensor(K, N, dtype=E5M2)
    wide_a = te.compute((M, K), lambda i, k: f32(a[i, k]))
    half_b = te.compute((K, N), lambda k, j: b[k, j].astype("float16"))
    wide_b = te.compute((N, K), lambda j, k: f32(half_b[k, j]))
    return Spelling(func(a, b, matmul(wide_a, wide_b)), lambda a, b, _: a @ b)


@spelling
def dequantized_then_multiplied():
    a, b, sa, sb, bias = (
        tensor(M, K),
        tensor(N, K),
        *(tensor(*x, dtype=F32) for x in [(M, KB), (2, KB), (N,)]),
    )
    x = te.compute((M, K), lambda i, k: (f32(a[i, k]) * sa[i, k // 128]).astype(BF16))
    w = te.compute((N, K), lambda j, k: (f32(b[j, k]) * sb[j // 128, k // 128]).astype(BF16))
    c = matmul(x, w)
    out = te.compute((M, N), lambda i, j: te.max(c[i, j] + bias[j], 0.0).astype(BF16))

    def meaning(a, b, sa, sb, bias, _):
        product = plain(a * blocks(sa, a.shape, (1, 128)), b * blocks(sb, b.shape, (128, 128)))
        return np.maximum(product + bias, 0)

    return Spelling(func(a, b, sa, sb, bias, out), meaning, 128, epilogues=1)


@spelling
def quantized_on_the_way():
    x, b = tensor(M, K, dtype=F32), tensor(N, K)
    c = summed((M, N), K, lambda i, j, k: f32((x[i, k] * 1.0625).astype(E4M3)) * f32(b[j, k]))
    return Spelling(func(x, b, c), plain)  # the factor is rounded away


def _by_rows_of_128(a, b, sa, _):
    return plain(a * blocks(sa, a.shape, (1, 128)), b)


@spelling
def two_reduction_axes():
    a, b, sa = tensor(M, 256), tensor(N, 2, 128), tensor(M, 2, dtype=F32)
    o, k = te.reduce_axis((0, 2)), te.reduce_axis((0, 128))
    c = te.compute((M, N), lambda i, j: te.sum(f32(a[i, o * 128 + k]) * sa[i, o] * f32(b[j, o, k]), [o, k]))
    return Spelling(func(a, b, sa, c), lambda a, b, sa, c: _by_rows_of_128(a, b.reshape(N, -1), sa, c), 128)


@spelling
def two_stages_with_blocks_last():
    a, b, sa = tensor(M, 256), tensor(N, 256), tensor(M, 2, dtype=F32)
    partial = summed((M, N, 2), 128, lambda i, j, o, k: _product(a, b, i, j, o * 128 + k))
    return Spelling(
        func(a, b, sa, summed((M, N), 2, lambda i, j, o: partial[i, j, o] * sa[i, o])), _by_rows_of_128, 128
    )


A, B, C = T.Buffer((M, K), E4M3), T.Buffer((N, K), E4M3), T.Buffer((M, N), F32)


@spelling
def zeroed_in_a_nest_of_its_own():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j in T.grid(M, N):
            with T.sblock("update"):
                vi, vj = T.axis.remap("SS", [i, j])
                c[vi, vj] = T.float32(0)
        for k, j, i in T.grid(K, N, M):
            with T.sblock("init"):
                vk, vj, vi = T.axis.remap("RSS", [k, j, i])
                c[vi, vj] = T.Cast(F32, b[vj, vk]) * T.Cast(F32, a[vi, vk]) + c[vi, vj]

    return Spelling(main, plain, epilogues=0)


@spelling
def three_blocks_in_one_nest():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, bias: T.Buffer((N,), F32), c: C):
        for i, j in T.grid(M, N):
            with T.sblock("init"):
                vi, vj = T.axis.remap("SS", [i, j])
                c[vi, vj] = bias[vj]
            for k in range(K):
                with T.sblock("update"):
                    vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                    x: T.let = T.Cast(F32, a[vi, vk])
                    c[vi, vj] -= x * T.Cast(F32, b[vj, vk])
            with T.sblock("relu"):
                vi, vj = T.axis.remap("SS", [i, j])
                c[vi, vj] = T.max(c[vi, vj], T.float32(0))

    return Spelling(main, lambda a, b, bias, _: np.maximum(bias - plain(a, b), 0), epilogues=2)


@spelling
def updated_in_place():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j, k in T.grid(M, N, K):
            with T.sblock("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    c[vi, vj] = T.float32(0)
                c[vi, vj] += T.Cast(F32, a[vi, vk]) * T.Cast(F32, b[vj, vk])
        for i, j in T.grid(M, N):
            with T.sblock("double"):
                vi, vj = T.axis.remap("SS", [i, j])
                c[vi, vj] *= T.float32(2)

    return Spelling(main, lambda a, b, _: 2 * plain(a, b), epilogues=1)


@spelling
def added_to_what_is_there():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j, k in T.grid(M, N, K):
            with T.sblock("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                c[vi, vj] += T.Cast(F32, a[vi, vk]) * T.Cast(F32, b[vj, vk])

    return Spelling(main, lambda a, b, c: c + plain(a, b))


@spelling
def symbolic_m_beside_int32_extents():
    m = tirx.Var("m", "int64")

    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((m, K), E4M3), b: T.Buffer((K, N), E4M3), c: T.Buffer((m, N), F32)):
        for i, j, k in T.grid(m, N, K):
            with T.sblock("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    c[vi, vj] = T.float32(0)
                c[vi, vj] += T.Cast(F32, a[vi, vk]) * T.Cast(F32, b[vk, vj])

    return Spelling(main, lambda a, b, _: a @ b)


@spelling
def bare_loops():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: C):
        for i, j, k in T.grid(M, N, K):
            if k == 0:
                c[i, j] = T.float32(0)
            w = T.Cast(F32, b[j, k])
            c[i, j] += T.Cast(F32, a[i, k]) * w

    return Spelling(main, plain, epilogues=0)


@spelling
def bare_loops_with_local_sums():
    @T.prim_func(s_tir=True)
    def main(
        a: T.Buffer((M, 256), E4M3),
        b: T.Buffer((N, 256), E4M3),
        sa: T.Buffer((M, 2), F32),
        c: T.Buffer((M, N), BF16),
    ):
        for i, j in T.grid(M, N):
            total = T.float32(0)
            for block in range(2):
                partial = T.float32(0)
                for k in range(128):
                    partial += T.Cast(F32, a[i, block * 128 + k]) * T.Cast(F32, b[j, block * 128 + k])
                total += partial * sa[i, block]
            c[i, j] = T.Cast(BF16, total)

    return Spelling(main, _by_rows_of_128, 128, epilogues=1)


@spelling
def a_corner_of_the_output():
    @T.prim_func(s_tir=True)
    def main(a: A, b: B, c: T.Buffer((M + 3, N + 8), F32)):
        for i, j, k in T.grid(M, N, K):
            with T.sblock("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    c[vi, vj] = T.float32(0)
                c[vi, vj] += T.Cast(F32, a[vi, vk]) * T.Cast(F32, b[vj, vk])

    def meaning(a, b, c):
        c[:M, :N] = plain(a, b)
        return c

    return Spelling(main, meaning)


@spelling
def two_outputs():
    a, b = tensor(M, K), tensor(N, K)
    c = matmul(a, b)
    doubled = te.compute((M, N), lambda i, j: c[i, j] * 2)
    flipped = te.compute((N, M), lambda j, i: (doubled[i, j] + 1).astype(BF16))
    return Spelling(
        func(a, b, doubled, flipped), lambda a, b, *_: (2 * plain(a, b), 2 * plain(b, a) + 1), epilogues=1
    )


@spelling
def a_epilogue_that_forks_and_joins():
    a, b, residual = tensor(M, K), tensor(N, K), tensor(M, N, dtype=BF16)
    c = matmul(a, b, "relu")
    left = te.compute((M, N), lambda i, j: te.max(c[i, j], 0.0), "matmul")
    right = te.compute((M, N), lambda i, j: c[i, j] + f32(residual[i, j]), "root")
    out = te.compute((N, M), lambda j, i: left[i, j] * right[i, j], "matmul")
    return Spelling(
        func(a, b, residual, out),
        lambda a, b, r, _: (np.maximum(plain(a, b), 0) * (plain(a, b) + r)).T,
        epilogues=3,
    )


@spelling
def consumers_that_are_not_elementwise():
    a, b = tensor(M, K), tensor(N, K)
    c = matmul(a, b)
    sums = summed((M,), N, lambda i, j: c[i, j])
    out = te.compute((M, N), lambda i, j: c[i, N - 1 - j] - sums[i])
    return Spelling(
        func(a, b, out), lambda a, b, _: plain(a, b)[:, ::-1] - plain(a, b).sum(1)[:, None], epilogues=0
    )


@spelling
def scales_found_in_the_same_function():
    x, b, k = tensor(M, K, dtype=F32), tensor(N, K), te.reduce_axis((0, K))
    amax = te.compute((M,), lambda i: te.max(x[i, k], k))
    scale = te.compute((M,), lambda i: amax[i] / 4)
    q = te.compute((M, K), lambda i, k: (x[i, k] / scale[i]).astype(E4M3))
    return Spelling(
        func(x, b, summed((M, N), K, lambda i, j, k: f32(q[i, k]) * scale[i] * f32(b[j, k]))),
        plain,
        epilogues=1,
    )


@spelling
def two_matmuls_in_a_row():
    a, b, w = tensor(M, K), tensor(N, K), tensor(48, N)
    c = matmul(a, b)
    hidden = te.compute((M, N), lambda i, j: te.min(te.max(c[i, j], 0.0), 3.0).astype(E4M3))
    out = summed((M, 48), N, lambda i, j, k: hidden[i, k].astype("float16") * w[j, k].astype("float16"))
    return Spelling(func(a, b, w, out), lambda a, b, w, _: plain(np.clip(plain(a, b), 0, 3), w), epilogues=1)


@spelling
def two_matmuls_into_one_epilogue():
    a, b, w = tensor(M, K), tensor(N, K), tensor(N, K)
    gate, up = matmul(a, b), matmul(a, w)
    out = te.compute((M, N), lambda i, j: gate[i, j] * up[i, j])
    return Spelling(func(a, b, w, out), lambda a, b, w, _: plain(a, b) * plain(a, w), epilogues=0)
