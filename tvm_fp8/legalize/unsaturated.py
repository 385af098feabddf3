"""The cast that overflows, as ml_dtypes and PyTorch do."""

from tvm import tirx

from ..errors import Error
from ..hardware.formats import FORMATS, Specials
from ..ir import Expr
from .values import constant, convert, element_of, from_bits, let, opaque, to_bits


def unsaturated_cast(dtype: str, value: Expr) -> Expr:
    """Like `value.astype(dtype)`, but overflow gives infinity, or NaN in a format that has none."""
    if dtype not in FORMATS:
        raise Error(f"{dtype} is not a narrow float: use one of {', '.join(FORMATS)}")
    fmt = FORMATS[dtype]
    if not element_of(value := tirx.convert(value)):
        raise Error(f"cannot cast `{value}`: pass a number, such as an element of a buffer")
    if fmt.specials is Specials.NONE:  # there is nothing to overflow to
        return convert(dtype, value)
    tie = (fmt.max + fmt.magnitude(fmt.max_code + 1)) / 2
    exceeds = tirx.GE if fmt.max_code % 2 or not fmt.has_zero else tirx.GT

    def narrow(x: Expr) -> Expr:
        wide = opaque(
            convert("float32" if element_of(x) in ("float32", "float16", "bfloat16") else "float64", x)
        )
        limit = convert(element_of(wide), opaque(constant(x, tie, "float32")))
        bits = to_bits(convert(dtype, x))
        # After the largest value comes infinity, if there is one.
        beyond = bits + constant(bits, 1) if fmt.specials is Specials.IEEE else constant(bits, fmt.nan_code)
        return from_bits(dtype, tirx.Select(exceeds(tirx.abs(wide), limit), beyond, bits))

    return let(value, narrow)
