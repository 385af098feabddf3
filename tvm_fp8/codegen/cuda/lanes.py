"""Computes the two or four values of one register together, by arithmetic on the whole word.

    bf16(w & 15) * s,  bf16(w >> 16 & 15) * s     ->     mul2(sub2(w & 0x000f000f | 0x43004300, 128), s)

Every rule gives the bits that the values would have one by one, but for the payload of a NaN. What no rule
covers is computed a value at a time, and then put in its place.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir.prim.expr import BitwiseAnd, BitwiseOr, BitwiseXor, LShift, RShift
from tvm.script import tirx as T

from ...hardware.formats import E4M3, E5M2, E8M0, FORMATS, Format, Specials
from ...hardware.targets import Architecture, Feature
from ...ir import Expr, cast, dtype_of, find, like, op_name, rewrite, static
from ...legalize.values import IF_THEN_ELSE, REINTERPRET, bits_of, convert, from_bits, to_bits

WORD = 32
HELPER = "fp8_ptx_"  # and the parts of the instruction's name, then its immediates, between underscores

_PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2"}
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul)
_FP8_PAIRS = {E4M3.dtype: "e4m3x2", E5M2.dtype: "e5m2x2"}
_REGISTERS = {"uint16": ("unsigned short", "h"), "uint32": ("unsigned", "r"), "float32": ("float", "f")}
_AND_XOR = 0xF0 & 0xCC ^ 0xAA  # lop3's table for a & b ^ c
_INTERLEAVE = 0x3120  # prmt's selector for the bytes of a word's two halves, in turn


def packed(lanes: Sequence[Expr], arch: Architecture, analyzer: Any) -> Expr:
    """A uint32 that holds the values, the first in its lowest bits. All of them are evaluated, even under
    a condition that fails, so their loads must be in bounds."""

    def settled(shift: Any) -> Expr:  # so that lanes which are the same also look it
        distance = static(analyzer.simplify(cast("int64", _uncast(shift.b)), 4))
        return (
            shift
            if distance is None or not 0 <= distance < WORD
            else RShift(shift.a, like(shift.b, distance))
        )

    return _Packer(arch, analyzer).word([rewrite(x, RShift, settled) for x in lanes])


class _Term(NamedTuple):
    """`word << shift & mask`, where a negative shift goes right."""

    word: Expr
    shift: int
    mask: int


@dataclass(frozen=True)
class _Bits:
    """The XOR of some terms and a constant."""

    terms: tuple[_Term, ...] = ()
    constant: int = 0

    @property
    def support(self) -> int:
        """The bits that may be set."""
        return reduce(operator.or_, (term.mask for term in self.terms), self.constant)

    def moved(self, shift: int, mask: int = -1) -> "_Bits":
        def move(bits: int) -> int:
            return (bits << shift if shift >= 0 else bits >> -shift) & mask & _ones(WORD)

        terms = (_Term(x.word, x.shift + shift, move(x.mask)) for x in self.terms)
        return _Bits(tuple(x for x in terms if x.mask), move(self.constant))

    def __xor__(self, other: "_Bits") -> "_Bits":
        """Terms that move one word by one distance become one, which is all that packing gains."""
        terms = list(self.terms)
        for new in other.terms:
            same = (x.shift == new.shift and tvm_ffi.structural_equal(x.word, new.word) for x in terms)
            if (at := next((at for at, found in enumerate(same) if found), None)) is None:
                terms.append(new)
            else:
                terms[at] = new._replace(mask=new.mask ^ terms[at].mask)
        return _Bits(tuple(terms), self.constant ^ other.constant)

    def expr(self) -> Expr:
        moved = [(x.word << _u32(x.shift) if x.shift >= 0 else x.word >> _u32(-x.shift)) for x in self.terms]
        parts = [word & _u32(x.mask) for word, x in zip(moved, self.terms, strict=True)]
        if not parts:
            return _u32(self.constant)
        if self.constant:  # left alone, ptxas takes an instruction for each of the two constants
            parts[0] = pure_ptx(
                "lop3.b32", "uint32", moved[0], _u32(self.terms[0].mask), _u32(self.constant), _AND_XOR
            )
        return reduce(operator.xor, parts)


class _Packer:
    def __init__(self, arch: Architecture, analyzer: Any) -> None:
        self.converts, self.analyzer = arch.has(Feature.CVT_FP8), analyzer

    def word(self, lanes: Sequence[Expr]) -> Expr:
        kind, dtype = type(lanes[0]), dtype_of(lanes[0])
        if all(choices := [*map(_choice, lanes)]):
            return self.chosen(*zip(*choices, strict=True))
        found = self.broadcast(lanes[0]) if dtype in _PAIRS and _alike(lanes) else None
        if found is None and all(type(x) is kind for x in lanes):
            if kind in _ARITHMETIC and dtype in _PAIRS:
                found = self.arithmetic(kind, [x.a for x in lanes], [x.b for x in lanes])
            elif kind is tirx.Cast and len({dtype_of(x.value) for x in lanes}) == 1:
                found = self.converted(dtype, [x.value for x in lanes])
            elif all(op_name(x) == REINTERPRET for x in lanes):
                found, _ = self.unsigned([x.args[0] for x in lanes], WORD // len(lanes)) or (None, 0)
        return self.fields(lanes, WORD // len(lanes)).expr() if found is None else found

    def chosen(self, conditions: Sequence[Expr], thens: Sequence[Expr], others: Sequence[Expr]) -> Expr:
        width = WORD // len(conditions)
        masks = [tirx.Select(x, _u32(_ones(width) << at * width), _u32(0)) for at, x in enumerate(conditions)]
        mask = reduce(operator.or_, masks)
        return self.word(thens) & mask | self.word(others) & (mask ^ _u32(_ones(WORD)))

    def arithmetic(self, kind: type, a: list[Expr], b: list[Expr]) -> Expr:
        dtype = dtype_of(a[0])
        if kind is tirx.Sub and all(isinstance(x, tirx.Cast) for x in a):
            offsets = {x.value if isinstance(x, tirx.FloatImm) else None for x in b}
            offset = offsets.pop() if len(offsets) == 1 else None
            if (
                offset is not None
                and (found := self.integers(dtype, [x.value for x in a], offset)) is not None
            ):
                return found
        if kind is tirx.Mul:
            found = self.scaled(dtype, a, b)
            return _product(dtype, self.word(a), self.word(b)) if found is None else found
        return _fma(dtype, self.word(b), _pair(dtype, 1 if kind is tirx.Add else -1), self.word(a))

    def converted(self, dtype: str, values: list[Expr]) -> Expr | None:
        source = dtype_of(values[0])
        if bits_of(source) > WORD:  # float32 on the way would round twice
            return None
        if dtype in _FP8_PAIRS and self.converts:
            # What is made as pairs of float16 lies 16 bits apart, so a pair is every other value.
            by_halves = (
                source == "float16"
                or bits_of(source) < 8
                or all(self.integers("float16", values[at::2], 0) is not None for at in range(2))
            )
            if not by_halves:
                pairs = [[convert("float32", x) for x in values[at : at + 2][::-1]] for at in (0, 2)]
                return _narrowed(dtype, "f32", *pairs)
            pairs = [[self.word([convert("float16", x) for x in values[at::2]])] for at in range(2)]
            return pure_ptx(
                "prmt.b32", "uint32", _narrowed(dtype, "f16x2", *pairs), _u32(0), _u32(_INTERLEAVE)
            )
        if dtype not in _PAIRS:
            return None
        kinds = {type(x) for x in values}
        if source == "float32" and len(kinds) == 1 and (kind := kinds.pop()) in _ARITHMETIC:
            # float32 has digits enough that rounding to it first changes nothing.
            a, b = ([_held_exactly(dtype, getattr(x, side)) for x in values] for side in "ab")
            if all(x is not None for x in (*a, *b)):
                return self.arithmetic(kind, a, b)
        if source in FORMATS and FORMATS[source].specials is Specials.NONE:
            small, factor = self.widened(dtype, values)
            return _product(dtype, small, _pair(dtype, factor))
        if (source, dtype) == (E8M0.dtype, "bfloat16"):
            return self.powers_of_two(values)
        if (found := self.integers(dtype, values, 0)) is not None:
            return found
        if source in _FP8_PAIRS:
            halves = self.as_halves(values)
            if dtype == "float16":
                return halves
            values = [from_bits("float16", convert("uint16", halves >> _u32(at))) for at in (0, 16)]
        return pure_ptx(
            f"cvt.rn.{_PAIRS[dtype]}.f32", "uint32", *[convert("float32", x) for x in values[::-1]]
        )

    def as_halves(self, pair: list[Expr]) -> Expr:
        """Two values of FP8 as float16."""
        source = dtype_of(pair[0])
        if self.converts:
            codes = convert("uint16", self.fields(pair, 8).expr())
            return pure_ptx(f"cvt.rn.f16x2.{_FP8_PAIRS[source]}", "uint32", codes)
        high = self.fields(pair, 16).moved(8).expr()
        if source == E5M2.dtype:  # float16 cut short
            return high
        # One bit further down, a code reads as a float16 that is 2^8 too small, subnormals included.
        # Only NaN's carries when one is added, and that carry completes float16's exponent of all ones.
        size, signs = high & _u32(0x7F007F00), _u32(0x80008000)
        small = high & signs | (size | size + _u32(0x01000100) & signs) >> _u32(1)
        return _product("float16", small, _pair("float16", 2.0**8))

    def widened(self, dtype: str, values: list[Expr]) -> tuple[Expr, float]:
        """In their new places, its fields read as a value that is too small by this power of two."""
        narrow, wide, codes = FORMATS[dtype_of(values[0])], ml_dtypes.finfo(dtype), self.fields(values, 16)
        up = wide.nmant - narrow.mantissa_bits
        small = codes.moved(up, _twice(narrow.magnitude_mask << up)) ^ codes.moved(
            16 - narrow.bits, _twice(1 << 15)
        )
        return small.expr(), 2.0 ** (wide.maxexp - 1 - narrow.bias)

    def scaled(self, dtype: str, values: list[Expr], scales: list[Expr]) -> Expr | None:
        """Narrow values times `narrow * constant`. If it can, the constant takes `widened`'s factor."""
        (first, *_), constant = scales, getattr(scales[0], "b", None)
        if not isinstance(first, tirx.Mul) or not isinstance(constant, tirx.FloatImm) or not _alike(scales):
            return None
        narrow, scale, wide = _widened_from(values), _widened_from([first.a]), ml_dtypes.finfo(dtype)
        if not (
            narrow and scale and narrow.specials is Specials.NONE and math.frexp(constant.value)[0] == 0.5
        ):
            return None
        small, factor = self.widened(dtype, [x.value for x in values])
        least = float(ml_dtypes.finfo(scale.dtype).smallest_subnormal) * constant.value
        if least < float(wide.tiny) or scale.max * constant.value * factor > float(wide.max):
            return None
        lifted = tirx.Mul(first.a, tirx.const(constant.value * factor, dtype))
        return _product(dtype, small, self.word([lifted] * len(scales)))

    def broadcast(self, value: Expr) -> Expr | None:
        """A scale that is a byte of a word is converted together with another byte, which is wanted next."""
        narrow = find(value, tirx.Cast, lambda x: dtype_of(x.value) in (E4M3.dtype, E8M0.dtype))
        code = self.bits(narrow[0].value, _ones(8)) if len(narrow) == 1 else _Bits()
        if len(code.terms) != 1 or code.constant or code.support != _ones(8) or code.terms[0].shift % 8:
            return None
        (word, shift, _), source = code.terms[0], dtype_of(narrow[0].value)
        apart = 16 if source == E8M0.dtype else 8  # bits, as their conversion likes them

        def beside(bit: int) -> Expr:
            byte = from_bits(source, convert("uint8", word >> _u32(bit)))
            return rewrite(value, tirx.Cast, lambda x: tirx.Cast(x.ty, byte) if x.same_as(narrow[0]) else x)

        pair = self.word([beside(-shift & ~apart), beside(-shift | apart)])
        half = "high" if -shift & apart else "low"  # said this way, the multiplication itself picks it
        text = f"{{.reg .b16 low, high; mov.b32 {{low, high}}, %1; mov.b32 %0, {{{half}, {half}}};}}"
        return _helper(["mov", half], text, "uint32", [pair])

    def powers_of_two(self, codes: list[Expr]) -> Expr:
        """e8m0 is bfloat16's exponent, but for 0, which is a subnormal there, and NaN, which is infinity."""
        exponents = self.fields(codes, 16).moved(ml_dtypes.finfo("bfloat16").nmant).expr()
        finite = pure_ptx("max.bf16x2", "uint32", exponents, _pair("bfloat16", 2.0**-E8M0.bias))
        return _fma("bfloat16", finite, _pair("bfloat16", 0), finite)

    def unsigned(self, lanes: Sequence[Expr], width: int) -> tuple[Expr, int] | None:
        """Sums and multiples of small integers, and the most that a lane holds, if none can overflow."""
        kinds, dtype = {op_name(x) or type(x) for x in lanes}, dtype_of(lanes[0])
        kind, limit = kinds.pop() if len(kinds) == 1 else None, 1 << min(width, bits_of(dtype))
        if not all(dtype_of(x).startswith("uint") and bits_of(dtype_of(x)) <= WORD for x in lanes):
            return None
        if kind is tirx.Cast:
            found = self.unsigned([x.value for x in lanes], width)
        elif kind is BitwiseOr and (a := self.looked_up([x.a for x in lanes], width)):
            b = self.unsigned([x.b for x in lanes], width)
            found = b and (a[0] | b[0], _ones(max(a[1], b[1]).bit_length()))
        elif kind in (tirx.Add, tirx.Mul, BitwiseXor):
            a, b = (self.unsigned([getattr(x, side) for x in lanes], width) for side in "ab")
            if a is None or b is None or (kind is tirx.Mul and {static(x.b) for x in lanes} != {b[1]}):
                return None
            found = {
                tirx.Add: (a[0] + b[0], a[1] + b[1]),
                tirx.Mul: (a[0] * _u32(b[1]), a[1] * b[1]),
                BitwiseXor: (a[0] ^ b[0], _ones(max(a[1], b[1]).bit_length())),
            }[kind]
        else:
            found = self.fields(lanes, width).expr(), max(self.bits(x, _ones(WORD)).support for x in lanes)
        return found if found and found[1] < limit else None

    def looked_up(self, lanes: Sequence[Expr], width: int) -> tuple[Expr, int] | None:
        """As `unsigned`, for four bytes of one table of eight: `uint8(table >> 8 * index)`."""
        shifts = [_uncast(x) for x in lanes]
        if width != 8 or not all(isinstance(x, RShift) and dtype_of(x) == "uint64" for x in shifts):
            return None
        distances = [self.bits(_uncast(x.b), _ones(WORD)) for x in shifts]
        if not _alike([x.a for x in shifts]) or any(x.support & ~0b111000 for x in distances):
            return None
        selector = reduce(operator.xor, (x.moved(4 * at - 3) for at, x in enumerate(distances)))
        indices = selector.expr()
        if [x.shift for x in selector.terms] in ([0], [-16]) and not selector.constant:
            word, shift, mask = selector.terms[0]  # prmt reads 16 bits, so one mask serves both halves
            indices = pure_ptx("and.b32", "uint32", word, _u32(_twice(mask))) >> _u32(-shift)
        halves = [convert("uint32", x) for x in (shifts[0].a, shifts[0].a >> tirx.const(WORD, "uint64"))]
        return pure_ptx("prmt.b32", "uint32", *halves, indices), _ones(8)

    def integers(self, dtype: str, values: list[Expr], offset: float) -> Expr | None:
        """`value - offset`. A small integer is the mantissa of the float whose last bit is worth one."""
        base = 1 << ml_dtypes.finfo(dtype).nmant
        if "int" not in dtype_of(values[0]) or not (abs(offset) <= base and offset % 1 == 0):
            return None
        widths = [bits_of(dtype_of(x)) for x in values]
        if max(widths) > WORD or any(
            self.bits(x, _ones(n)).support >= base for x, n in zip(values, widths, strict=True)
        ):
            return None
        if any(dtype_of(x) == "int8" and self.bits(x, 0x80).support for x in values):
            return None
        biased = self.fields(values, 16) ^ _Bits((), int(_pair(dtype, base)))
        return _fma(dtype, biased.expr(), _pair(dtype, 1), _pair(dtype, -base - offset))

    def fields(self, lanes: Sequence[Expr], width: int) -> _Bits:
        each = (self.bits(x, _ones(width)).moved(at * width) for at, x in enumerate(lanes))
        return reduce(operator.xor, each)

    def bits(self, value: Expr, wanted: int) -> _Bits:
        """Those of the value's bits that are wanted, and zeros for the others."""
        dtype = dtype_of(value)
        wanted &= _ones(min(bits_of(dtype), WORD))
        if (found := next(self._taken_apart(value, dtype, wanted), None)) is not None:
            return found
        word = convert("uint32", value if "int" in dtype else to_bits(value))
        return _Bits((_Term(word, 0, -1),)).moved(0, wanted)

    def _taken_apart(self, value: Expr, dtype: str, wanted: int) -> Iterator[_Bits]:
        """Nothing, unless it only moves and masks bits."""
        if isinstance(value, tirx.IntImm):
            yield _Bits((), int(value) & wanted)
        elif isinstance(value, tirx.FloatImm) and dtype in (*_PAIRS, *FORMATS):
            code = FORMATS[dtype].code(value.value) if dtype in FORMATS else int(_pair(dtype, value.value))
            yield _Bits((), code & wanted)
        elif op_name(value) == REINTERPRET:
            yield self.bits(value.args[0], wanted)
        elif "int" not in dtype:
            return
        elif isinstance(value, tirx.Cast) and "int" in (inner := dtype_of(value.value)):
            sign = 1 << bits_of(inner) - 1
            if inner.startswith("uint") or wanted < 2 * sign or not self.bits(value.value, sign).support:
                yield self.bits(value.value, wanted)
        elif isinstance(value, BitwiseAnd) and (mask := static(value.b)) is not None:
            yield self.bits(value.a, wanted & mask)
        elif isinstance(value, BitwiseOr | BitwiseXor):
            a, b = self.bits(value.a, wanted), self.bits(value.b, wanted)
            if isinstance(value, BitwiseXor) or not a.support & b.support:
                yield a ^ b
        elif isinstance(value, LShift) and (distance := static(self.analyzer.simplify(value.b))) is not None:
            yield self.bits(value.a, wanted >> distance).moved(distance)
        elif isinstance(value, RShift):
            yield from self._shifted_right(value, dtype, wanted)

    def _shifted_right(self, value: Expr, dtype: str, wanted: int) -> Iterator[_Bits]:
        """What depends on the thread in the distance is the same for all values, so it goes first."""
        distance = self.analyzer.simplify(cast("int64", _uncast(value.b)), 4)
        least = self.analyzer.const_int_bound(distance).min_value
        inside = 0 <= least < WORD and wanted << least < 1 << min(bits_of(dtype), WORD)
        if not (inside or (0 <= least < WORD and dtype.startswith("uint") and bits_of(dtype) <= WORD)):
            return
        rest = self.analyzer.simplify(distance - least, 4)
        if static(rest) == 0:
            yield self.bits(value.a, wanted << least).moved(-least)
        else:
            word = convert("uint32", RShift(value.a, cast(dtype, rest)))
            yield _Bits((_Term(word, 0, -1),)).moved(0, wanted << least & _ones(bits_of(dtype))).moved(-least)


