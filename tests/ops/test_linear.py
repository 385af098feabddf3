"""Whole layers as one plan give the bits of the calls that they stand for."""

import ml_dtypes
import numpy as np
import pytest

import tvm_fp8
from tvm_fp8.ops.linear import gated_mlp, linear

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 5, 256), np.float32)
WEIGHT = RNG.standard_normal((256, 256)).astype(ml_dtypes.float8_e4m3fn), RNG.random((2, 2), np.float32)


def product(q, scale_q, weight, scale):
    return tvm_fp8.gemm(q, weight, scale_q, scale, out_dtype="float32").reshape(2, 5, -1)


def test_linear():
    expected = product(*tvm_fp8.quantize(X.reshape(10, -1), block=(1, 128)), *WEIGHT)
    y, *quantized = linear((X, *WEIGHT, None, None, None), ("precise", True))
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(linear((0 * X, *WEIGHT, None, *quantized), ("precise", False)), expected)
    with pytest.raises(tvm_fp8.Error, match="the layer takes"):
        linear((X[..., :8], *WEIGHT, None, None, None), ("precise", False))


def test_gated_mlp():
    down = np.ascontiguousarray(WEIGHT[0][:, :128]), np.ascontiguousarray(WEIGHT[1][:, :1])
    q, scale = tvm_fp8.quantize(X.reshape(10, -1), block=(1, 128))
    expected = product(*tvm_fp8.swiglu_gemm(q, WEIGHT[0], scale, WEIGHT[1]), *down)
    np.testing.assert_array_equal(gated_mlp((X, *WEIGHT, *down, None), ("precise",)), expected)
