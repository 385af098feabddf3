"""`pack_weight`, and the GEMMs whose weight is decoded."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_fp8
from tests.support.gemm_oracle import E4M3, assert_equal, integers, poison, product, scales, widened
from tests.support.places import NUMPY, TORCH_CPU, TORCH_GPU, TVM_CPU, TVM_GPU, on_each_device
from tests.support.weights import E2M1, E8M0, FORMATS, every_code, put, weight

BF16 = "bfloat16"


def multiply(place, a, b, scale_a=None, scale_b=None, function=tvm_fp8.gemm, **options):
    out = place.put(poison((*a.shape[:-1], b.shape[-2])))
    options = {name: place.put(x) for name, x in options.items()}
    return place.get(function(put(place, a), b, put(place, scale_a), scale_b, out=out, **options))


@on_each_device
@pytest.mark.memcheck
@pytest.mark.parametrize("name", FORMATS)
def test_a_packed_weight_multiplies_exactly_and_unpacks(place, name):
    stored, values = weight(name, (37, 328))
    packed, a = tvm_fp8.pack_weight(*put(place, stored)), integers((5, 328), BF16)
    assert_equal(multiply(place, a, packed), product(a, values))
    assert_equal(place.get(tvm_fp8.dequantize(packed)), values)


@on_each_device
@pytest.mark.parametrize(
    "name, dtype, kind",
    [
        ("mxfp4", E4M3, "1x128"),
        ("mxfp4", E4M3, "1x32"),
        ("mxfp4", "float16", "none"),
        ("nvfp4", E4M3, "row"),
        ("int4", E4M3, "row"),
        ("uint4_zeros", E4M3, "tensor"),
        ("fp8", E4M3, "row"),
    ],
)
def test_other_activations(place, name, dtype, kind):
    (stored, values), a = weight(name, (24, 256)), integers((3, 256), dtype)
    packed, scale = tvm_fp8.pack_weight(*put(place, stored), activations=dtype), scales(kind, a.shape)
    assert_equal(multiply(place, a, packed, scale), product(widened(a, kind, scale), values))
    assert_equal(place.get(tvm_fp8.dequantize(packed)), values)


@pytest.mark.parametrize("place", [NUMPY, TVM_CPU, TORCH_CPU, TVM_GPU, TORCH_GPU])
@pytest.mark.parametrize("name", ["nvfp4", "int4"])
def test_each_library_has_its_own_bytes_packed_or_not(place, name):
    (stored, values), a = weight(name, (37, 328)), integers((5, 328), BF16)
    q, scale, _ = put(place, stored)
    out = tvm_fp8.gemm(place.put(a), q, None, scale, out_dtype="float32")
    assert_equal(place.get(out), product(a, values))
    assert_equal(multiply(place, a, tvm_fp8.pack_weight(q, scale)), product(a, values))
    assert_equal(place.get(tvm_fp8.dequantize(q, scale)), values)


@on_each_device
@pytest.mark.parametrize("name", ["mxfp8", "mxfp6", "mxfp4", "nvfp4"])
def test_every_code_and_every_scale_decodes_exactly(place, name):
    """Each row has one value that is not zero, and one-hot activations pick it out."""
    fmt = FORMATS[name]
    codes, factors = every_code(fmt.dtype), every_code(fmt.scale)
    factors = factors[8:245] if name == "mxfp8" else factors[:253] if fmt.scale == E8M0 else factors
    rows = np.arange(len(codes) * len(factors))
    q = np.zeros((len(rows), 128), fmt.dtype)
    q[rows, rows % 127] = codes[rows % len(codes)]
    scale = factors.repeat(len(codes))[:, None].repeat(128 // fmt.group, 1)
    values = q.astype("float64") * scale[:, :1].astype("float64")
    packed = tvm_fp8.pack_weight(put(place, q), place.put(scale))
    with np.errstate(over="ignore"):
        assert_equal(place.get(tvm_fp8.dequantize(packed)), values)
        assert_equal(multiply(place, np.ones((1, 128), BF16), packed), values.sum(1)[None])


@on_each_device
@pytest.mark.memcheck
@pytest.mark.parametrize("spread, folds", [(11, True), (12, False), (254, False)])
def test_mx_scales_go_into_fp8_only_where_that_is_exact(place, spread, folds):
    """Every code meets every scale of its row, whose least is any. One-hot activations pick them out."""
    least = np.arange(0, 253 - min(spread, 12))[:, None]
    codes = np.minimum(least + np.minimum(np.arange(14), spread), 252)
    codes[:, -1] = np.where(least[:, 0] % 2, 0, 254)  # the scale of zeros may be anything
    codes[7, -1] = 255 if spread == 254 else 0
    q = np.resize(every_code(E2M1), (len(codes), 14 * 32 + 1))[:, :-1].copy()
    q[:, -32:] = -0.0
    scale = codes.astype("uint8").view(E8M0)
    values = q.astype("float64") * scale.astype("float64").repeat(32, 1)
    packed = tvm_fp8.pack_weight(put(place, q), place.put(scale), activations=E4M3)
    assert packed.spec.folds(E4M3) == folds
    assert_equal(place.get(tvm_fp8.dequantize(packed)), values)
    a = np.eye(14 * 32).astype(E4M3)
    assert_equal(multiply(place, a, packed), product(a, values))


@pytest.mark.exhaustive
@on_each_device
@settings(max_examples=30)
@given(
    st.sampled_from([*FORMATS]),
    st.sampled_from([BF16, "float16", E4M3]),
    *[st.integers(0, 700)] * 2,
    st.integers(0, 300).map(lambda k: 2 * k),
    st.booleans(),
)
def test_any_shape(place, name, dtype, m, n, k, ahead):
    (stored, values), a = weight(name, (n, k)), integers((m, k), dtype)
    q, scale, zero = put(place, stored)
    if ahead or zero is not None or FORMATS[name].scale in ("float16", BF16):
        q, scale = tvm_fp8.pack_weight(q, scale, zero, activations=dtype), None
    assert_equal(multiply(place, a, q, None, scale), product(a, values))


@on_each_device
def test_nvfp4_on_both_sides_with_the_whole_epilogue(place):
    ((a, scale_a, _), left), ((b, scale_b, _), right) = (
        weight("nvfp4", (6, 160), 1),
        weight("nvfp4", (20, 160)),
    )
    bias, residual = integers((20,), "float32"), integers((6, 20), "float32")
    options = {"bias": bias, "activation": "relu", "residual": residual}
    got = multiply(place, a, put(place, b), scale_a, put(place, scale_b), **options)
    assert_equal(got, (product(left, right) + bias).clip(min=0) + residual)


@on_each_device
@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["nvfp4", "uint4_zeros"])
def test_experts(place, name):
    (stored, values), a = weight(name, (3, 37, 328)), integers((9, 328), BF16)
    packed, offsets = tvm_fp8.pack_weight(*put(place, stored)), np.array([0, 2, 2, 8], "int32")
    got = multiply(place, a, packed, function=tvm_fp8.grouped_gemm, offsets=offsets)
    assert_equal(
        got, np.concatenate([product(a[:2], values[0]), product(a[2:8], values[2]), poison((1, 37))])
    )


@on_each_device
@pytest.mark.parametrize("name", ["mxfp4", "int4"])
def test_swiglu(place, name):
    (stored, values), a = weight(name, (256, 128)), integers((4, 128), BF16) / np.array(16, BF16)
    q, scale = map(place.get, tvm_fp8.swiglu_gemm(place.put(a), tvm_fp8.pack_weight(*put(place, stored))))
    gate, up = np.split(product(a, values), 2, axis=1)
    expected = gate / (1 + np.exp(-gate)) * up
    np.testing.assert_allclose(scale, abs(expected).max(1, keepdims=True) / 448, rtol=1e-5)
    np.testing.assert_allclose(q.astype("float64") * scale, expected, rtol=2**-4, atol=scale.max() * 2**-10)


def test_a_packed_weight_keeps_its_own_copy_and_is_never_stored():
    (q, (blocks, tensor), _), values = weight("nvfp4", (37, 328))
    packed = tvm_fp8.pack_weight(q, (blocks, tensor))
    q[...], blocks[...], tensor[...] = 0, 0, 0
    assert_equal(tvm_fp8.dequantize(copy.deepcopy(packed)), values)
    with pytest.raises(tvm_fp8.Error, match="store its `q` and `scale`"):
        pickle.dumps(packed)


def ones(shape, dtype="float32"):
    return np.ones(shape, dtype)


Q, Q4 = ones((130, 256), E2M1), ones((8, 256), "int4")
REFUSED = {
    r"\(8, 2\) for groups of 128": lambda: tvm_fp8.pack_weight(Q4, ones((8, 3))),
    r"\(130, 8\) for groups of 32": lambda: tvm_fp8.pack_weight(Q, ones((8, 130), E8M0)),
    "swizzled": lambda: tvm_fp8.pack_weight(Q, ones(2048, E8M0)),
    "cuBLAS's": lambda: tvm_fp8.gemm(ones((1, 256), BF16), Q, None, (ones((256, 16), E4M3), 1.0)),
    "only integers have zero points": lambda: tvm_fp8.pack_weight(Q, 1.0, 1),
    "whole numbers, or": lambda: tvm_fp8.pack_weight(Q4, ones((8, 2)), ones((8, 2)) / 2),
    "in the range of `q`": lambda: tvm_fp8.pack_weight(Q4, ones((8, 2)), ones((8, 2)) * 999),
    r"`zero` has shape \(8, 4\)": lambda: tvm_fp8.pack_weight(Q4, ones((8, 2)), ones((8, 4), "int8")),
    "`quantize` it first": lambda: tvm_fp8.pack_weight(ones((8, 256), BF16), 1.0),
    r"pass an \(N, K\)": lambda: tvm_fp8.pack_weight(Q4[0], 1.0),
    "`activations` is float32": lambda: tvm_fp8.pack_weight(Q4, 1.0, activations="float32"),
    "is NVFP4's": lambda: tvm_fp8.pack_weight(Q, (ones((130, 16)), 1.0)),
    "leave `scale_b` out": lambda: tvm_fp8.gemm(
        ones((1, 256), BF16), tvm_fp8.pack_weight(Q4, 1.0), None, 2.0
    ),
    r"shapes \(1, 128\) and \(8, 256\)": lambda: tvm_fp8.gemm(ones((1, 128), BF16), Q4),
    "`a` is float32: convert it": lambda: tvm_fp8.gemm(ones((1, 256)), Q4),
    "`a` is a PackedWeight": lambda: tvm_fp8.gemm(tvm_fp8.pack_weight(Q4, 1.0), Q4),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(tvm_fp8.Error, match=message):
        REFUSED[message]()
