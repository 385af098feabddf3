"""What each narrow number format is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """A floating-point format of at most 8 bits."""

    dtype: str  # its name in TVM and in ml_dtypes
    name: str  # its short name, as in PTX
    exponent_bits: int
    mantissa_bits: int


E4M3 = Format("float8_e4m3fn", "e4m3", 4, 3)
E5M2 = Format("float8_e5m2", "e5m2", 5, 2)

FORMATS = {f.dtype: f for f in (E4M3, E5M2)}
