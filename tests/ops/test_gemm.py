"""`gemm`'s results, element by element, on the CPU and on the GPU."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, integers, poison, problem, product
from tests.support.places import on_each_device
from tvm_fp8 import gemm

pytestmark = on_each_device
ROWS, BLOCKS = ("row", "row"), ("1x128", "128x128")


def check(place, m, n, k, kinds=("none", "none"), dtypes=(E4M3, E4M3), out="float32", lead=(), **options):
    arguments, wide = problem((*lead, m, k), (*lead, n, k), kinds, dtypes)
    expected = product(*wide)
    if "bias" in options:
        expected += options["bias"].astype("float64")[..., None, :]
    assert_equal(place.call(gemm, *arguments, out=poison(expected.shape, out), **options), expected, out)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "kinds",
    [
        ("tensor", "tensor"),
        ("column", "row"),
        ("row", "tensor"),
        ("none", "column"),
        BLOCKS,
        ("1x128", "1x128"),
        ("128x128", "128x128"),
        ("1x128", "row"),
        ("tensor", "128x128"),
    ],
    ids="-".join,
)
def test_each_granularity_of_scale(place, kinds):
    check(place, 131, 264, 400, kinds)


@pytest.mark.parametrize("dtypes", [*itertools.product((E4M3, E5M2), repeat=2)], ids="-".join)
def test_each_pair_of_formats(place, dtypes):
    check(place, 70, 72, 96, dtypes=dtypes, accumulate="fast")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weight_only(place, dtype):
    check(place, 9, 72, 96, ("none", "row"), (dtype, E4M3))


@pytest.mark.parametrize(
    ("out", "bias"), [("bfloat16", "bfloat16"), ("float16", "float16"), (E4M3, "float32"), (E5M2, "bfloat16")]
)
def test_bias_and_one_saturating_rounding(place, out, bias):
    check(place, 70, 80, 512, ROWS, out=out, bias=integers((80,), bias))


def test_the_result_is_bfloat16_unless_asked(place):
    (a, b, *_), wide = problem((5, 32), (8, 32))
    assert_equal(place.call(gemm, a, b), product(*wide), "bfloat16")
    assert_equal(place.call(gemm, a, b, out_dtype=np.float32), product(*wide))


def test_python_numbers_as_scales(place):
    (a, b, *_), wide = problem((5, 32), (8, 32))
    for scale_a, scale_b in ((0.5, 4), (np.float32(8), np.float64(0.25)), (3, 1.0)):
        got = place.call(gemm, a, b, scale_a, scale_b, out_dtype="float32")
        assert_equal(got, product(*wide) * scale_a * scale_b)


@pytest.mark.memcheck
@pytest.mark.parametrize("kinds", [ROWS, BLOCKS], ids="-".join)
def test_a_batch(place, kinds):
    check(place, 37, 136, 272, kinds, lead=(3,), bias=integers((3, 136), "float32"))


def test_a_batch_with_one_scale_a_matrix_and_a_shared_bias(place):
    (a, b, *_), wide = problem((3, 37, 272), (3, 136, 272))
    scale_a, scale_b, bias = (
        np.float32([1, 2, 4]),
        np.float32([[[8]], [[1]], [[0.5]]]),
        integers((136,), "float32"),
    )
    got = place.call(gemm, a, b, scale_a, scale_b, bias=bias, out_dtype="float32")
    assert_equal(got, product(*wide) * scale_a[:, None, None] * scale_b + bias)


@pytest.mark.parametrize("kinds", [ROWS, BLOCKS], ids="-".join)
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (5, 0, 32), (5, 8, 0), (0, 0, 0)])
def test_an_extent_of_zero(place, m, n, k, kinds):
    check(place, m, n, k, kinds, bias=integers((n,), "float32"))


@pytest.mark.memcheck
@settings(max_examples=8)
@given(
    m=st.integers(1, 300),
    n=st.integers(1, 300),
    k=st.integers(1, 600),
    kinds=st.sampled_from([ROWS, BLOCKS]),
    out=st.sampled_from(["float32", "bfloat16"]),
)
def test_ragged_shapes(place, m, n, k, kinds, out):
    check(place, m, n, k, kinds, out=out)


@pytest.mark.parametrize("m", [1, 2, 15, 16, 17, 33, 129, 1000])
def test_rows_on_both_sides_of_a_bucket(place, m):
    check(place, m, 264, 400, BLOCKS)


@pytest.mark.parametrize("m", [16, 200])
def test_precise_sums_of_normal_data_repeat_bit_for_bit(place, m):
    a, b = (np.random.default_rng(rows).standard_normal((rows, 4096)).astype(E4M3) for rows in (m, 256))
    expected, (a, b) = product(a, b), map(place.put, (a, b))
    first, *others = (place.get(gemm(a, b, out_dtype="float32")) for _ in range(100 if m == 16 else 10))
    assert np.linalg.norm(first - expected) <= 2e-4 * np.linalg.norm(expected)
    assert all(np.array_equal(first, other) for other in others)


def test_a_nan_reaches_its_own_row_and_column_only(place):
    a, b = integers((5, 24)), integers((8, 24))
    a[2, 23] = b[7, 0] = np.nan
    assert_equal(place.call(gemm, a, b, out_dtype="float32"), product(a, b))


# What follows has broken other FP8 libraries.


def test_zeros_sum_to_zero(place):
    got = place.call(gemm, np.zeros((8, 64), E4M3), np.ones((24, 64), E4M3), out=poison((8, 24)))
    assert not got.any()


@pytest.mark.parametrize("n", [24, 40, 56])
def test_odd_widths(place, n):
    check(place, 64, n, 64)


@pytest.mark.memcheck
@pytest.mark.parametrize("k", [16, 48])
def test_k_under_one_tile(place, k):
    check(place, 64, 64, k)


def test_an_odd_number_of_k_blocks(place):
    check(place, 128, 7168, 1152, BLOCKS)


@pytest.mark.memcheck
def test_row_scales_are_not_read_past_their_end(place):
    check(place, 160, 256, 256, ROWS)


def test_small_terms_survive_beside_a_large_one(place):
    row = np.ones(4096, E4M3)
    row[0] = 256
    got = place.call(gemm, np.tile(row, (16, 1)), np.tile(row, (256, 1)), out_dtype="float32")
    np.testing.assert_allclose(got, 69631, rtol=0.002)


@pytest.mark.parametrize("order", [1, -1], ids=["s8-u8", "u8-s8"])
def test_mixed_sign_integers(place, order):
    a, b = (np.full((16, 32), -128, "int8"), np.full((16, 32), 255, "uint8"))[::order]
    assert_equal(
        place.call(gemm, a, b, out=poison((16, 16), "int32")), np.full((16, 16), -1_044_480), "int32"
    )


def test_scales_of_one_row_and_one_block(place):
    """Here the shapes of several granularities coincide."""
    (a, b, *_), wide = problem((1, 32), (8, 32))
    for shape_a, shape_b in itertools.product([(), (1,), (1, 1)], repeat=2):
        got = place.call(gemm, a, b, np.full(shape_a, 2, "f"), np.full(shape_b, 4, "f"), out_dtype="float32")
        assert_equal(got, product(*wide) * 8)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("m", [3, 300])
def test_two_16_bit_operands(place, dtype, m):
    check(place, m, 136, 208, ROWS, (dtype, dtype))


ACTIVATIONS = {
    "relu": lambda x: x.clip(min=0),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_comes_after_the_bias_and_before_the_residual(place, name):
    (a, b, *_), wide = problem((150, 96), (136, 96))
    bias, residual = integers((136,), "float32", 1), integers((150, 136), "bfloat16", 2)
    options = {"bias": bias, "activation": name, "residual": residual, "out": poison((150, 136))}
    expected = ACTIVATIONS[name](product(*wide) / 16 + bias) + residual.astype("float64")
    np.testing.assert_allclose(place.call(gemm, a, b, 1 / 16, **options), expected, rtol=2e-6, atol=3e-6)


@pytest.mark.memcheck
@pytest.mark.parametrize(("shape", "kinds"), [((700, 1032), BLOCKS), ((5, 77), ROWS), ((2, 130, 264), ROWS)])
def test_a_residual_is_added_before_the_one_rounding(place, shape, kinds):
    *lead, m, n = shape
    arguments, wide = problem((*lead, m, 256), (*lead, n, 256), kinds)
    residual = integers(shape, "bfloat16", 3)
    got = place.call(gemm, *arguments, residual=residual, out=poison(shape, "bfloat16"))
    assert_equal(got, product(*wide) + residual.astype("float64"), "bfloat16")
