"""`quantize` and `dequantize`, bit for bit against NumPy and ml_dtypes, on the CPU and the GPU alike."""

import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.places import NUMPY, TVM_CPU, TVM_GPU, in_each_library, on_each_device, with_views
from tvm_fp8 import Error, assembly, dequantize, gemm, quantize, target
from tvm_fp8.legalize import unpack
from tvm_fp8.ops.quantize import _quantize
from tvm_fp8.runtime.arrays import Array, Device, row_major

E4M3, E5M2, E2M1 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
SUB_BYTE = [E2M1, "float6_e2m3fn", "float6_e3m2fn"]
ROW, MX = (1, -1), (1, 32)
BLOCKS = [None, ROW, (1, 128), (128, 128), MX]
each_block = pytest.mark.parametrize("block", BLOCKS, ids=str)


def values(shape, dtype="bfloat16", seed=0):
    """Magnitudes differ from row to row and along each, so that a scale in the wrong place shows."""
    random = np.random.default_rng(seed)
    sizes = 2.0 ** random.uniform(-3, 3, (*shape[:-1], 1)) * 2.0 ** np.sin(np.arange(shape[-1]) / 50)
    return (random.standard_normal(shape) * sizes).astype(dtype)


def spread(scale, shape, block):
    if block in (None, ROW):
        return np.broadcast_to(scale, shape)
    wide = scale.repeat(block[1], -1)[..., : shape[-1]]
    return wide if block[0] == 1 else wide.repeat(block[0], -2)[..., : shape[-2], :]


def largest(sizes, block):
    if block in (None, ROW):
        return sizes.max(block and -1, keepdims=bool(block), initial=0)
    for axis, step in zip((-2, -1), block, strict=True):
        if step > 1:
            sizes = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[axis], step), axis)
    return sizes


@np.errstate(all="ignore")
def oracle(x, dtype=E4M3, block=None, power_of_two=False):
    x, top = x.astype("float32"), np.float32(ml_dtypes.finfo(dtype).max)
    amax = largest(np.where(np.isfinite(x), abs(x), np.float32(np.nan if dtype in SUB_BYTE else 0)), block)
    scale = np.maximum(amax / top, np.float32(2.0**-126))
    if power_of_two or block == MX:
        scale = 2 ** np.ceil(np.log2(scale.astype("float64")))
    scale = np.where(amax == 0, 1, scale).astype("float32")
    quotient = np.clip(x / spread(scale, x.shape, block), -top, top)
    if dtype in SUB_BYTE:
        quotient = np.where(np.isnan(quotient), top, quotient)
    return quotient.astype(dtype), scale.astype("float8_e8m0fnu" if block == MX else "float32")


