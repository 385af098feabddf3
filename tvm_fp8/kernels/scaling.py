"""The kernels behind `quantize` and `dequantize`, as plain PrimFuncs. docs/quantize.md has the numerics.

A matrix is (batch, rows, columns), and its scales are (batch, blocks down, blocks across) with any strides.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ..hardware.formats import E4M3, FORMATS, Specials
from ..ir import Buffer, Expr, Stmt, all_of, cast, ceil_div, when
from ..ir.blocks import make_nest, with_nests
from ..legalize.values import from_bits, is_number, to_bits
from ..schedule.blockwise import AMAX, ELEMENTS, RESULT
from .weights import CODES

# Fields of a float32.
_MANTISSA = 0x007F_FFFF
_EXPONENT = 0x7F80_0000
_MAGNITUDE = _NAN = 0x7FFF_FFFF
_SMALLEST_NORMAL = 2.0**-126
_INT4_MAX = 7  # -8 is left out, so that the values are symmetric
_EXPONENT_UNIT = 1 << 24  # once the sign is shifted out


@dataclass(frozen=True)
class ScalingSpec:
    """All that tells one such kernel from another. The number of rows is symbolic."""

    columns: int
    block: tuple[int, int]  # may overhang the matrix
    wide: str  # the dtype of the values
    narrow: str  # the dtype of their quotients
    scale_dtype: str = "float32"
    power_of_two: bool = False
    batched: bool = False  # else the batch is 1
    column_major: bool = False  # the input is stored as (batch, columns, rows)
    spread: bool = False  # FP6 or FP4 is stored as uint8, a code a byte, as NumPy has it
    two_levels: bool = False  # the tensor has a float32 scale too, as in NVFP4


def quantize_func(spec: ScalingSpec) -> tirx.PrimFunc:
    """`main(x, scales, [tensor's scale], q)`: finds each block's scale, and divides by it."""
    f, tensor = _Definition(spec, spec.wide), _tensor_scale(spec)
    scale = f.scale(f.element, *tensor)
    scales = f.per_block("scales", f.scales(), lambda *at: scale[at].astype(spec.scale_dtype))
    if tensor:
        scale = f.per_block("divisor", f.temporary("float32"), lambda *at, own=scale: own[at] * tensor[0][0])
    return f.function(scales, *tensor, f.quotients(scale))


def dequantize_func(spec: ScalingSpec) -> tirx.PrimFunc:
    """`main(q, scales, [tensor's scale], x)`. In a batch, each matrix may have its own of the latter."""
    f = _Definition(spec, _stored(spec))
    count = tirx.Var("count", "int64") if spec.batched else 1
    tensor = [tirx.decl_buffer((count,), x.dtype, x.name) for x in _tensor_scale(spec)]
    scales = f.scales()
    scale = f.per_block("scale", f.temporary("float32"), lambda *at: scales[at].astype("float32"))

    def product(code: Expr, at: tuple[Expr, ...]) -> Expr:
        if spec.spread and spec.narrow not in FORMATS:
            code = CODES[spec.narrow](code.astype("uint32") & 15, "float32")
        elif spec.spread:
            code = from_bits(spec.narrow, code)
        value = code.astype("float32") * scale[at]
        return (value * tensor[0][at[0] % count] if tensor else value).astype(spec.wide)

    return f.function(scales, *tensor, f.result(spec.wide, product))


# What shares a scale may be more than one block of threads can hold. Then quantizing takes three kernels.


def peaks_func(spec: ScalingSpec) -> tirx.PrimFunc:
    """`main(x, maxima)`: a uint32 for each block, which grows with its largest magnitude."""
    f = _Definition(spec, spec.wide)
    amax = f.amax(f.element)
    return f.function(f.per_block("maxima", f.scales("uint32"), lambda *at: amax[at]))


