"""Replaces casts of narrow floats by a vendor's instructions, which all convert two values at a time."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from tvm import tirx

from ..hardware.formats import Format
from ..ir import Expr, rewrite
from ..legalize.values import concatenate, format_of, from_bits, lanes_of, let, pick, reinterpret, to_bits


class PairConverter(Protocol):
    """A vendor's module. Two codes travel in a uint16, the first in its low byte."""

    def widen(self, fmt: Format, codes: Expr) -> Expr:
        """A float32x2."""

    def narrow(self, fmt: Format, first: Expr, second: Expr) -> Expr:
        """The codes of two float32."""


def convert_natively(func: tirx.PrimFunc, formats: Collection[Format], pairs: PairConverter) -> tirx.PrimFunc:
    """Follows compute legalization, which leaves only casts to and from float32."""

    def rule(cast: tirx.Cast) -> Expr:
        if (source := format_of(cast.value)) and source in formats:
            return by_pairs(lambda codes: pairs.widen(source, joined(codes)), to_bits(cast.value))
        if (fmt := format_of(cast)) and fmt in formats:
            codes = by_pairs(lambda wide: separated(pairs.narrow(fmt, *wide)), cast.value)
            return from_bits(fmt.dtype, codes)
        return cast

    return func.with_body(rewrite(func.body, tirx.Cast, rule))


def by_pairs(operation: Callable[..., Expr], *operands: Expr) -> Expr:
    """`operation` maps two lanes of each operand to a vector of two. An odd lane pairs with itself."""
    lanes = lanes_of(operands[0])

    def apply(held: Sequence[Expr]) -> Expr:
        if len(held) < len(operands):
            return let(operands[len(held)], lambda value: apply([*held, value]))
        pairs = [(first, min(first + 1, lanes - 1)) for first in range(0, lanes, 2)]
        results = [operation(*([pick(value, [k]) for k in pair] for value in held)) for pair in pairs]
        return pick(concatenate(results), range(lanes))

    return apply([])


def joined(codes: Sequence[Expr]) -> Expr:
    return reinterpret("uint16", concatenate(codes))


def separated(codes: Expr) -> Expr:
    return reinterpret("uint8x2", codes)
