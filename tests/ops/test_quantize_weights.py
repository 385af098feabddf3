"""`quantize` to NVFP4 and INT4, and to torch's FP4."""

import numpy as np
import pytest

import tvm_fp8
from tests.support.gemm_oracle import E4M3
from tests.support.places import NUMPY, TORCH_CPU, TORCH_GPU, TVM_CPU, TVM_GPU, on_each_device
from tests.support.weights import E2M1, put
from tvm_fp8.legalize import unpack
from tvm_fp8.ops.quantize import _quantize
from tvm_fp8.runtime.arrays import Array, Device

in_each_library = pytest.mark.parametrize("place", [NUMPY, TVM_CPU, TORCH_CPU, TVM_GPU, TORCH_GPU])


def sample(shape):
    """Rows of many sizes, and one of zeros."""
    random = np.random.default_rng(shape)
    x = random.standard_normal(shape) * 10.0 ** random.integers(-7, 2, (shape[0], 1))
    x[1] = 0
    return x.astype("float32")


def block_maxima(x, size):
    return abs(np.pad(x, [(0, 0), (0, -x.shape[1] % size)])).reshape(len(x), -1, size).max(-1)


def spread(scale, size, x):
    return scale.astype("float32").repeat(size, 1)[:, : x.shape[1]]


def same_bits(place, got, expected):
    """Of FP4 or INT4, in the library's own form."""
    if place.library == "tvm" and str(expected.dtype) == E2M1:
        got = unpack(got)
    elif place.library == "torch" and str(expected.dtype) == E2M1:
        assert str(got.dtype) == "torch.float4_e2m1fn_x2"
        got, expected = (
            x.view(pytest.importorskip("torch").uint8).cpu().numpy() for x in (got, put(place, expected))
        )
    else:
        got, expected = place.get(got), place.get(put(place, expected))
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got.view("uint8"), expected.view("uint8"))


@in_each_library
@pytest.mark.parametrize("k", [64, 200])
def test_nvfp4(place, k):
    x = sample((40, k))
    q, (blocks, tensor) = tvm_fp8.quantize(place.put(x), E2M1, block=(1, 16))
    whole, maxima = abs(x).max() / np.float32(6 * 448), block_maxima(x, 16)
    scales = np.where(maxima == 0, 1, (maxima / np.float32(6) / whole).clip(2.0**-9, 448)).astype(E4M3)
    codes = (x / (spread(scales, 16, x) * whole)).clip(-6, 6).astype(E2M1)
    assert place.get(tensor).shape == () and place.get(tensor) == whole
    np.testing.assert_array_equal(place.get(blocks).view("uint8"), scales.view("uint8"))
    same_bits(place, q, codes)
    back = place.get(tvm_fp8.dequantize(q, (blocks, tensor)))
    np.testing.assert_array_equal(back, codes.astype("float32") * spread(scales, 16, x) * whole)


@in_each_library
@pytest.mark.parametrize(
    "size, k, dtype", [(128, 200, "bfloat16"), (64, 256, "float16"), (32, 200, "float32")]
)
def test_int4(place, size, k, dtype):
    x = sample((40, k)).astype(dtype)
    q, scale = tvm_fp8.quantize(place.put(x), "int4", block=(1, size))
    x = x.astype("float32")
    maxima = block_maxima(x, size)
    scales = np.where(maxima == 0, 1, maxima / np.float32(7)).astype("float32")
    codes = np.rint(x / spread(scales, size, x)).astype("int8")
    np.testing.assert_array_equal(place.get(scale), scales)
    same_bits(place, q, codes.astype("int4"))
    back = place.get(tvm_fp8.dequantize(q, scale, out_dtype=dtype))
    np.testing.assert_array_equal(back, (codes * spread(scales, size, x)).astype(dtype))


@on_each_device
@pytest.mark.parametrize("dtype, block", [("int4", (1, 128)), (E2M1, (1, 16))])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_what_is_not_finite_shows_in_the_scales(place, dtype, block, bad):
    x = sample((40, 200))
    x[3, 5] = bad
    back = place.get(tvm_fp8.dequantize(*tvm_fp8.quantize(place.put(x), dtype, block)))
    assert np.isnan(back[3, :16]).all() and np.isnan(back[4]).all() == (dtype == E2M1)


@pytest.mark.parametrize(
    "dtype, block, power_of_two", [(E4M3, (1, 16), False), (E2M1, (1, 64), False), (E2M1, (1, 16), True)]
)
def test_a_block_that_the_format_lacks_is_refused(dtype, block, power_of_two):
    with pytest.raises(tvm_fp8.Error, match=r"blocks of \(1, \d\d\) are for"):
        tvm_fp8.quantize(sample((2, 64)), dtype, block, power_of_two=power_of_two)


@pytest.mark.parametrize("dtype, block, count", [(E2M1, (1, 16), 3), ("int4", (1, 64), 1)])
def test_the_gpus_kernels_assemble(dtype, block, count):
    hopper, x = tvm_fp8.target("sm_90a"), Array("x", "bfloat16", (64, 4096), (4096, 1), Device("cuda"))
    plan, _ = _quantize.plan([x], (dtype, block, False, False, False), hopper)
    assert len(plan.kernels) == count
    assert "ld.global.nc.v4" in [tvm_fp8.assembly(kernel.func(), hopper) for kernel in plan.kernels][-1]