@np.errstate(all="ignore")
def assert_same(actual, expected):
    """Signs of zero count; NaN's bits do not."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype("float64"), expected.astype("float64")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x) & ~np.isnan(x) for x in (actual, expected)))


def check(place, x, dtype=E4M3, block=None, power_of_two=False, transpose=False):
    q, scale = place.call(quantize, x, dtype, block, power_of_two=power_of_two, transpose=transpose)
    wanted = oracle(x.swapaxes(-1, -2) if transpose else x, dtype, block, power_of_two)
    assert_same(scale, wanted[1])
    assert_same(q, wanted[0])
    return q, scale


def check_both_ways(place, x, dtype=E4M3, block=None, out_dtype="float32", **options):
    q, scale = check(place, x, dtype, block, **options)
    with np.errstate(all="ignore"):
        wanted = (q.astype("float32") * spread(scale.astype("float32"), q.shape, block)).astype(out_dtype)
    assert_same(place.call(dequantize, q, scale, out_dtype=out_dtype), wanted)


@on_each_device
@each_block
@pytest.mark.parametrize("shape", [(259, 256), (2, 3, 130, 131)], ids=str)
def test_round_trip(place, block, shape):
    check_both_ways(place, values(shape), block=block)


@on_each_device
@each_block
def test_transposed(place, block):
    q, _ = check(place, values((2, 272, 150)), block=block, transpose=True)
    assert q.flags.c_contiguous


@on_each_device
@pytest.mark.parametrize(
    ("wide", "narrow", "block"),
    [
        ("float16", E5M2, ROW),
        ("float32", "float8_e4m3fnuz", (128, 128)),
        ("float32", "float8_e5m2fnuz", None),
    ],
)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_dtypes(place, wide, narrow, block, power_of_two):
    check_both_ways(place, values((131, 200), wide), narrow, block, wide, power_of_two=power_of_two)


def with_specials():
    x = values((5, 72))
    x[1, 3], x[2, 40] = np.nan, np.inf  # FP6 and FP4 have neither, so the scale becomes NaN
    return x


@pytest.mark.parametrize("dtype", SUB_BYTE)
def test_mx_formats_under_a_byte(dtype):
    check_both_ways(NUMPY.values[0], with_specials(), dtype, MX)


@pytest.mark.parametrize("place", [TVM_CPU, TVM_GPU])
@pytest.mark.parametrize("dtype", SUB_BYTE)
@pytest.mark.parametrize(("block", "transpose"), [(MX, False), (ROW, True)])
def test_tvm_tensors_pack_them(place, dtype, block, transpose):
    x = with_specials()[:, :68]
    q, scale = quantize(place.put(x.T if transpose else x), dtype, block, transpose=transpose)
    wanted_q, wanted_scale = oracle(x, dtype, block)
    assert_same(unpack(q), wanted_q)
    assert_same(place.get(scale), wanted_scale)
    wanted = wanted_q.astype("float32") * spread(wanted_scale.astype("float32"), x.shape, block)
    assert_same(place.get(dequantize(q, scale)), wanted)


@on_each_device
@pytest.mark.parametrize("columns", [1, 6, 7168, 11008, 32768, 40001])
def test_row_lengths(place, columns):
    check(place, values((3, columns)), block=ROW)


@on_each_device
@each_block
def test_all_zero_block(place, block):
    x = np.zeros((256, 256), "bfloat16")
    x[0, 0], x[200, 200] = 1, -0.0
    q, scale = check(place, x, block=block)
    assert np.isfinite(scale.astype("float32")).all() and np.isfinite(q.astype("float32")).all()
    assert (scale.astype("float32").ravel()[1:] == 1).all()


@on_each_device
@each_block
def test_infinities_and_nan_set_no_scale(place, block):
    x = values((256, 256))
    x[0, :3] = 0
    x[130] = 0
    clean = place.call(quantize, x, E4M3, block)[1]
    x[0, :3] = np.inf, -np.inf, np.nan
    x[130] = np.nan
    q, scale = check(place, x, block=block)
    assert_same(scale, clean)
    assert_same(q[0, :3], np.array([448, -448, np.nan], E4M3))


@on_each_device
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_quotients_near_ties_at_every_exponent(place, dtype):
    """A product with the rounded reciprocal gets thousands of these wrong."""
    random, top = np.random.default_rng(0), float(ml_dtypes.finfo(dtype).max)
    grid = np.arange(128, dtype="uint8").view(dtype).astype("float64")
    ties = ((grid[1:] + grid[:-1]) / 2)[grid[1:] <= top]
    maxima = (2 ** random.uniform(-149, 127.9, (4096, 1))).astype("float32")
    x = (random.choice(ties, (4096, 128)) * (maxima / np.float32(top))).astype("float32")
    x = (x.view("int32") + random.integers(0, 2, x.shape, "int32")).view("float32")
    x[:, :1] = maxima
    check(place, x * random.choice(np.float32([-1, 1]), x.shape), dtype, (1, 128))


@on_each_device
@pytest.mark.parametrize("wide", ["bfloat16", "float16"])
def test_every_half(place, wide):
    every = np.arange(2**16, dtype="uint16").view(wide).reshape(-1, 256)
    check(place, every, block=(1, 128))


@on_each_device
@pytest.mark.parametrize(
    ("shape", "block", "scale_shape"),
    [
        ((0, 256), (1, 128), (0, 2)),
        ((0, 256), ROW, (0, 1)),
        ((0, 3, 256), (128, 128), (0, 1, 2)),
        ((3, 0), (1, 128), (3, 0)),
        ((3, 0), ROW, (3, 1)),
        ((3, 0), None, ()),
    ],
)
def test_empty(place, shape, block, scale_shape):
    q, scale = place.call(quantize, np.zeros(shape, "bfloat16"), E4M3, block)
    assert (q.shape, scale.shape) == (shape, scale_shape) and (scale == 1).all()
    assert place.call(dequantize, q, scale).shape == shape


@on_each_device
def test_vectors_and_scalars(place):
    check_both_ways(place, np.array(3, "float32"))
    for block in (None, ROW, (1, 128)):
        check_both_ways(place, values((256,)), block=block)


@settings(max_examples=12)
@given(
    shape=st.lists(st.integers(1, 3), max_size=2).flatmap(
        lambda lead: st.tuples(*map(st.just, lead), st.integers(1, 300), st.integers(1, 700))
    ),
    block=st.sampled_from(BLOCKS),
    wide=st.sampled_from(["bfloat16", "float16", "float32"]),
    transpose=st.booleans(),
)
@on_each_device
def test_any_shape(place, shape, block, wide, transpose):
    check(place, values(shape, wide), block=block, transpose=transpose)


@in_each_library
def test_many_batch_axes(place):
    check(place, values((2, 3, 130, 131)), block=(1, 128))


@in_each_library
def test_results_feed_gemm(place):
    a, b = values((37, 256)), values((259, 256), seed=1)
    qa, scale_a = quantize(place.put(a), block=(1, 128))
    qb, scale_b = quantize(place.put(b), block=(128, 128))
    wide_a, wide_b = (
        place.get(dequantize(*pair)).astype("float64") for pair in ((qa, scale_a), (qb, scale_b))
    )
    out = place.get(gemm(qa, qb, scale_a, scale_b, out_dtype="float32"))
    assert (abs(out - wide_a @ wide_b.T) <= 1e-3 * (abs(wide_a) @ abs(wide_b).T)).all()


def test_block_scales_are_stored_as_gemm_reads_them():
    _, scale = quantize(values((37, 256)), block=(1, 128))
    assert (scale.shape, scale.strides) == ((37, 2), (4, 4 * 40))


@with_views
def test_strided_input(place):
    x = values((40, 600))
    for view in (lambda x: x[::2, 1:513:2], lambda x: x[:, :256], lambda x: x.T):
        q, scale = map(place.get, quantize(view(place.put(x)), block=(1, 128)))
        for pair in zip((q, scale), oracle(view(x), block=(1, 128)), strict=True):
            assert_same(*pair)


@on_each_device
def test_dequantize_takes_the_scales_that_gemm_takes(place):
    q, rows = values((259, 256), E4M3), np.arange(259, dtype="float32")
    assert_same(place.call(dequantize, q, 0.5), q.astype("float32") / 2)
    assert_same(place.call(dequantize, q, rows), q.astype("float32") * rows[:, None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize(x.astype("float64")), "convert it to bfloat16"),
        (lambda x: quantize(x, "float16"), "cannot quantize to float16"),
        (lambda x: quantize(x, "float8_e8m0fnu"), "cannot quantize to"),
        (lambda x: quantize(x, block=(2, 64)), r"use None, \(1, -1\)"),
        (lambda x: quantize(x, block=128), "`block` is 128"),
        (lambda x: quantize(x[0], block=(128, 128)), "needs 2 axes"),
        (lambda x: quantize(x[0], transpose=True), "needs 2 axes"),
        (lambda x: quantize([1.0]), "`x` is a list"),
        (lambda x: quantize(TVM_CPU.values[0].put(x[:, :7]), E2M1, MX), "whole bytes"),
        (lambda x: dequantize(x, 1.0), "`q` is bfloat16"),
        (lambda x: dequantize(x.astype(E4M3), None), "`scale` is None"),
        (
            lambda x: dequantize(x.astype(E4M3), np.ones((4, 3), "float32")),
            r"\(4, 2\) for blocks of \(1, 128\)",
        ),
        (lambda x: dequantize(x.astype(E4M3), np.ones((4, 1))), "`scale` is float64"),
        (lambda x: dequantize(x.astype(E4M3), 1.0, out_dtype="int8"), "cannot dequantize to int8"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(Error, match=message):
        call(values((4, 256)))


@pytest.mark.parametrize(
    ("shape", "block", "transpose"),
    [((16384, 7168), ROW, False), ((16, 7168), (1, 128), False), ((3, 200, 131), None, True)],
)
def test_gpu_kernels_keep_their_blocks_in_registers(shape, block, transpose):
    hopper = target("sm_90a")
    x = Array("x", "bfloat16", shape, row_major(shape), Device("cuda"), slot=0)
    plan, _ = _quantize.plan([x], (E4M3, block, False, transpose, False), hopper)
    for kernel in plan.kernels:
        ptx = assembly(kernel.func(), hopper)
        assert ".local" not in ptx
        assert transpose or set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.nc.v4.u32"}
