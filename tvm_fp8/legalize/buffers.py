"""Other views of a buffer's memory."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import tirx

from ..ir import Buffer, Expr, Stmt, ceil_div, dtype_of, find, rewrite, seq, static, substitute, uses
from .values import bits_of, concatenate, dtype_in, lanes_of, pick, split_dtype


def element_in(buffer: Buffer) -> str:
    return split_dtype(dtype_in(buffer.ty))[0]


def retyped(buffer: Buffer, dtype: str, shape: Sequence[Expr] | None = None) -> Buffer:
    """A new buffer like another. With a shape, it is compact."""
    ty = buffer.ty
    return tirx.decl_buffer(
        ty.shape if shape is None else shape,
        dtype,
        buffer.name,
        strides=ty.strides if shape is None else None,
        elem_offset=ty.elem_offset if shape is None else None,
        scope=ty.storage_scope,
        data_alignment=ty.data_alignment,
        layout=None,
    )


def flat_view(buffer: Buffer, dtype: str, element_bits: int | None = None) -> Buffer:
    """A one-dimensional buffer of another dtype with room for the same elements, packed unless told."""
    size: Expr = 1
    for extent in buffer.ty.shape:
        size = extent * size
    old, new = _width(dtype_in(buffer.ty), element_bits), _width(dtype)
    common = math.gcd(old, new)
    whole, rest = size // (new // common), size % (new // common)  # apart, so that nothing overflows
    return retyped(buffer, dtype, [whole * (old // common) + ceil_div(rest * old, new)])


def declare_views(func: tirx.PrimFunc, views: Iterable[tuple[Buffer, Buffer]]) -> tirx.PrimFunc:
    """Declares each (buffer, view) where the buffer comes into being."""
    declarations: dict[Buffer, list[Stmt]] = {}
    for buffer, view in views:
        declarations.setdefault(buffer, []).append(tirx.DeclBuffer(view, data=buffer.data))
    if not declarations:
        return func
    definitions = (tirx.AllocBuffer, tirx.DeclBuffer)
    body = rewrite(func.body, definitions, lambda node: seq(node, *declarations.get(node.buffer, ())))
    first = [view for param in func.params for view in declarations.get(param, ())]
    return func.with_body(flattened(seq(*first, body)))


def flattened(stmt: Stmt) -> Stmt:
    """With no sequence inside another, where it would end the scope of its definitions."""
    return rewrite(stmt, tirx.SeqStmt, seq)


def element_index(buffer: Buffer, index: Expr) -> Expr:
    """An index into a flat buffer of vectors, counted in single elements."""
    width = split_dtype(dtype_in(buffer.ty))[1]
    if width == 1:
        return index
    one = tirx.const(1, split_dtype(dtype_of(index))[0])
    if lanes_of(index) == 1 or is_contiguous(index):
        return tirx.Ramp(lane_of(index, 0) * width, one, width * lanes_of(index))
    return concatenate([tirx.Ramp(lane_of(index, i) * width, one, width) for i in range(lanes_of(index))])


def is_contiguous(index: Expr) -> bool:
    return isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm) and index.stride.value == 1


def lane_of(index: Expr, lane: int) -> Expr:
    return index.base + index.stride * lane if isinstance(index, tirx.Ramp) else pick(index, [lane])


def holds_for_a_prefix(condition: Expr, var: Expr) -> bool:
    """Whether a condition that fails for one value of a variable fails for all greater ones."""
    if not uses(condition, var):
        return True
    if not isinstance(condition, tirx.LT | tirx.LE) or "int" not in dtype_of(condition.a):
        return False
    excess = condition.a - condition.b
    growth = static(tvm.sym.Analyzer().simplify(substitute(excess, {var: var + 1}) - excess))
    return growth is not None and growth >= 0


class Alignment:
    """Proves indices divisible, through the variables that a function binds."""

    def __init__(self, root: Any) -> None:
        self.analyzer = tvm.sym.Analyzer()
        for node in find(root, (tirx.Bind, tirx.Let)):
            if dtype_in(node.var.ty) in ("int32", "int64") and isinstance(node.var.ty, tvm.ir.PrimType):
                self.analyzer.update(node.var, self.analyzer.modular_set(node.value), True)

    def divides(self, factor: int, index: Expr) -> bool:
        known = self.analyzer.modular_set(index)
        return known.coeff % factor == 0 and known.base % factor == 0


def _width(dtype: str, element_bits: int | None = None) -> int:
    element, lanes = split_dtype(dtype)
    return (element_bits or bits_of(element)) * lanes