def scales_func(narrow: str, power_of_two: bool, two_levels: bool = False) -> tirx.PrimFunc:
    """`main(maxima, scales)`: one scale for each row of maxima. Of `two_levels`, this is the tensor's."""
    spec = ScalingSpec(0, (1, 1), "float32", narrow, power_of_two=power_of_two, two_levels=two_levels)
    rows, count = tirx.Var("rows", "int64"), tirx.Var("count", "int64")
    maxima = tirx.decl_buffer((rows, count), "uint32", "maxima")
    amax, scales = tirx.decl_buffer((rows,), "uint32", AMAX), tirx.decl_buffer((rows,), "float32", "scales")
    nests = [
        make_nest(
            AMAX, [rows], [count], lambda i, j: tirx.BufferStore(amax, tirx.max(amax[i], maxima[i, j]), [i])
        ),
        make_nest("scales", [rows], [], lambda i: tirx.BufferStore(scales, _scale_of(spec, amax[i]), [i])),
    ]
    return _function([maxima, scales], nests, [amax])


def divide_func(spec: ScalingSpec) -> tirx.PrimFunc:
    """`main(x, scales, q)`, with the scales given."""
    f = _Definition(spec, spec.wide)
    scales = f.scales()
    return f.function(
        scales, f.quotients(f.per_block("scale", f.temporary("float32"), lambda *at: scales[at]))
    )


class Quantizer:
    """The stages that give each block its scale. `element` takes a block's indices, then one within it."""

    def __init__(self, spec: ScalingSpec, blocks: tuple[Expr, ...]) -> None:
        self.spec, self.blocks = spec, blocks
        self.size = cast("int64", spec.block[0] * spec.block[1])
        self.nests: list[Stmt] = []
        self.allocated: list[Buffer] = []

    def temporary(self, dtype: str, *inner: Expr) -> Buffer:
        self.allocated.append(
            tirx.decl_buffer((*self.blocks, *inner), dtype, f"temporary{len(self.allocated)}")
        )
        return self.allocated[-1]

    def per_block(self, name: str, buffer: Buffer, value: Callable[..., Expr]) -> Buffer:
        self.nests.append(
            make_nest(name, self.blocks, (), lambda *at: tirx.BufferStore(buffer, value(*at), at))
        )
        return buffer

    def amax(self, element: Callable[..., Expr]) -> Buffer:
        amax = self.temporary("uint32")

        def step(*at: Expr) -> Stmt:
            key = _magnitude_key(self.spec, element(*at).astype("float32"))
            return tirx.BufferStore(amax, tirx.max(amax[at[:-1]], key), at[:-1])

        self.nests.append(make_nest(AMAX, self.blocks, [self.size], step))
        return amax

    def scale(self, element: Callable[..., Expr], tensor: Buffer = None) -> Buffer:
        amax, scale = self.amax(element), self.temporary("float32")
        return self.per_block("scale", scale, lambda *at: _scale_of(self.spec, amax[at], tensor))

    def quotient(self, element: Expr, scale: Expr, by_reciprocal: bool) -> Expr:
        """A reciprocal is quicker, but exact only for a power of two."""
        x = element.astype("float32")
        ratio = x * (1 / scale) if by_reciprocal else x / scale
        if self.spec.narrow not in FORMATS:  # an integer cannot be NaN, and it may not be made from one
            code = tirx.Select(is_number(scale), tirx.nearbyint(ratio), float(_INT4_MAX)).astype("int32")
            return (code & 15 if self.spec.spread else code).astype(_stored(self.spec))
        code = ratio.astype(self.spec.narrow)
        return to_bits(code) if self.spec.spread else code


