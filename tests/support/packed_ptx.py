"""Stand-ins for packed arithmetic, after the PTX ISA. Operands are arrays of (threads, 1)."""

import ml_dtypes
import numpy as np

from tvm_fp8.codegen.cuda.lanes import HELPER

_TYPES = {"bf16x2": "bfloat16", "f16x2": "float16", "e4m3x2": "float8_e4m3fn", "e5m2x2": "float8_e5m2"}


def evaluate(helper, operands):
    name, *words = helper.removeprefix(HELPER).split("_")
    rules = {"fma": _fma, "max": _max, "cvt": _cvt, "twice": _twice, "prmt": _prmt, "lop3": _lop3}
    rules |= {
        "and": lambda _, a, b: a & b,
        "mov": lambda _, x: (x >> 16 * ("high" in words) & 0xFFFF) * 0x10001,
    }
    return rules[name](words, *np.broadcast_arrays(*operands))


def _values(register, kind):
    return np.ascontiguousarray(register).view(_TYPES[kind]).astype("float64")


def _register(values, kind):
    rounded = np.ascontiguousarray(values).astype(_TYPES[kind])
    return rounded.view(f"uint{16 * rounded.itemsize}")


def _fma(words, a, b, c):
    a, b, c = (_values(x, words[-1]) for x in (a, b, c))
    return _register(a * b + c, words[-1])


def _max(words, a, b):
    return _register(np.fmax(*(_values(x, words[-1]) for x in (a, b))), words[-1])


def _twice(words, *operands):
    half = len(operands) // 2
    return np.hstack([_cvt(words, *operands[:half]), _cvt(words, *operands[half:])]).view("uint32")


def _cvt(words, *operands):
    """Of two float32, the first goes to the upper half."""
    *_, sink, source = words
    values = np.hstack(operands[::-1]) if source == "f32" else _values(*operands, source)
    largest = float(ml_dtypes.finfo(_TYPES[sink]).max) if "satfinite" in words else np.inf
    return _register(values.clip(-largest, largest), sink)


def _prmt(_words, a, b, selector):
    picks = selector >> np.arange(0, 16, 4, dtype="uint32") & 15
    assert (picks < 8).all(), "a selector's top bit replicates the sign"
    return np.take_along_axis(np.hstack([a, b]).view("uint8"), picks.astype(int), 1).view("uint32")


def _lop3(words, a, b, c):
    result = np.zeros_like(a)
    for row in (x for x in range(8) if int(words[-1]) >> x & 1):
        result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result
