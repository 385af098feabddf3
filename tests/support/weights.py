"""Narrow weights of every format, on which a GEMM is exact, with their values in float64."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import tvm

from tests.support.gemm_oracle import E4M3, E5M2
from tvm_fp8.legalize import pack

E2M1, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"


class Format(NamedTuple):
    dtype: str
    group: int | None = None  # None: a float32 scale a row
    scale: str = "float32"
    zero: bool = False


FORMATS = {
    "fp8": Format(E4M3),
    "fp8_groups": Format(E5M2, 128),
    "mxfp8": Format(E4M3, 32, E8M0),
    "mxfp6": Format("float6_e2m3fn", 32, E8M0),
    "mxfp4": Format(E2M1, 32, E8M0),
    "nvfp4": Format(E2M1, 16, E4M3),
    "int4": Format("int4", 128),
    "int4_64": Format("int4", 64, "bfloat16"),
    "uint4_zeros": Format("uint4", 32, "float16", zero=True),
    "int8": Format("int8", 128, zero=True),
}


def every_code(dtype):
    width = (ml_dtypes.iinfo if "int" in dtype else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**width, dtype="uint8").view(dtype)


def weight(name, shape, seed=0):
    """((q, scale, zero), its values). 8-bit values are kept small, so that FP8's sums lose nothing."""
    fmt, random = FORMATS[name], np.random.default_rng([seed, *shape])
    codes = every_code(fmt.dtype)
    wide = codes.astype("float64")
    q = random.choice(codes[(abs(wide) <= 16) & (np.nan_to_num(wide, posinf=0, neginf=0) % 0.5 == 0)], shape)
    group = fmt.group or max(shape[-1], 1)
    counts = (*shape[:-1], max(-(-shape[-1] // group), fmt.group is None))
    scale = (2.0 ** random.integers(-1, 2, counts)).astype(fmt.scale)
    zero = random.integers(0, 16, counts).astype("int8") if fmt.zero else None

    def spread(x):
        return x.astype("float64").repeat(group, -1)[..., : shape[-1]]

    values = (q.astype("float64") - (0 if zero is None else spread(zero))) * spread(scale)
    if fmt.scale == E4M3:
        return (q, (scale, np.array(0.25, "float32")), zero), values / 4
    return (q, scale, zero), values


def put(place, x):
    """As `place.put`, with each library's own form of FP4 and INT4, and for a pair of scales."""
    if isinstance(x, tuple):
        return tuple(put(place, part) for part in x)
    if x is None or place.library == "numpy":
        return x
    if "int4" in str(x.dtype):
        return place.put(x.astype("int8"))
    if place.library == "tvm" and "float" in str(x.dtype) and ml_dtypes.finfo(x.dtype).bits < 8:
        return pack(x, tvm.device(place.device))
    if str(x.dtype) != E2M1:
        return place.put(x)
    codes = x.view("uint8")
    pairs = place.put(codes[..., ::2] | codes[..., 1::2] << 4)
    return pairs.view(pytest.importorskip("torch").float4_e2m1fn_x2)
