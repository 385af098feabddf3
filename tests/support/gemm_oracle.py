"""Operands on which every GEMM is exact, and the float64 result."""

import ml_dtypes
import numpy as np

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
_random = np.random.default_rng


def integers(shape, dtype=E4M3, seed=0):
    """Small enough that a tensor core's 13-bit sums lose nothing."""
    low = 0 if dtype == "uint8" else -2
    return _random([seed, *shape]).integers(low, 3, shape).astype(dtype)


def scales(kind, operand, seed=0):
    """Powers of two, in the shape that `gemm` documents."""
    *lead, rows, k = operand
    blocks = -(-k // 128)
    shape = {
        "none": None,
        "tensor": (),
        "row": (*lead, rows),
        "column": (*lead, rows, 1),
        "1x128": (*lead, rows, blocks),
        "128x128": (*lead, -(-rows // 128), blocks),
        "1x32": (*lead, rows, -(-k // 32)),
    }[kind]
    if shape is None:
        return None
    powers = np.asarray(2.0 ** _random([seed, *operand]).integers(-2, 3, shape), "float32")
    return powers.astype("float8_e8m0fnu") if kind == "1x32" else powers


def nvfp4_scales(operand, seed=0):
    """Not only powers of two, which e8m0 could hold too."""
    shape = (*operand[:-1], operand[-1] // 16)
    return _random([seed, *operand]).choice([0, 0.5, 0.75, 1, 1.25, 2, 3.5], shape).astype(E4M3)


def widened(q, kind, scale):
    wide, (rows, k) = q.astype("float64"), q.shape[-2:]
    if kind == "row":
        scale = scale[..., None]
    if kind == "128x128":
        scale = scale.repeat(128, -2)[..., :rows, :]
    if kind in ("1x128", "128x128"):
        scale = scale.repeat(128, -1)[..., :k]
    if kind == "1x32":
        scale = scale.astype("float64").repeat(32, -1)[..., :k]
    return wide if scale is None else wide * scale


def problem(a_shape, b_shape, kinds=("none", "none"), dtypes=(E4M3, E4M3)):
    """((a, b, scale_a, scale_b), a and b in float64 with their scales applied)."""
    shapes = (a_shape, b_shape)
    q = [integers(shapes[i], dtypes[i], seed=i) for i in range(2)]
    s = [scales(kinds[i], shapes[i], seed=i + 2) for i in range(2)]
    return (*q, *s), tuple(widened(q[i], kinds[i], s[i]) for i in range(2))


def product(a, b):
    return a.astype("float64") @ b.astype("float64").swapaxes(-1, -2)


def rounded(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max) if "float8" in dtype else np.inf
    return np.clip(x, -largest, largest).astype("float32").astype(dtype)


def poison(shape, dtype="float32"):
    return np.full(shape, -12345 if dtype == "int32" else np.nan, dtype)


def assert_equal(got, expected, dtype="float32"):
    assert (got.shape, str(got.dtype)) == (expected.shape, dtype)
    np.testing.assert_array_equal(got.astype("float64"), rounded(expected, dtype).astype("float64"))
