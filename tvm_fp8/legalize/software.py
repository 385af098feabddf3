"""Conversions between float32 and the bits of any format in the table, in plain integer arithmetic.

They have no branches and no tables, so they vectorise, and they do not depend on float32's subnormals.
"""

import math
import struct

from tvm import tirx
from tvm.tirx import Select

from ..hardware.formats import FORMATS, Format, Specials
from ..ir import Expr
from .values import constant, convert, from_bits, let, to_bits

_MANTISSA_BITS = 23  # of float32, as are the rest
_BIAS = 127
_SIGN_BIT = 31
_MAGNITUDE = 0x7FFF_FFFF
_INFINITY = 0x7F80_0000
_NAN = 0x7FFF_FFFF
_BFLOAT16_SHIFT = 16


def decode(element: str, bits: Expr) -> Expr:
    """The float32 that the bits of a narrow float or a bfloat16 stand for."""
    word = convert("uint32", bits)
    if element == "bfloat16":
        return from_bits("float32", word << _BFLOAT16_SHIFT)
    return from_bits("float32", let(word, lambda code: _widen(FORMATS[element], code), "code"))


def encode(element: str, value: Expr) -> Expr:
    """The bits of the narrow float or the bfloat16 that is nearest to a float32."""
    if element == "bfloat16":
        return convert("uint16", let(to_bits(value), _to_bfloat16, "word"))
    return convert("uint8", let(to_bits(value), lambda word: _narrow(FORMATS[element], word), "word"))


def is_nan(word: Expr) -> Expr:
    """Whether the bits of a float32 are NaN."""
    return (word & _MAGNITUDE) > _INFINITY


def _widen(fmt: Format, code: Expr) -> Expr:
    magnitude = code & fmt.magnitude_mask
    normal = (magnitude << _MANTISSA_BITS - fmt.mantissa_bits) + _rebias(fmt)
    if fmt.has_zero:
        steps = convert("float32", convert("int32", magnitude))  # signed: x86 has one instruction for that
        small = to_bits(steps * constant(steps, fmt.magnitude(1)))
    else:
        small = constant(code, _bits(fmt.magnitude(0)))
    word = Select(magnitude < 1 << fmt.mantissa_bits, small, normal)
    if fmt.specials is Specials.IEEE:
        word = Select(magnitude > fmt.max_code, normal | _INFINITY, word)
    elif fmt.specials is Specials.ALL_ONES:
        word = Select(magnitude > fmt.max_code, constant(code, _NAN), word)
    elif fmt.specials is Specials.NEGATIVE_ZERO:
        word = Select(code.equal(fmt.nan_code), constant(code, _NAN), word)
    return word | (code >> fmt.bits - 1 << _SIGN_BIT) if fmt.signed else word


def _narrow(fmt: Format, word: Expr) -> Expr:
    clamped = tirx.min(word & _MAGNITUDE, constant(word, _bits(fmt.max)))
    magnitude = let(clamped, lambda size: _round(fmt, size), "size")
    nan = constant(word, fmt.nan_code)
    if not fmt.signed:
        return Select(tirx.Or(word.equal(0), word > _INFINITY), nan, magnitude)
    sign = word >> _SIGN_BIT << fmt.bits - 1
    if fmt.specials is Specials.NEGATIVE_ZERO:
        return Select(is_nan(word), nan, let(magnitude, lambda m: Select(m.equal(0), m, m | sign)))
    return Select(is_nan(word), nan, magnitude | sign)


def _round(fmt: Format, size: Expr) -> Expr:
    """The code nearest to the bits of a float32 in [0, fmt.max]."""
    dropped = _MANTISSA_BITS - fmt.mantissa_bits
    if not fmt.has_zero:
        # The only digit is the leading one, which is odd: ties go up. The lowest tie is a subnormal.
        above_lowest_tie = size >= _bits(1.5 * fmt.magnitude(0))
        return Select(above_lowest_tie, (size + (1 << dropped - 1)) >> dropped, constant(size, 0))
    # Adding a number whose last place is the subnormals' step has the hardware round them.
    anchor = math.ldexp(fmt.magnitude(1), _MANTISSA_BITS)
    small = to_bits(from_bits("float32", size) + constant(size, anchor, "float32")) - _bits(anchor)
    normal = _shift_to_nearest(size, dropped) - (_rebias(fmt) >> dropped)
    return Select(size < _bits(fmt.magnitude(1 << fmt.mantissa_bits)), small, normal)


def _to_bfloat16(word: Expr) -> Expr:
    nan = constant(word, _NAN >> _BFLOAT16_SHIFT)
    return Select(is_nan(word), nan, _shift_to_nearest(word, _BFLOAT16_SHIFT))


def _shift_to_nearest(word: Expr, shift: int) -> Expr:
    """`word / 2**shift`, ties to even."""
    return (word + ((1 << shift - 1) - 1) + (word >> shift & 1)) >> shift


def _rebias(fmt: Format) -> int:
    return _BIAS - fmt.bias << _MANTISSA_BITS


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")