def _choice(value: Expr) -> tuple[Expr, Expr, Expr] | None:
    if isinstance(value, tirx.Select):
        return value.condition, value.true_value, value.false_value
    return tuple(value.args) if op_name(value) == IF_THEN_ELSE else None


def _alike(values: Sequence[Expr]) -> bool:
    return all(tvm_ffi.structural_equal(x, values[0]) for x in values[1:])


def _widened_from(values: Sequence[Expr]) -> Format | None:
    sources = {dtype_of(x.value) if isinstance(x, tirx.Cast) else "" for x in values}
    return FORMATS.get(sources.pop()) if len(sources) == 1 else None


def _held_exactly(dtype: str, widened: Expr) -> Expr | None:
    """A float32 as that 16-bit type, if it was widened from one whose values that type has."""
    source = dtype_of(widened.value) if isinstance(widened, tirx.Cast) else "float32"
    fits = source == dtype or (bits_of(source) <= 8 and (source, dtype) != (E8M0.dtype, "float16"))
    return convert(dtype, widened.value) if fits else None


def _uncast(distance: Expr) -> Expr:
    """A shift's distance fits every integer type."""
    is_integer = isinstance(distance, tirx.Cast) and "int" in dtype_of(distance.value)
    return _uncast(distance.value) if is_integer else distance


