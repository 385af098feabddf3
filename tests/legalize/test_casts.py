"""Every cast, on every code and on both sides of every rounding boundary."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.narrow_floats import (
    CPU,
    DTYPES,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    LEGALIZED,
    NATIVE,
    OTHER_DTYPES,
    assert_same,
    cast_to,
    codes,
    everywhere,
    finite,
    narrowed,
    settled,
    wide,
)
from tvm_fp8.hardware.formats import FORMATS
from tvm_fp8.legalize import unsaturated_cast

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
TO_ALL = [cast_to(dtype) for dtype in DTYPES]


def boundaries(source):
    """Each value and each tie of each format, with its neighbours in the source type."""
    grids = [np.append(finite(d), 2 * finite(d)[-1] - finite(d)[-2]) for d in DTYPES]
    points = np.concatenate(
        [*grids, *((g[1:] + g[:-1]) / 2 for g in grids), [np.inf, np.nan, 1e5, 1e-44, 1e-300]]
    )
    with np.errstate(over="ignore"):
        x = np.concatenate([points, -points]).astype(source)
    return np.concatenate([x, *(np.nextafter(x, np.array(end, source)) for end in (np.inf, -np.inf))])


def samples(source):
    if source in ("float16", "bfloat16"):
        return codes(source)
    if source in FLOATS:
        return boundaries(source)
    info = np.iinfo(source)
    near_ties = [(3 << k) + d for k in range(62) for d in (-1, 0, 1)]
    return np.array(
        [n for n in (*range(-600, 600), *near_ties, info.min, info.max) if info.min <= n <= info.max], source
    )


@everywhere
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_to_every_type(backend, dtype):
    x = codes(dtype)
    targets = [*FLOATS, *DTYPES, *INTEGERS, "bool"]
    for target, actual in zip(targets, backend.map(list(map(cast_to, targets)), x), strict=True):
        if target in DTYPES:
            expected = x if target == dtype else narrowed(x, target)
        elif target in INTEGERS:
            info = np.iinfo(target)
            whole = [int(v) for v in np.nan_to_num(wide(x))]
            expected = np.array([min(max(v, info.min), info.max) for v in whole], target)
        else:
            with np.errstate(all="ignore"):
                expected = wide(x).astype(target)
        assert_same(actual, expected, [x])


@everywhere
@pytest.mark.parametrize("source", [*FLOATS, "int8", "int32", "uint64"])
def test_narrowing_rounds_once_and_saturates(backend, source):
    x = samples(source)
    exact = x
    if source == "uint64":  # cut, so that float64 does not round them up to a tie
        exact = np.array([int(n) >> 11 << 11 if n >> 53 else n for n in x], source)
    for dtype, actual in zip(DTYPES, backend.map(TO_ALL, x), strict=True):
        assert_same(actual, narrowed(exact, dtype), [x])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_oracle_is_clip_and_ml_dtypes(dtype):
    x = settled(boundaries("float32"))
    x, top = x[~np.isnan(x)], ml_dtypes.finfo(dtype).max.astype("float32")
    assert_same(narrowed(x, dtype), np.clip(x, -top, top).astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_table_rounds_literals_like_the_oracle(dtype):
    x = boundaries("float64")
    actual = np.array([FORMATS[dtype].code(float(value)) for value in x], "uint8").view(dtype)
    assert_same(actual, narrowed(x, dtype), [x])


@pytest.mark.gpu
@pytest.mark.parametrize("source", FLOATS)
def test_all_targets_agree_bit_for_bit_even_on_nan(source):
    results = [backend.map(TO_ALL, samples(source)) for backend in (CPU, NATIVE, LEGALIZED)]
    for cpu, *others in zip(*results, strict=True):
        for other in others:
            np.testing.assert_array_equal(other.view("uint8"), cpu.view("uint8"))


@everywhere
def test_the_unsaturated_cast_is_plain_ml_dtypes(backend):
    x = boundaries("float32")
    x = x[~np.isnan(x)]

    def overflowing(dtype):
        return lambda value: unsaturated_cast(dtype, value)

    for dtype, actual in zip(DTYPES, backend.map(map(overflowing, DTYPES), x), strict=True):
        with np.errstate(all="ignore"):
            assert_same(actual, settled(x).astype(dtype), [x])


@everywhere
def test_a_chain_of_casts_rounds_at_every_link(backend):
    x = boundaries("float32")
    (actual,) = backend.map([lambda v: v.astype("bfloat16").astype(E4M3).astype(E5M2).astype("float32")], x)
    with np.errstate(all="ignore"):
        assert_same(actual, narrowed(narrowed(x.astype("bfloat16"), E4M3), E5M2).astype("float32"), [x])


@everywhere
def test_faults_met_in_other_stacks(backend):
    x = np.array([2.0**-16, 1.0625001, 1.125, np.inf, -np.inf, 1e5, np.nan, -0.0], "float32")
    e4m3, e5m2, *fnuz = backend.map([cast_to(d) for d in (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)], x)
    assert e5m2.view("uint8")[0] == 0x01
    assert (e4m3[1], e5m2[2]) == (1.125, 1.0)
    for result, top in zip((e4m3, e5m2, *fnuz), (448, 57344, 240, 57344), strict=True):
        np.testing.assert_array_equal(wide(result[3:7]), [top, -top, top, np.nan])
    assert [result.view("uint8")[6:].tolist() for result in fnuz] == [[0x80, 0x00]] * 2


@everywhere
@pytest.mark.parametrize("dtype", OTHER_DTYPES)
def test_the_formats_that_no_gpu_converts(backend, dtype):
    x = codes(dtype)
    widened, square = backend.map([cast_to("float32"), lambda a: a * a], x)
    assert_same(widened, x.astype("float32"))
    assert_same(square, narrowed(wide(x) ** 2, dtype))
    halves = codes("float16")
    saturated, overflowed = backend.map([cast_to(dtype), lambda a: unsaturated_cast(dtype, a)], halves)
    assert_same(saturated, narrowed(halves, dtype))
    with np.errstate(all="ignore"):
        assert_same(overflowed, halves.astype("float32").astype(dtype))