class _Definition(Quantizer):
    """Every stage is indexed [batch, block down, block across], and then by the element of the block."""

    def __init__(self, spec: ScalingSpec, dtype: str) -> None:
        batch = tirx.Var("batch", "int64") if spec.batched else cast("int64", 1)
        rows, columns = tirx.Var("rows", "int64"), cast("int64", spec.columns)
        self.shape = (batch, rows, columns)
        height, width = spec.block
        super().__init__(spec, (batch, ceil_div(rows, height), ceil_div(columns, width)))
        self.input = tirx.decl_buffer(
            (batch, columns, rows) if spec.column_major else self.shape, dtype, "input"
        )
        self.elements = self.temporary(dtype, self.size)

        def fetch(*at: Expr) -> Stmt:
            (b, i, j), inside = self._place(*at)
            value = self.input[b, j, i] if spec.column_major else self.input[b, i, j]
            return tirx.BufferStore(self.elements, tirx.if_then_else(inside, value, tirx.const(0, dtype)), at)

        self.nests.append(make_nest(ELEMENTS, self.elements.shape, (), fetch))

    def element(self, *at: Expr) -> Expr:
        return self.elements[at]

    def scales(self, dtype: str | None = None) -> Buffer:
        strides = [tirx.Var(f"stride{at}", "int64") for at in range(len(self.blocks))]
        return tirx.decl_buffer(self.blocks, dtype or self.spec.scale_dtype, "scales", strides=strides)

    def quotients(self, scale: Buffer) -> Buffer:
        spec = self.spec
        return self.result(_stored(spec), lambda x, at: self.quotient(x, scale[at], spec.power_of_two))

    def result(self, dtype: str, value: Callable[[Expr, tuple[Expr, ...]], Expr]) -> Buffer:
        output = tirx.decl_buffer(self.shape, dtype, "output")

        def store(*at: Expr) -> Stmt:
            place, inside = self._place(*at)
            return when(inside, tirx.BufferStore(output, value(self.elements[at], at[:-1]), place))

        self.nests.append(make_nest(RESULT, self.elements.shape, (), store))
        return output

    def function(self, *parameters: Buffer) -> tirx.PrimFunc:
        return _function([self.input, *parameters], self.nests, self.allocated)

    def _place(self, batch: Expr, down: Expr, across: Expr, element: Expr) -> tuple[tuple[Expr, ...], Expr]:
        height, width = self.spec.block
        i = down * height + element // width if height > 1 else down
        j = across * width + (element % width if height > 1 else element)
        return (batch, i, j), all_of([i < self.shape[1], j < self.shape[2]])


def _function(parameters: list[Buffer], nests: list[Stmt], allocated: list[Buffer]) -> tirx.PrimFunc:
    empty = tirx.PrimFunc(parameters, tirx.Evaluate(0))
    return with_nests(empty, nests, allocated).with_attr({"global_symbol": "main", "tirx.noalias": True})


def _stored(spec: ScalingSpec) -> str:
    return "uint8" if spec.spread else "int8" if spec.narrow == "int4" else spec.narrow


def _tensor_scale(spec: ScalingSpec) -> list[Buffer]:
    return [tirx.decl_buffer((1,), "float32", "tensor")] if spec.two_levels else []


def _key_of_zero(spec: ScalingSpec) -> int:
    """Adding one to the exponent wraps infinities and NaN around, to below zero: they set no scale.

    A format that has no NaN can only report them through the scale, so there they stay on top.
    """
    has_nan = spec.narrow in FORMATS and FORMATS[spec.narrow].specials is not Specials.NONE
    return _EXPONENT_UNIT if has_nan else 0


def _magnitude_key(spec: ScalingSpec, value: Expr) -> Expr:
    """An integer that orders magnitudes. Unlike the maximum of floats, its maximum is the same everywhere."""
    # TVM bug: it tells LLVM that unsigned sums never wrap. So the shift does the wrapping.
    return ((to_bits(value) & _MAGNITUDE) + (_key_of_zero(spec) >> 1)) << 1


def _scale_of(spec: ScalingSpec, amax: Expr, tensor: Buffer = None) -> Expr:
    """With `two_levels`, it is the tensor's, unless that is given."""
    zero = tirx.const(_key_of_zero(spec), "uint32")
    largest = (tirx.max(amax, zero) >> 1) - (zero >> 1)
    # TVM multiplies by a constant's reciprocal. In float64 that still rounds as float32's quotient does.
    most, least = FORMATS[spec.narrow].max if spec.narrow in FORMATS else _INT4_MAX, _SMALLEST_NORMAL
    if spec.two_levels and tensor is None:  # the product of the two must be a normal number too
        most, least = most * E4M3.max, least / E4M3.magnitude(1)
    ratio = (from_bits("float32", largest).astype("float64") / tirx.const(most, "float64")).astype("float32")
    if tensor is not None:
        ratio, least = (ratio / tensor[0]).astype(E4M3.dtype).astype("float32"), E4M3.magnitude(1)
    bits = to_bits(tirx.max(ratio, tirx.const(least, "float32")))
    if spec.power_of_two:
        bits = (bits + _MANTISSA) & _EXPONENT
    bits = tirx.Select(largest >= _EXPONENT, tirx.const(_NAN, "uint32"), bits)
    return tirx.Select(amax <= zero, tirx.const(1, "float32"), from_bits("float32", bits))
