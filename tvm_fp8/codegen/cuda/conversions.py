"""NVIDIA's packed conversions, and arithmetic on pairs of halves.

The helpers are inline PTX on plain integers, because cuda_fp8.h would add much to every compilation.
"""

from collections.abc import Collection, Sequence

from tvm import tirx
from tvm.ir import StringImm

from ...hardware.formats import Format
from ...ir import Call, Expr, rewrite
from ...legalize.values import (
    bare,
    concatenate,
    element_of,
    format_of,
    from_bits,
    lanes_of,
    let,
    opaque,
    reinterpret,
    splat,
    to_bits,
)
from ..conversions import by_pairs, joined, separated

# A half has over twice the digits of any converted format, and no result overruns it that would not saturate,
# so these round as the exact result does. The explicit .rn also keeps ptxas from fusing them.
_HALF2 = {tirx.Add: "add.rn.f16x2", tirx.Sub: "sub.rn.f16x2", tirx.Mul: "mul.rn.f16x2"}
_C_TYPES = {"uint16": ("unsigned short", "h"), "uint32": ("unsigned", "r"), "float32": ("float", "f")}


def widen(fmt: Format, codes: Expr) -> Expr:
    def both(halves: Expr) -> Expr:
        ptx = "{{.reg .b16 low, high; mov.b32 {{low, high}}, %1; cvt.f32.f16 %0, {};}}"
        return concatenate(
            [_ptx(f"{half}_half", "float32", ptx.format(half), halves) for half in ("low", "high")]
        )

    return let(_to_halves(fmt, codes), both, "halves")


def narrow(fmt: Format, first: Expr, second: Expr) -> Expr:
    cvt = f"cvt.rn.satfinite.{fmt.name}x2.f32"
    if fmt.bits == 4:  # it packs both codes into one byte
        ptx = (
            f"{{.reg .b8 both; .reg .b16 low, high; {cvt} both, %2, %1; cvt.u16.u8 low, both; "
            "shl.b16 high, low, 4; or.b16 low, low, high; and.b16 %0, low, 0x0f0f;}"
        )
    else:
        ptx = f"{cvt} %0, %2, %1;"
    return _ptx(f"{fmt.name}x2_from_floats", "uint16", ptx, first, second)


def use_halves(func: tirx.PrimFunc, formats: Collection[Format]) -> tirx.PrimFunc:
    """Goes through half2 and skips float32 wherever that is exact: casts to and from float16, and + − ×."""

    def rule(cast: tirx.Cast) -> Expr:
        fmt, value = format_of(cast), bare(cast.value)
        source = widened(value)
        origin = None if source is None else format_of(source)
        if element_of(cast) == "float16" and origin and origin in formats:
            halves = by_pairs(lambda codes: _lanes(_to_halves(origin, joined(codes))), to_bits(source))
            return from_bits("float16", halves)
        if fmt is None or fmt not in formats or fmt.bits < 8:  # only FP8 narrows from halves
            return cast
        if source is not None and element_of(source) == "float16":
            return from_bits(
                fmt.dtype, by_pairs(lambda pair: _from_halves(fmt, _word(pair)), to_bits(source))
            )
        operands = [widened(bare(x)) for x in (value.a, value.b)] if type(value) in _HALF2 else [None]
        if any(operand is None or format_of(operand) != fmt for operand in operands):
            return cast
        codes = by_pairs(lambda *pairs: _compute(fmt, _HALF2[type(value)], pairs), *map(to_bits, operands))
        return from_bits(fmt.dtype, codes)

    return func.with_body(rewrite(func.body, tirx.Cast, rule))


def divide_exactly(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Keeps a narrow quotient right under --use_fast_math, which `tvm.compile` passes."""

    def rule(cast: tirx.Cast) -> Expr:
        value = bare(cast.value)
        if format_of(cast) and isinstance(value, tirx.Div) and element_of(value) == "float32":
            return tirx.Cast(cast.ty, opaque(tirx.call_pure_extern(value.ty, "__fdiv_rn", value.a, value.b)))
        return cast

    return func.with_body(rewrite(func.body, tirx.Cast, rule))


def widened(value: Expr) -> Expr | None:
    """What a float32 was cast from."""
    if isinstance(value, tirx.Broadcast):
        source = widened(bare(value.value))
        return None if source is None else splat(source, lanes_of(value))
    return value.value if isinstance(value, tirx.Cast) and element_of(value) == "float32" else None


def _compute(fmt: Format, instruction: str, operands: Sequence[Sequence[Expr]]) -> Expr:
    halves = [_to_halves(fmt, joined(codes)) for codes in operands]
    return _from_halves(
        fmt, _ptx(instruction.replace(".", "_"), "uint32", f"{instruction} %0, %1, %2;", *halves)
    )


def _to_halves(fmt: Format, codes: Expr) -> Expr:
    cvt = f"cvt.rn.f16x2.{fmt.name}x2"
    if fmt.bits == 4:
        ptx = (
            "{.reg .b8 both; .reg .b16 merged; shr.b16 merged, %1, 4; or.b16 merged, merged, %1; "
            f"cvt.u8.u16 both, merged; {cvt} %0, both;}}"
        )
    else:
        ptx = f"{cvt} %0, %1;"
    return _ptx(f"{fmt.name}x2_to_halves", "uint32", ptx, codes)


def _from_halves(fmt: Format, halves: Expr) -> Expr:
    ptx = f"cvt.rn.satfinite.{fmt.name}x2.f16x2 %0, %1;"
    return separated(_ptx(f"{fmt.name}x2_from_halves", "uint16", ptx, halves))


def _lanes(halves: Expr) -> Expr:
    return reinterpret("uint16x2", halves)


def _word(halves: Sequence[Expr]) -> Expr:
    return reinterpret("uint32", concatenate(halves))


def _ptx(name: str, dtype: str, ptx: str, *args: Expr) -> Expr:
    """Calls a helper of one `asm` statement, whose operands are the result and then the arguments."""
    result, constraint = _C_TYPES[dtype]
    inputs = [_C_TYPES[element_of(arg)] for arg in args]
    parameters = ", ".join(f"{ctype} x{i}" for i, (ctype, _) in enumerate(inputs))
    operands = ", ".join(f'"{letter}"(x{i})' for i, (_, letter) in enumerate(inputs))
    source = (
        f"__forceinline__ __device__ {result} tvm_fp8_{name}({parameters}) {{\n"
        f'  {result} y;\n  asm("{ptx}" : "={constraint}"(y) : {operands});\n  return y;\n}}\n'
    )
    return Call("tirx.cuda.func_call", [StringImm(f"tvm_fp8_{name}"), *args, StringImm(source)], ret_ty=dtype)
