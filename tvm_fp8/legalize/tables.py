"""Math functions that TVM cannot build on every target, as tables over a format's codes."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx

from ..hardware.formats import Format
from ..ir import Expr
from .values import constant, convert, let

TABULATED: dict[str, Callable[[Any], Any]] = {
    "tirx.acos": np.arccos,
    "tirx.acosh": np.arccosh,
    "tirx.asin": np.arcsin,
    "tirx.asinh": np.arcsinh,
    "tirx.atan": np.arctan,
    "tirx.atanh": np.arctanh,
    "tirx.cosh": np.cosh,
    "tirx.exp10": lambda x: np.power(10, x),
    "tirx.log1p": np.log1p,
    "tirx.sinh": np.sinh,
    "tirx.tan": np.tan,
}
_CODES_A_WORD = 4


def look_up(name: str, fmt: Format, code: Expr) -> Expr:
    """The code of the result. TIR has no constant arrays, so the table is a tree of selects over words."""
    with np.errstate(all="ignore"):
        values = np.arange(1 << fmt.bits, dtype="uint8").view(getattr(ml_dtypes, fmt.dtype)).astype("float64")
        words = np.array([fmt.code(float(y)) for y in TABULATED[name](values)], "uint8").view("<u4").tolist()

    def read(index: Expr) -> Expr:
        return _choose(words, 0, index) >> (index & _CODES_A_WORD - 1) * 8

    return convert("uint8", let(convert("uint32", code), read, "code"))


def _choose(words: Sequence[int], first: int, index: Expr) -> Expr:
    """Among words that start at the code `first`."""
    if len(set(words)) == 1:
        return constant(index, words[0])
    half = len(words) // 2
    middle = first + half * _CODES_A_WORD
    return tirx.Select(
        index < middle, _choose(words[:half], first, index), _choose(words[half:], middle, index)
    )
