"""`swiglu_gemm` against float64."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.gemm_oracle import E4M3, E5M2, assert_equal, integers, problem, product, widened
from tests.support.places import in_each_library, on_each_device
from tvm_fp8 import gemm, swiglu_gemm

BLOCKS = ("1x128", "128x128")


def check(q, scale, wide, dtype):
    gate, up = np.split(product(*wide), 2, axis=1)
    expected = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up
    largest = abs(expected).reshape(len(expected), -1, 128).max(-1)
    info = ml_dtypes.finfo(dtype)
    assert str(q.dtype) == dtype
    np.testing.assert_allclose(scale, largest / float(info.max), rtol=1e-3)
    half_a_step = abs(expected) * float(info.eps) / 2 + scale.repeat(128, 1) * float(info.smallest_subnormal)
    assert (abs(widened(q, "1x128", scale) - expected) <= 1.01 * half_a_step).all()


@pytest.mark.memcheck
@on_each_device
@pytest.mark.parametrize(
    ("m", "kinds", "dtype"), [(1, BLOCKS, E4M3), (301, BLOCKS, E4M3), (70, ("row", "row"), E5M2)]
)
def test_values_and_scales(place, m, kinds, dtype):
    arguments, wide = problem((m, 400), (768, 400), kinds)
    check(*place.call(swiglu_gemm, *arguments, out_dtype=dtype), wide, dtype)


@on_each_device
def test_a_block_of_zeros_has_a_finite_scale(place):
    (a, *others), _ = problem((301, 400), (768, 400), BLOCKS)
    q, scale = place.call(swiglu_gemm, np.zeros_like(a), *others)
    assert not q.astype("float32").any() and np.isfinite(scale).all()


@in_each_library
def test_the_result_feeds_the_next_gemm(place):
    arguments, _ = problem((301, 400), (768, 400), BLOCKS)
    down = integers((8, 384))
    q, scale = swiglu_gemm(*map(place.put, arguments))
    expected = product(widened(place.get(q), "1x128", place.get(scale)), down)
    got = place.get(gemm(q, place.put(down), scale, out_dtype="float32"))
    np.testing.assert_allclose(got, expected, atol=1e-3 * abs(expected).max())


@on_each_device
def test_no_rows(place):
    q, scale = place.call(swiglu_gemm, integers((0, 16)), integers((256, 16)))
    assert_equal(q, np.zeros((0, 128)), E4M3)
    assert scale.shape == (0, 1)
