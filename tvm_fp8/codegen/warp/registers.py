"""What one lane does to compute a register of an operand: read its inputs, and pack the values' bits."""

from math import gcd
from typing import Any

import tvm_ffi
from tvm import tirx

from ... import ir
from ...ir import Expr, Stmt
from ...legalize.values import from_bits, reinterpret, to_bits, vector
from ..layouts.shared import CHUNK
from .kernel import WORD, Kernel, Place, clamped, is_shared, new_buffer, width

_ALL = (1 << 8 * WORD) - 1

Field = tuple[Expr, int, int]  # (word, shift, mask): `word << shift & mask`


class Reader:
    """Reads shared memory in the widest aligned pieces, each only once, while nothing writes to it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.pieces: dict[Any, Any] = {}
        self.loads: list[Stmt] = []

    def take_loads(self) -> list[Stmt]:
        """What has to run before the values that were made since the last call."""
        loads, self.loads = self.loads, []
        return loads

    def value(self, value: Expr) -> Expr:
        """With constants for the shifts and conditions that are the same in all lanes, and no branch."""
        simplify = self.kernel.analyzer.simplify

        def rule(node: Any) -> Expr:
            if isinstance(node, ir.Load):
                place = Place(
                    node.source, tuple(x if ir.find(x, ir.Load) else simplify(x) for x in node.indices)
                )
                return self._read(place) if is_shared(node.source) else clamped(place.load())
            if isinstance(node, tirx.LShift | tirx.RShift):
                return node if ir.find(node.b, ir.Load) else type(node)(node.a, simplify(node.b))
            if not ir.op_name(node).endswith("if_then_else"):
                return node
            condition, yes, no = node.args
            condition = condition if ir.find(condition, ir.Load) else simplify(condition)
            known = ir.static(condition)
            return tirx.Select(condition, yes, no) if known is None else yes if known else no

        return ir.rewrite(value, (ir.Load, tirx.LShift, tirx.RShift, ir.Call), rule)

    def _read(self, place: Place) -> Expr:
        buffer, (*lead, column), size = place.buffer, place.indices, width(place.buffer)
        if size > WORD or ir.bits(buffer.dtype) < 8:
            return place.load()
        analyzer = self.kernel.analyzer
        known = analyzer.modular_set(column)
        count = gcd(int(known.coeff), int(buffer.shape[-1]), CHUNK // size)
        at, unit = int(known.base) % count, min(count * size, WORD)
        first, words = Place(buffer, (*lead, analyzer.simplify(column - at))), count * size // unit
        key = tvm_ffi.StructuralKey(first.load(count))
        if key not in self.pieces:
            held = self.pieces[key] = new_buffer((words,), f"uint{8 * unit}", f"{buffer.name}_piece", "local")
            piece = reinterpret(vector(str(held.dtype), words), first.load(count))
            self.loads += [tirx.AllocBuffer(held), Place(held, (0,)).store(piece, words)]
        word, byte = divmod(at * size, unit)
        bits = self.pieces[key][word].astype("uint32") >> _u32(8 * byte)
        return from_bits(str(buffer.dtype), bits.astype(f"uint{8 * size}"))


def pack(values: list[Expr], size: int, first: int = 0) -> list[Expr]:
    """The words in which each value has `size` bits, from bit `first` on."""
    fields = [(_fields(to_bits(value)), first + at * size) for at, value in enumerate(values)]
    return [
        _word([field for own, bit in fields for field in _moved(own, bit - start)])
        for start in range(0, len(values) * size, 8 * WORD)
    ]


def _word(fields: list[Field]) -> Expr:
    """Fields that come from one word, and move equally far, move together."""
    masks: dict[tuple[Any, int], int] = {}
    for source, shift, mask in fields:
        masks[tvm_ffi.StructuralKey(source), shift] = (
            masks.get((tvm_ffi.StructuralKey(source), shift), 0) | mask
        )
    word = _u32(0)
    for (key, shift), mask in masks.items():
        moved = key.key << _u32(shift) if shift >= 0 else key.key >> _u32(-shift)
        part = moved if mask == _ALL else moved & _u32(mask)
        word = part if ir.is_zero(word) else word | part
    return word


def _fields(bits: Expr) -> list[Field]:
    """An unsigned integer as the OR of fields."""
    own = (1 << ir.bits(ir.dtype_of(bits))) - 1
    if isinstance(bits, tirx.Cast) and ir.dtype_of(bits.value) in ("uint8", "uint16", "uint32"):
        return _moved(_fields(bits.value), 0, own)
    if isinstance(bits, tirx.BitwiseOr):
        return _fields(bits.a) + _fields(bits.b)
    if isinstance(bits, tirx.BitwiseAnd) and isinstance(bits.b, tirx.IntImm):
        return _moved(_fields(bits.a), 0, int(bits.b))
    if isinstance(bits, tirx.LShift | tirx.RShift) and isinstance(bits.b, tirx.IntImm):
        return _moved(_fields(bits.a), int(bits.b) if isinstance(bits, tirx.LShift) else -int(bits.b), own)
    return [(bits.astype("uint32"), 0, own)]


def _moved(fields: list[Field], by: int, keep: int = _ALL) -> list[Field]:
    moved = [(x, shift + by, (mask << by if by >= 0 else mask >> -by) & keep) for x, shift, mask in fields]
    return [field for field in moved if field[2]]


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")