def _product(dtype: str, a: Expr, b: Expr) -> Expr:
    return _fma(dtype, a, b, _pair(dtype, -0.0))


def _fma(dtype: str, a: Expr, b: Expr, c: Expr) -> Expr:
    """Before Hopper it is the only arithmetic on pairs of bfloat16, and it is as quick as any."""
    return pure_ptx(f"fma.rn.{_PAIRS[dtype]}", "uint32", a, b, c)


def _narrowed(dtype: str, source: str, low: list[Expr], high: list[Expr]) -> Expr:
    """Two conversions to FP8. In one statement, ptxas lets the second join their halves."""
    instruction, count = f"cvt.rn.satfinite.{_FP8_PAIRS[dtype]}.{source}", len(low)
    first, second = (", ".join(f"%{start + at}" for at in range(count)) for start in (1, 1 + count))
    text = f"{{.reg .b16 a, b; {instruction} a, {first}; {instruction} b, {second}; mov.b32 %0, {{a, b}};}}"
    return _helper(["twice", *instruction.split(".")], text, "uint32", [*low, *high])


def pure_ptx(instruction: str, result: str, *arguments: Expr) -> Expr:
    """As a function of its operands alone, so that the compiler computes a scale only once."""
    immediates = [str(x) for x in arguments if isinstance(x, int)]  # they come last
    operands = arguments[: len(arguments) - len(immediates)]
    places = ", ".join([*(f"%{at}" for at in range(len(operands) + 1)), *immediates])
    return _helper([*instruction.split("."), *immediates], f"{instruction} {places};", result, operands)


def _helper(words: list[str], text: str, result: str, operands: Sequence[Expr]) -> Expr:
    name, (returned, out) = HELPER + "_".join(words), _REGISTERS[result]
    kinds = [_REGISTERS[dtype_of(x)] for x in operands]
    parameters = ", ".join(f"{ctype} x{at}" for at, (ctype, _) in enumerate(kinds))
    inputs = ", ".join(f'"{letter}"(x{at})' for at, (_, letter) in enumerate(kinds))
    body = f'{returned} y; asm("{text}" : "={out}"(y) : {inputs}); return y;'
    source = f"__forceinline__ __device__ {returned} {name}({parameters}) {{ {body} }}\n"
    return T.cuda.func_call(name, *operands, source_code=source, return_type=result)


def _pair(dtype: str, value: float) -> Expr:
    return _u32(_twice(int(np.array(value).astype(dtype).view("uint16"))))


def _twice(half: int) -> int:
    return half << 16 | half


def _ones(count: int) -> int:
    return (1 << count) - 1


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")
