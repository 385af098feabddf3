"""What each narrow number format is."""

import math
from dataclasses import dataclass
from enum import Enum, auto


class Specials(Enum):
    """Which codes of a format are not finite numbers."""

    IEEE = auto()  # the top exponent holds the infinities and the NaNs
    ALL_ONES = auto()  # no infinities; a magnitude of all ones is NaN
    NEGATIVE_ZERO = auto()  # no infinities; the code of −0 is NaN
    NONE = auto()


@dataclass(frozen=True)
class Format:
    """A floating-point format of at most 8 bits."""

    dtype: str  # its name in TVM and in ml_dtypes
    name: str  # its short name, as in PTX
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    signed: bool = True

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.exponent_bits + self.mantissa_bits) - 1

    @property
    def has_zero(self) -> bool:
        """Whether the lowest exponent holds zero and the subnormals. A bare exponent has neither."""
        return self.mantissa_bits > 0

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {Specials.IEEE: 1 << self.mantissa_bits, Specials.ALL_ONES: 1}
        return self.magnitude_mask - reserved.get(self.specials, 0)

    @property
    def nan_code(self) -> int:
        """What NaN narrows to. As on NVIDIA's hardware, that is the largest value if there is no NaN."""
        return self.magnitude_mask + (self.specials is Specials.NEGATIVE_ZERO)

    @property
    def max(self) -> float:
        """The largest finite value."""
        return self.magnitude(self.max_code)

    def magnitude(self, code: int) -> float:
        """The value of a code with no sign bit, as if none were reserved."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if exponent == 0 and self.has_zero:
            return math.ldexp(mantissa, 1 - self.bias - self.mantissa_bits)
        return math.ldexp(mantissa + (1 << self.mantissa_bits), exponent - self.bias - self.mantissa_bits)

    def code(self, value: float) -> int:
        """The code that a number narrows to: nearest, ties to even, saturating."""
        if math.isnan(value) or (value <= 0 and not self.signed):
            return self.nan_code
        size = min(abs(value), self.max)
        lowest = self.has_zero - self.bias
        exponent = max(math.frexp(size)[1] - 1, lowest) if size else lowest
        steps = round(math.ldexp(size, self.mantissa_bits - exponent))  # with the leading one
        code = max((exponent + self.bias - 1 << self.mantissa_bits) + steps, 0)
        keeps_sign = code != 0 or self.specials is not Specials.NEGATIVE_ZERO
        return code + (self.magnitude_mask + 1) * (math.copysign(1, value) < 0 and keeps_sign)


E4M3 = Format("float8_e4m3fn", "e4m3", 4, 3, 7, Specials.ALL_ONES)
E5M2 = Format("float8_e5m2", "e5m2", 5, 2, 15, Specials.IEEE)
E4M3_FNUZ = Format("float8_e4m3fnuz", "e4m3fnuz", 4, 3, 8, Specials.NEGATIVE_ZERO)
E5M2_FNUZ = Format("float8_e5m2fnuz", "e5m2fnuz", 5, 2, 16, Specials.NEGATIVE_ZERO)
E8M0 = Format("float8_e8m0fnu", "ue8m0", 8, 0, 127, Specials.ALL_ONES, signed=False)
E3M2 = Format("float6_e3m2fn", "e3m2", 3, 2, 3, Specials.NONE)
E2M3 = Format("float6_e2m3fn", "e2m3", 2, 3, 1, Specials.NONE)
E2M1 = Format("float4_e2m1fn", "e2m1", 2, 1, 1, Specials.NONE)
# No supported GPU has instructions for these.
_OTHERS = (
    Format("float8_e3m4", "e3m4", 3, 4, 3, Specials.IEEE),
    Format("float8_e4m3", "e4m3ieee", 4, 3, 7, Specials.IEEE),
    Format("float8_e4m3b11fnuz", "e4m3b11fnuz", 4, 3, 11, Specials.NEGATIVE_ZERO),
)

FORMATS = {f.dtype: f for f in (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E8M0, E3M2, E2M3, E2M1, *_OTHERS)}
SUB_BYTE = tuple(dtype for dtype, fmt in FORMATS.items() if fmt.bits < 8)
