"""AMD's packed conversions. The same instructions mean the FNUZ formats on gfx942 and the OCP ones later."""

from tvm import tirx

from ...hardware.formats import Format
from ...ir import Expr
from ...legalize.software import is_nan
from ...legalize.values import convert, let, to_bits

_SUFFIXES = {4: "fp8", 5: "bf8"}  # by exponent bits
_LOW_HALF = tirx.const(False, "bool")  # of the word that an instruction reads or writes


def widen(fmt: Format, codes: Expr) -> Expr:
    name = f"llvm.amdgcn.cvt.pk.f32.{_SUFFIXES[fmt.exponent_bits]}"
    return intrinsic("float32x2", name, convert("int32", codes), _LOW_HALF)


def narrow(fmt: Format, first: Expr, second: Expr) -> Expr:
    """The instruction does not saturate, so its input is clamped. That loses NaN, which is put back."""
    limit = tirx.const(fmt.max, "float32")
    clamped = [intrinsic("float32", "llvm.amdgcn.fmed3", x, -limit, limit) for x in (first, second)]
    name = f"llvm.amdgcn.cvt.pk.{_SUFFIXES[fmt.exponent_bits]}.f32"
    word = intrinsic("int32", name, *clamped, tirx.const(0, "int32"), _LOW_HALF)
    for shift, value in ((0, first), (8, second)):
        word = _with_nan(word, value, fmt.nan_code << shift, 0xFF << shift)
    return convert("uint16", word)


def intrinsic(dtype: str, name: str, *args: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, name, *args)


def _with_nan(word: Expr, value: Expr, code: int, mask: int) -> Expr:
    return let(word, lambda codes: tirx.Select(is_nan(to_bits(value)), codes & ~mask | code, codes))
