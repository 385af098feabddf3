"""Matmuls whose weight is decoded, as `gemm` defines them and as users write them, with float64 results."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

import tvm_fp8
from tests.support.gemm_oracle import E4M3, integers, poison, product, scales, widened
from tests.support.tile_cases import stored
from tests.support.weights import E2M1, E8M0, weight
from tvm_fp8.kernels.gemm import GemmSpec, gemm_func
from tvm_fp8.ops.operands import padded_k
from tvm_fp8.schedule import TileConfig

BF16 = "bfloat16"
SMALL = TileConfig(n=16, stages=2, swap=True)
NF4 = np.array([-8, -5.5, -4, -3, -2, -1.5, -0.5, 0, 0.5, 1, 2, 2.5, 3.5, 4.5, 6, 8], "float32")  # any table


class Case(NamedTuple):
    func: Any
    inputs: list
    expected: np.ndarray
    out_dtype: str = "float32"


def packed(name, m=20, n=136, k=384, a_dtype=BF16, scale_a="none", out_dtype="float32", groups=0, **fields):
    arrays, values = weight(name, (*([groups] if groups else []), n, k))
    w = tvm_fp8.pack_weight(*arrays, activations=a_dtype)
    *parts, coarse = w.arrays
    a, scale = integers((m, k), a_dtype), scales(scale_a, (m, k))
    kind = "none" if coarse is None else "tensor" if coarse.size == 1 else "row"
    spec = GemmSpec(
        n, padded_k(k), a_dtype, a_dtype, out_dtype, scale_a, kind, expected_rows=m, weight=w.spec, **fields
    )
    inputs = [
        a,
        *parts,
        None if scale is None else stored(scale_a, scale),
        None if coarse is None else coarse.ravel(),
    ]
    expected = product(widened(a, scale_a, scale), values)
    if groups:
        spec, ends = replace(spec, grouping="contiguous", groups=groups), np.arange(groups + 1) ** 2 * 2
        inputs.append(ends.astype("int32"))
        rows = np.arange(m)[:, None]
        expected = np.select([(x <= rows) & (rows < y) for x, y in pairwise(ends)], [*expected], np.nan)
    return Case(gemm_func(spec), [x for x in inputs if x is not None], expected, out_dtype)


def gated(name, m=21, k=384, **options):
    """SwiGLU and its quantizer follow. Gives the case, the poisoned results, and what checks them."""
    case = packed(name, m, 512, k, out_dtype=E4M3, swiglu=True, **options)
    gate, up = np.split(case.expected, 2, axis=1)
    expected = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up

    def check(q, scales):
        scale = scales.T[:m].repeat(128, 1)
        assert np.isnan(scales[:, m:]).all()
        np.testing.assert_allclose(scale[:, ::128], abs(expected).reshape(m, 2, 128).max(-1) / 448, rtol=1e-4)
        np.testing.assert_allclose(q.astype("float64"), expected / scale, rtol=0.063, atol=2**-9)

    return case, [poison((m, 256), E4M3), poison((2, m + -m % 4))], check


def written(arrays, decode, values, m=20, dtype=BF16, weight_first=False):
    """`decode(*tensors, row, k)` is the weight, in a stage of its own."""
    (n, depth), a = values.shape, integers((m, values.shape[1]), dtype)
    x, *tensors = (te.placeholder(y.shape, str(y.dtype), f"x{at}") for at, y in enumerate((a, *arrays)))
    w = te.compute((n, depth), lambda j, k: decode(*tensors, j, k), "weight") if decode else tensors[0]
    first, second, k = *((w, x) if weight_first else (x, w)), te.reduce_axis((0, depth), "k")
    out = te.compute(
        (first.shape[0], second.shape[0]),
        lambda i, j: te.sum(first[i, k].astype("float32") * second[j, k].astype("float32"), k),
        "out",
    )
    expected = product(values, a) if weight_first else product(a, values)
    return Case(te.create_prim_func([x, *tensors, out]), [a, *arrays], expected)


def nibbles(n, k):
    """(4-bit codes, their uint32 words with the first code lowest)"""
    codes = np.random.default_rng([n, k]).integers(0, 16, (n, k), "uint8")
    return codes, (codes[:, ::2] | codes[:, 1::2] << 4).view("uint32")


def by_table(n=136, k=320, **options):
    (codes, words), scale = nibbles(n, k), scales("1x128", (n, 2 * k))

    def decode(words, scale, table, j, k):
        code = words[j, k // 8] >> (k % 8 * 4).astype("uint32") & tirx.const(15, "uint32")
        return (table[code] * scale[j, k // 64]).astype(BF16)

    return written([words, scale, NF4], decode, NF4[codes] * scale.repeat(64, 1), **options)


def gptq(n=136, k=256):
    """Signed words that run down K, with zero points in words that run along N."""
    (codes, words), (zeros, zero_words) = nibbles(n, k), nibbles(k // 128, n)
    scale = scales("1x128", (n, k)).T.astype("float16")

    def decode(words, zeros, scale, j, k):
        code, zero = words[k // 8, j] >> k % 8 * 4 & 15, zeros[k // 128, j // 8] >> j % 8 * 4 & 15
        return (code - zero).astype("float16") * scale[k // 128, j]

    values = (codes - zeros.T.repeat(128, 1).astype("float64")) * scale.T.repeat(128, 1)
    return written([words.T.view("int32"), zero_words.view("int32"), scale], decode, values, dtype="float16")


def mxfp4(n=256, k=256):
    (q, scale, _), values = weight("mxfp4", (n, k))
    assert (q.dtype, scale.dtype) == (E2M1, E8M0)

    def decode(q, scale, j, k):
        return (q[j, k].astype("float32") * scale[j, k // 32].astype("float32")).astype(BF16)

    return written([q, scale], decode, values)


def plain(dtype, m=72, n=136, k=272):
    q = integers((n, k), dtype)
    return written([q], None, q, m=m)


# name -> (what makes the case, its config)
CASES = {
    "mxfp4": (lambda: packed("mxfp4", k=336), SMALL),
    "nvfp4_multicast": (lambda: packed("nvfp4"), replace(SMALL, cluster=2, across=True)),
    "fp8_stored_by_tma": (
        lambda: packed("fp8", m=40, out_dtype=BF16),
        replace(SMALL, n=32, m_repeats=2, warpgroups=1, transpose_stores=True),
    ),
    "int4_split_k": (
        lambda: packed("int4", m=3, k=640),
        replace(SMALL, n=8, warpgroups=1, split_k=2, prefetch=2),
    ),
    "decoded_ahead": (lambda: packed("nvfp4", k=896), replace(SMALL, stages=4)),
    "resident_and_padded": (
        lambda: packed("int4", m=3, k=1408),
        replace(SMALL, n=8, warpgroups=1, stages=4, split_k=3, resident=3),
    ),
    "zeros_in_groups": (lambda: packed("uint4_zeros", a_dtype="float16", groups=3), SMALL),
    "mxfp4_by_fp8": (lambda: packed("mxfp4", a_dtype=E4M3, scale_a="1x128"), replace(SMALL, cluster=2)),
    "int4_by_fp8": (lambda: packed("int4_64", a_dtype=E4M3, scale_a="row"), SMALL),
    "smaller_than_a_tile": (lambda: packed("nvfp4", m=3, n=33, k=48), SMALL),
    "plain_and_smaller": (lambda: plain(E4M3, n=5, k=48), SMALL),
    "table": (by_table, SMALL),
    "table_on_the_left": (lambda: by_table(weight_first=True), replace(SMALL, swap=False)),
    "gptq": (gptq, SMALL),
    "tvms_fp4": (mxfp4, SMALL),
    "plain_fp8": (lambda: plain(E4M3), replace(SMALL, n=40)),
    "plain_int8": (lambda: plain("int8"), replace(SMALL, n=40)),
}
GATED = {
    "nvfp4": (lambda: gated("nvfp4", k=896), replace(SMALL, stages=4)),
    "split_k": (lambda: gated("int4", k=640), replace(SMALL, split_k=2)),
    "by_fp8": (lambda: gated("mxfp4", m=70, a_dtype=E4M3, scale_a="row"), replace(SMALL, n=40, cluster=2)),
    "one_warpgroup": (
        lambda: gated("uint4_zeros"),
        replace(SMALL, n=8, warpgroups=1, m_repeats=2, split_k=3),
    ),
}
