"""An operand that is computed from fewer bytes than it has: a narrow weight, with its scales or its table."""

from dataclasses import dataclass
from math import prod
from typing import Any

import tvm

from ..codegen.tiles.copies import TMA_ALIGNMENT, is_addressable, row_unit
from ..ir import Buffer, Expr, Load, bits, ceil_div, dtype_of, find, like, substitute, uses, zero_filled
from ..ir.blocks import Stage
from .effects import Effects

SPAN = 128  # values of K: what a stage holds of a decoded operand, and what `Decode` counts in


@dataclass(frozen=True)
class Decode:
    """Elementwise stages before a matmul, which a family may run between its copies and its MMAs."""

    # For each input that varies along the operand's rows, the bytes that `SPAN` values of one row read.
    # The other inputs, such as a table, are few, and are read where they lie.
    streams: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.streams)


def recognize_decode(
    effects: Effects, product: Stage, load: Any, partner: Any, row: Any, block: Any
) -> Decode | None:
    """`block` is the axis over blocks of K, where the sum has two stages."""
    value, _ = zero_filled(effects.inlined(load))
    if isinstance(value, Load) and not find(value.indices, Load, lambda x: uses(x, *product.reduction_axes)):
        return None
    window, sizes = _Window(product, row, block), []
    for buffer, loads in streams(value, row).items():
        extents = window.extents(loads)
        if extents is None or bits(buffer.dtype) > 32 or bits(buffer.dtype) % 4:
            return None
        sizes.append(ceil_div(prod(extents) * bits(buffer.dtype), 8))
        if (sizes[-1] >= TMA_ALIGNMENT or bits(buffer.dtype) < 8) and not window.is_box(loads, extents):
            return None
    wide = SPAN * max(bits(dtype_of(x)) for x in (load, partner)) // 8
    return Decode(tuple(sizes)) if 0 < sum(sizes) < wide else None


def streams(value: Expr, row: Any) -> dict[Buffer, list[Any]]:
    """The loads of each buffer that the value reads along the rows, at places that no data decides."""
    loads: dict[Buffer, list[Any]] = {}
    for load in find(value, Load):
        loads.setdefault(load.source, []).append(load)
    places = {buffer: [list(x.indices) for x in found] for buffer, found in loads.items()}
    return {x: loads[x] for x, indices in places.items() if uses(indices, row) and not find(indices, Load)}


class _Window:
    """`SPAN` values of one row, from any multiple of `SPAN` on."""

    def __init__(self, product: Stage, row: Any, block: Any) -> None:
        (k,), self.row, self.analyzer = product.reduction_axes, row, tvm.sym.Analyzer()
        inner = SPAN if block is None else min(int(product.extent(k)), SPAN)
        self.within = {k: inner} if block is None else {k: inner, block: SPAN // inner}
        for axis in product.axes:
            extent = like(axis, self.within.get(axis, product.extent(axis)))
            self.analyzer.bind(axis, tvm.ir.Range(like(axis, 0), extent))
        outer, self.span = [*self.within][-1], tvm.ir.Var("span", k.ty)
        self.analyzer.bind(self.span, tvm.ir.Range(like(k, 0), like(k, 2**20)))
        self.anywhere = {outer: self.span * self.within[outer] + outer}

    def corner(self, load: Any) -> list[Expr]:
        start = dict.fromkeys(self.within, 0)
        return [self.analyzer.simplify(substitute(substitute(x, self.anywhere), start)) for x in load.indices]

    def extents(self, loads: list[Any]) -> list[int] | None:
        """Of the part of the buffer that they read, unless that has no small bound."""
        found = []
        for at, first in enumerate(self.corner(loads[0])):
            offsets = [
                self.analyzer.simplify(substitute(x.indices[at], self.anywhere) - first, 4) for x in loads
            ]
            bounds = [*map(self.analyzer.const_int_bound, offsets)]
            found.append(max(x.max_value for x in bounds) - min(x.min_value for x in bounds) + 1)
        return found if prod(found) <= SPAN else None

    def is_box(self, loads: list[Any], extents: list[int]) -> bool:
        """Whether one tensor copy fetches that for many rows."""
        buffer, corner = loads[0].source, self.corner(loads[0])
        down = [at for at, index in enumerate(corner) if uses(index, self.row)]
        if len(down) != 1 or len(corner) - down[0] > 2 or prod(extents[:-2]) > 1:
            return False
        if down[0] == len(corner) - 1 and bits(buffer.dtype) < 8:
            return False
        unit = row_unit(buffer.dtype, padded=False)
        aligned = self.analyzer.can_prove(substitute(corner[-1], {self.row: 0}) % unit == 0)
        whole = down[0] == len(corner) - 1 or extents[-1] % unit == 0
        steps = not uses(self.analyzer.simplify(corner[down[0]] - self.row), self.row)
        return bool(aligned and whole and steps and is_addressable(buffer, self.analyzer, padded=False))
