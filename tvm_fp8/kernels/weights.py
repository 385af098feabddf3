"""Narrow weights: where a value's bits lie, and what they mean. A format is a row of `CODES`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from ..hardware.formats import E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0
from ..ir import Expr, bits, cast, ceil_div
from ..legalize.values import from_bits
from ..match.decode import SPAN

WORD = 32  # bits
QUAD = 4  # the neighbouring threads that share a row of an MMA's operand
ZERO_DTYPE = "float16"  # of zero points as they are stored
HALVES = ("bfloat16", "float16")
_PITCH = 128  # bits: rows of scales start on 16 bytes, so that TMA can fetch them


def _float(dtype: str) -> Callable[[Expr, str], Expr]:
    return lambda code, wide: from_bits(dtype, code.astype("uint8")).astype(wide)


def _signed(width: int) -> Callable[[Expr, str], Expr]:
    half = 1 << width - 1
    return lambda code, wide: (code ^ _u32(half)).astype(wide) - tirx.const(half, wide)


def _unsigned(code: Expr, wide: str) -> Expr:
    return code.astype(wide)


# dtype -> (a code as uint32, a float type that holds every value) -> its value
CODES: dict[str, Callable[[Expr, str], Expr]] = {
    **{fmt.dtype: _float(fmt.dtype) for fmt in (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E2M1)},
    "int4": _signed(4),
    "uint4": _unsigned,
    "int8": _signed(8),
    "uint8": _unsigned,
}


def _sign_and_magnitude(code: Expr) -> Expr:
    negative = code >> _u32(3)
    return (code ^ negative * _u32(0x0F)) + negative * _u32(0x81)


# dtype -> (a code -> the bits of an e4m3, the factor by which that is too small).
# Up to 15, e4m3's values are proportional to their codes.
_AS_E4M3: dict[str, tuple[Callable[[Expr], Expr], float]] = {
    E2M1.dtype: (lambda code: (code & _u32(8)) << _u32(4) | (code & _u32(7)) << _u32(2), 2.0**6),
    "int4": (_sign_and_magnitude, 2.0**9),
    "uint4": (lambda code: code, 2.0**9),
}
# With one of these e8m0 codes as its scale, every FP4 value but 0 is a normal e4m3.
FOLDED_SCALES = range(E8M0.bias - 5, E8M0.bias + 7)
_NVFP4_HEADROOM = 2.0**7  # a scale that is smaller by this widens its values in the same multiplication


def _scaled_e4m3(magnitude: Expr, sign: Expr, scale: Expr) -> Expr:
    """The bits of an FP4 value times one of `FOLDED_SCALES`, by a table of its eight magnitudes."""
    sizes = np.arange(8, dtype="uint8").view(E2M1.dtype).astype("float32")
    first, second = (
        (sizes * 2.0 ** (x - E8M0.bias)).astype(E4M3.dtype).view("<u4") for x in FOLDED_SCALES[:2]
    )
    low, high = (
        (scale * _u32(int(step)) + _u32(int(start))).astype("uint64")
        for start, step in zip(first - FOLDED_SCALES[0] * (second - first), second - first, strict=True)
    )
    table = high << tirx.const(WORD, "uint64") | low
    return (table >> (magnitude << _u32(3)).astype("uint64")).astype("uint8") | (sign << _u32(7)).astype(
        "uint8"
    )


class Layout(Enum):
    """Of the values in 32-bit words."""

    LOW_FIRST = "rows, with the first value of a byte in its low bits"
    HIGH_FIRST = "rows, with the first value of a byte in its high bits"
    # (spans of K, rows, words). A thread finds its part of a span in neighbouring words, and the values of
    # one register of the MMA at the distances that they will have there.
    PAIRS = "for 16-bit MMAs"
    QUADS = "for 8-bit MMAs"
    # As those two, for FP4, with the bits of a value apart.
    SPREAD_PAIRS = "three values of four have their sign and their magnitude as far apart as bfloat16 has"
    INDEXED_QUADS = "the magnitudes of a register are side by side, and the scales are `FOLDED_SCALES`"

    @property
    def run(self) -> int:
        """The neighbours along K that share a register, or 0 if it is not laid out for MMAs."""
        return {Layout.PAIRS: 2, Layout.SPREAD_PAIRS: 2, Layout.QUADS: 4, Layout.INDEXED_QUADS: 4}.get(
            self, 0
        )


class Field(NamedTuple):
    """Some neighbouring bits of a code."""

    low: int  # the first of them
    width: int
    shift: Any  # where that lies in the word


@dataclass(frozen=True)
class WeightSpec:
    """A weight's value is `(code - zero) * scale`. K is padded with zeros to whole spans."""

    dtype: str  # a key of CODES
    bits: int  # that a value takes in memory
    layout: Layout
    group: int = SPAN  # the values of a row that share a scale and a zero point
    scale: str | None = None  # its dtype
    zero: bool = False

    def words_shape(self, n: Any, k: int) -> tuple[Any, ...]:
        spans, each = ceil_div(k, SPAN), SPAN * self.bits // WORD
        return (spans, n, each) if self.layout.run else (n, spans * each)

    def groups_shape(self, n: int, k: int, dtype: str) -> tuple[tuple[int, int], str]:
        """How scales or zero points are stored: transposed, and if they are bytes, four to a word."""
        groups, stored = ceil_div(k, SPAN) * SPAN // self.group, "uint32" if bits(dtype) == 8 else dtype
        unit = _PITCH // bits(stored)
        return (groups * bits(dtype) // bits(stored), ceil_div(n, unit) * unit), stored

    def folds(self, operand: str) -> bool:
        """Whether the operand's type holds a value times its scale exactly. Else the sums are scaled."""
        if self.layout is Layout.INDEXED_QUADS and operand == E4M3.dtype:
            return True
        return (self.scale, operand) in {(E8M0.dtype, "bfloat16"), *((E4M3.dtype, x) for x in HALVES)}

    def place(self, row: Expr, k: Expr) -> tuple[tuple[Expr, ...], list[Field]]:
        """The indices of a value's word, and where its bits are there."""
        each, run, width = WORD // self.bits, self.layout.run, bits(self.dtype)
        if self.layout is Layout.HIGH_FIRST:
            return (row, k // each), [Field(0, width, k % each // 2 * 8 + (1 - k % 2) * self.bits)]
        if not run:
            return (row, k // each), [Field(0, width, k % each * self.bits)]
        lane, thread, register = k % run, k // run % QUAD, k % SPAN // (run * QUAD)
        word = thread * self.bits + register // (each // run)
        return (k // SPAN, row, word), self._fields(lane, register % (each // run))

    def values_of(self, span: Expr, word: Expr) -> list[tuple[Expr, Field]]:
        """The inverse of `place`: each field of a word, with the k of its value."""
        run = self.layout.run
        registers, thread = WORD // self.bits // run, word // self.bits
        return [
            (span * SPAN + ((word % self.bits * registers + at) * QUAD + thread) * run + lane, field)
            for at in range(registers)
            for lane in range(run)
            for field in self._fields(lane, at)
        ]

    def _fields(self, lane: Any, register: Any) -> list[Field]:
        run = self.layout.run
        if self.layout is Layout.INDEXED_QUADS:
            return [Field(0, 3, register * 16 + lane * 4), Field(3, 1, lane * 8 + 7 - register * 4)]
        if (
            self.layout is Layout.SPREAD_PAIRS
        ):  # each lies three below the last, but the fourth fills the gaps
            shifts = (6 + register * 13) % 16, (7 + register * 9) % 12, (6 + register * 5) % 8 + 9
            return [Field(*x, lane * 16 + y) for x, y in zip(((0, 1), (1, 2), (3, 1)), shifts, strict=True)]
        if "float8" in self.dtype:  # the instruction that widens FP8 takes neighbours
            return [Field(0, self.bits, (register * run + lane) * self.bits)]
        return [Field(0, self.bits, lane * (WORD // run) + register * self.bits)]


class Weight:
    """The arguments that hold one, and its values. Each is indexed [groups of rows..., row, k]."""

    def __init__(self, spec: WeightSpec, lead: tuple[Expr, ...], n: int, k: int) -> None:
        def argument(shape: tuple[Any, ...], dtype: str, name: str) -> te.Tensor:
            return te.placeholder((*lead, *(cast("int64", x) for x in shape)), dtype, name)

        self.spec, self.shape = spec, (*lead, cast("int64", n), cast("int64", k))
        self.words = argument(spec.words_shape(n, k), "uint32", "words")
        self.scales = argument(*spec.groups_shape(n, k, spec.scale), "scales") if spec.scale else None
        self.zeros = argument(*spec.groups_shape(n, k, ZERO_DTYPE), "zeros") if spec.zero else None

    @property
    def arguments(self) -> list[te.Tensor]:
        return [x for x in (self.words, self.scales, self.zeros) if x is not None]

    def fields(self, *at: Expr) -> dict[int, Expr]:
        """The parts of a code that lie apart, by their lowest bits."""
        indices, fields = self.spec.place(*at[-2:])
        return {x.low: _field(self.words[(*at[:-2], *indices)], x.shift, x.width) for x in fields}

    def code(self, *at: Expr) -> Expr:
        return reduce(or_, [x << _u32(low) if low else x for low, x in self.fields(*at).items()])

    def value(self, dtype: str, *at: Expr) -> Expr:
        """Without its scale."""
        wide = dtype if bits(dtype) >= 16 else "float16"
        value = CODES[self.spec.dtype](self.code(*at), wide)
        if self.zeros is not None:
            value -= self.zeros[(*at[:-2], at[-1] // self.spec.group, at[-2])].astype(wide)
        return value.astype(dtype)

    def scale(self, *at: Expr) -> Expr:
        """Of a group: the last index counts those."""
        assert self.scales is not None and self.spec.scale
        *lead, row, group = at
        if bits(self.spec.scale) > 8:
            return self.scales[(*lead, group, row)]
        return from_bits(self.spec.scale, self.scale_code(*at).astype("uint8"))

    def scale_code(self, *at: Expr) -> Expr:
        """Likewise, where a scale is a byte."""
        assert self.scales is not None
        *lead, row, group = at
        return _field(self.scales[(*lead, group // 4, row)], group % 4 * 8, 8)

    def operand(self, dtype: str) -> tuple[te.Tensor, float]:
        """What the tensor cores take, with the scales if it `folds` them; and a factor that it lacks."""
        spec, factor = self.spec, 1.0
        as_bits = (
            _AS_E4M3.get(spec.dtype) if dtype == E4M3.dtype and not (spec.zero or spec.folds(dtype)) else None
        )
        if (spec.scale, dtype) == (E4M3.dtype, "bfloat16"):
            factor = _NVFP4_HEADROOM

        def element(*at: Expr) -> Expr:
            if as_bits:
                return from_bits(dtype, as_bits[0](self.code(*at)).astype("uint8"))
            if dtype == E4M3.dtype and spec.folds(dtype):
                magnitude, sign = self.fields(*at).values()
                scale = self.scale_code(*at[:-1], at[-1] // spec.group)
                return from_bits(dtype, _scaled_e4m3(magnitude, sign, scale))
            value = self.value(dtype, *at)
            if spec.folds(dtype):
                scale = self.scale(*at[:-1], at[-1] // spec.group).astype(dtype)
                value *= scale if factor == 1 else scale * tirx.const(1 / factor, dtype)
            return value

        return te.compute(self.shape, element, "weight"), as_bits[1] if as_bits else factor


def pack_func(source: WeightSpec, packed: WeightSpec, n: int, k: int) -> tirx.PrimFunc:
    """`main(words, packed)`, for a batch of weights: from rows to the layout for MMAs."""
    lead = (te.var("batch", "int64"),)
    weight = Weight(source, lead, n, k)

    def word(batch: Expr, span: Expr, row: Expr, at: Expr) -> Expr:
        fields = [(weight.code(batch, row, k), x) for k, x in packed.values_of(span, at)]
        return reduce(or_, [_field(code, x.low, x.width) << _u32(x.shift) for code, x in fields])

    shape = (*lead, *(cast("int64", x) for x in packed.words_shape(n, k)))
    return _function([weight.words, te.compute(shape, word, "packed")])


def extremes_func(spec: WeightSpec, n: int, k: int) -> tirx.PrimFunc:
    """`main(words, scales, top, spread)`, for a batch of MXFP4: each row's greatest scale, as its code, and
    how far below that its least is. The scales of zeros do not count, and a NaN is far from anything."""
    weight = Weight(spec, (te.var("batch", "int64"),), n, k)

    def greatest(name: str, of: Callable[[Expr], Expr]) -> te.Tensor:
        def each(batch: Expr, row: Expr) -> Expr:
            at = te.reduce_axis((cast("int64", 0), weight.shape[-1]), "k")
            scale = weight.scale_code(batch, row, at // spec.group).astype("int32")
            counted = tirx.Select(weight.code(batch, row, at) & _u32(E2M1.magnitude_mask) > 0, of(scale), 0)
            return te.max(tirx.Select(scale < E8M0.nan_code, counted, E8M0.nan_code), at)

        return te.compute(weight.shape[:-1], each, name)

    top, depth = greatest("top", lambda x: x), greatest("depth", lambda x: E8M0.nan_code - x)
    spread = te.compute(top.shape, lambda *at: top[at] + depth[at] - E8M0.nan_code, "spread")
    return _function([*weight.arguments, top, spread])


def rebase_func(spec: WeightSpec, n: int, k: int) -> tirx.PrimFunc:
    """`main(scales, top, folded, rest)`, for a batch: e8m0 scales as `FOLDED_SCALES` times one a row."""
    weight = Weight(spec, (te.var("batch", "int64"),), n, k)
    top, (first, *_, last) = te.placeholder(weight.shape[:-1], "int32", "top"), FOLDED_SCALES
    assert weight.scales is not None

    def excess(batch: Expr, row: Expr) -> Expr:
        return tirx.max(top[batch, tirx.min(row, n - 1)] - last, -first)

    def word(batch: Expr, span: Expr, row: Expr) -> Expr:
        codes = [weight.scale_code(batch, row, span * 4 + at).astype("int32") for at in range(4)]
        codes = [tirx.min(tirx.max(x - excess(batch, row), first), last) for x in codes]
        return reduce(or_, [x.astype("uint32") << _u32(at * 8) for at, x in enumerate(codes)])

    def rest(*at: Expr) -> Expr:
        return from_bits(E8M0.dtype, (excess(*at) + E8M0.bias).astype("uint8")).astype("float32")

    results = te.compute(weight.scales.shape, word, "folded"), te.compute(top.shape, rest, "rest")
    return _function([weight.scales, top, *results])


def unpack_func(spec: WeightSpec, n: int, k: int, block: tuple[int, int] | None, dtype: str) -> tirx.PrimFunc:
    """`main(words, [scales], [zeros], [coarse], out)`, for a batch. Each `block` has one more scale."""
    lead = (te.var("batch", "int64"),)
    weight = Weight(spec, lead, n, k)
    counts = [cast("int64", ceil_div(x, size)) for x, size in zip((n, k), block or (), strict=False)]
    coarse = [te.placeholder((*lead, *counts), "float32", "coarse")] if block else []

    def element(batch: Expr, row: Expr, at: Expr) -> Expr:
        value = weight.value("float32", batch, row, at)
        if spec.scale:
            value *= weight.scale(batch, row, at // spec.group).astype("float32")
        return (value * coarse[0][batch, row // block[0], at // block[1]] if block else value).astype(dtype)

    return _function([*weight.arguments, *coarse, te.compute(weight.shape, element, "out")])


def codes_func(spec: WeightSpec, n: int, k: int) -> tirx.PrimFunc:
    """`main(words, codes)`, for a batch: the inverse of `pack_func`, with a byte for each code."""
    weight = Weight(spec, (te.var("batch", "int64"),), n, k)
    codes = te.compute(weight.shape, lambda *at: weight.code(*at).astype("uint8"), "codes")
    return _function([weight.words, codes])


def cast_func(source: str, dtype: str) -> tirx.PrimFunc:
    """`main(x, y)`, on flat arrays. A 4-bit integer comes in a byte of its own."""
    x = te.placeholder((te.var("size", "int64"),), "uint8" if bits(source) < 8 else source, "x")

    def value(at: Expr) -> Expr:
        return CODES[source](_field(x[at], 0, bits(source)), "float32") if bits(source) < 8 else x[at]

    return _function([x, te.compute(x.shape, lambda at: value(at).astype("float32").astype(dtype), "y")])


def exchange_func() -> tirx.PrimFunc:
    """`main(x, y)`, on flat arrays of bytes: exchanges the halves of each."""
    x = te.placeholder((te.var("size", "int64"),), "uint8", "x")

    def byte(at: Expr) -> Expr:
        return (_field(x[at], 0, 4) << _u32(4) | _field(x[at], 4, 4)).astype("uint8")

    return _function([x, te.compute(x.shape, byte, "y")])


def unsigned_func() -> tirx.PrimFunc:
    """`main(x, y)`, on flat arrays of e4m3's codes: -0 becomes 0, and any other with a sign becomes NaN."""
    x, sign = te.placeholder((te.var("size", "int64"),), "uint8", "x"), _u32(E4M3.magnitude_mask + 1)

    def code(at: Expr) -> Expr:
        old = x[at].astype("uint32")
        return tirx.Select(old > sign, _u32(E4M3.nan_code), old % sign).astype("uint8")

    return _function([x, te.compute(x.shape, code, "y")])


def _function(arguments: list[te.Tensor]) -> tirx.PrimFunc:
    return te.create_prim_func(arguments).with_attr("global_symbol", "main")


def _field(word: Expr, shift: Expr, width: int) -> Expr:
    return word.astype("uint32") >> cast("uint32", shift) & _u32((1 << width) - 1)


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")
