"""Keeps CUDA's own FP8 types in a kernel that only converts and computes, in vectors of up to four lanes.

    C[0:8] = e4m3(half(A[0:8]) + h)     ->     uint2 a = A[0:8]
                                               C[0:8] = {fp8x4(half4_add(half4(a.x), h)), the same of a.y}

TVM's CUDA is right about this much. Any other kernel holds FP8 in plain words, and so does without the
header cuda_fp8.h, which is slow to compile.
"""

from collections.abc import Collection
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import StringImm

from ...hardware.formats import Format
from ...ir import Buffer, Call, Expr, Load, Stmt, Var, dtype_of, find, op_name, seq
from ...legalize.buffers import Alignment, declare_views, element_in, flat_view, flattened, is_contiguous
from ...legalize.values import (
    REINTERPRET,
    bare,
    bits_of,
    concatenate,
    convert,
    dtype_in,
    element_of,
    format_of,
    formats_in,
    is_opaque,
    lanes_of,
    opaque,
    pick,
    reinterpret,
    splat,
    split_dtype,
    vector,
)
from .conversions import widened
from .vectors import MAX_ACCESS_BYTES

_QUAD = 4
_WIDE = ("float16", "bfloat16", "float32")
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)
_PACKED = {tirx.Add: "__hadd2_rn", tirx.Sub: "__hsub2_rn", tirx.Mul: "__hmul2_rn"}  # _rn: never fused
_PURE = 1  # TVM's `CallEffectKind::kPure`
_HARMLESS = ("tirx.tvm_storage_sync",)


@tvm_ffi.register_error  # so that it keeps its class through a mutator
class _NeedsWords(Exception):
    """TVM would print it wrongly, or not at all."""


def with_native_types(func: tirx.PrimFunc, formats: Collection[Format]) -> tirx.PrimFunc | None:
    """None if the kernel needs words. Follows compute legalization."""
    if not _is_simple(func, {fmt for fmt in formats if fmt.bits == 8}):
        return None
    splitter = _Splitter(func)
    rules = [(tirx.BufferStore, splitter.store), (tirx.Bind, splitter.bind), (tvm.ir.Expr, splitter.scalar)]
    try:
        body = flattened(tvm_ffi.structural_mutate(func.body, rules))
    except _NeedsWords:
        return None
    return declare_views(
        func.with_body(body), [(buffer, view) for (buffer, _), view in splitter.views.items()]
    )


def _is_simple(func: tirx.PrimFunc, formats: set[Format]) -> bool:
    def has_effects(call: Any) -> bool:
        if not isinstance(call.op, tvm.ir.Op):
            return True
        return op_name(call) not in _HARMLESS and not call.op.get_attr("TCallEffectKind") <= _PURE

    buffers = find(func, Var, lambda var: isinstance(var.ty, tirx.BufferType))
    return (
        formats_in(func) <= formats
        and bool(find(func.body, tirx.Cast, lambda cast: format_of(cast) or format_of(cast.value)))
        and not find(func.body, tirx.Let)
        and not find(func.body, Call, has_effects)
        and not find(func.body, tirx.AllocBuffer, lambda allocation: len(allocation.annotations))  # volatile
        and all(split_dtype(dtype_in(buffer.ty))[1] in (1, 2, _QUAD) for buffer in buffers)
    )


class _Splitter:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.alignment = Alignment(func.body)
        self.views: dict[tuple[Buffer, str], Buffer] = {}
        self.variables: dict[Expr, list[Expr]] = {}
        self.prelude: list[Stmt] = []  # the loads of the present statement, which come before its stores

    def store(self, store: Any, mutator: Any) -> Stmt:
        if lanes_of(store.value) == 1:
            return mutator.default_mutate(store)
        values, stores = self._pieces(store.value, mutator), []
        if len(values) > 1:  # every lane is computed before any is stored
            values = [self._held(value, "value") for value in values]
        for view, index, count in self._accesses(store.buffer, mutator, store.indices[0]):
            some, values = values[:count], values[count:]
            if count > 1:
                parts = [self._held(reinterpret(_words(dtype_of(x)), x), "words") for x in some]
                some = [concatenate([pick(x, [at]) for x in parts for at in range(lanes_of(x))])]
            stores.append(tirx.BufferStore(view, some[0], [index]))
        return self._after_prelude(*stores)

    def bind(self, bind: Any, mutator: Any) -> Stmt:
        if lanes_of(bind.var) == 1:
            return mutator.default_mutate(bind)
        self.variables[bind.var] = [self._held(x, bind.var.name) for x in self._pieces(bind.value, mutator)]
        return self._after_prelude()

    def scalar(self, expr: Expr, mutator: Any) -> Expr:
        narrow = isinstance(expr, Load | Var | tirx.Cast) or op_name(expr) == REINTERPRET
        if lanes_of(expr) > 1 or (format_of(expr) and not narrow):
            raise _NeedsWords
        return mutator.default_mutate(expr)

    def _pieces(self, expr: Expr, mutator: Any) -> list[Expr]:
        element, lanes = element_of(expr), lanes_of(expr)
        if (element not in _WIDE and not format_of(expr)) or (lanes != 2 and lanes % _QUAD):
            raise _NeedsWords
        if expr in self.variables:
            return self.variables[expr]
        if isinstance(expr, Load):
            return self._load(expr, mutator)
        if isinstance(expr, tirx.Cast):
            return self._cast(element, expr.value, mutator)
        if format_of(expr):
            raise _NeedsWords
        if isinstance(expr, tirx.Broadcast):
            return [splat(mutator.mutate(expr.value), min(lanes, _QUAD))] * max(lanes // _QUAD, 1)
        if is_opaque(expr):
            return [opaque(x) for x in self._pieces(expr.args[0], mutator)]
        if isinstance(expr, _ARITHMETIC):
            pairs = zip(self._pieces(expr.a, mutator), self._pieces(expr.b, mutator), strict=True)
            return [_compute(type(expr), a, b) for a, b in pairs]
        if not isinstance(expr, Call) or op_name(expr) == REINTERPRET:
            raise _NeedsWords
        name = [x for x in expr.args if isinstance(x, StringImm)]
        columns = [self._pieces(x, mutator) for x in expr.args[len(name) :]]
        return [
            Call(expr.op, [*name, *row], expr.attrs, ret_ty=row[0].ty) for row in zip(*columns, strict=True)
        ]

    def _cast(self, element: str, value: Expr, mutator: Any) -> list[Expr]:
        """Skips float32 wherever that is exact, as `use_halves` does."""
        inner, to_narrow = bare(value), element not in _WIDE
        source = widened(inner)
        if source is not None and (element_of(source) == "float16" if to_narrow else format_of(source)):
            value = source if to_narrow or element == "float16" else value
        elif to_narrow and type(inner) in _PACKED and _is_closed(inner, element):
            halves = (convert("float16", widened(bare(x))) for x in (inner.a, inner.b))
            value = type(inner)(*halves)
        elif to_narrow and find(inner, Load):  # no constant, whose rounding TVM could fold away
            value = inner
        if isinstance(value, tirx.Broadcast) and format_of(value):
            half = convert(element, mutator.mutate(value.value))
            return self._pieces(splat(opaque(half), lanes_of(value)), mutator)
        return [convert(element, x) for x in self._pieces(value, mutator)]

    def _load(self, load: Any, mutator: Any) -> list[Expr]:
        pieces, quad = [], vector(element_of(load), _QUAD)
        for view, index, count in self._accesses(load.source, mutator, load.indices[0]):
            held = self._held(tirx.BufferLoad(view, [index]), load.source.name.removesuffix("_ptr").lower())
            step = lanes_of(held) // count
            words = (pick(held, range(at * step, at * step + step)) for at in range(count))
            pieces += [reinterpret(quad, x) for x in words] if count > 1 else [held]
        return pieces

    def _accesses(self, buffer: Buffer, mutator: Any, index: Expr) -> list[tuple[Buffer, Expr, int]]:
        """(a view, an index into it, the pieces that are there)"""
        if lanes_of(index) == 1:  # a buffer of vectors
            return [(buffer, mutator.mutate(index), 1)]
        size = bits_of(element_in(buffer)) // 8
        lanes = min(lanes_of(index), MAX_ACCESS_BYTES // size)
        whole = (
            lanes in (2, 4, 8, 16)
            and lanes_of(index) % lanes == 0
            and dtype_in(buffer.ty) == element_in(buffer)
        )
        if not (whole and is_contiguous(index) and self.alignment.divides(lanes, index.base)):
            raise _NeedsWords
        if lanes * size > buffer.ty.data_alignment:
            raise _NeedsWords
        starts = [mutator.mutate(index.base) + at for at in range(0, lanes_of(index), lanes)]
        if lanes <= _QUAD:
            return [(buffer, tirx.Ramp(start, index.stride, lanes), 1) for start in starts]
        words = _words(vector(element_in(buffer), lanes))
        view = self.views.setdefault((buffer, words), flat_view(buffer, words))
        return [(view, start // lanes, lanes // _QUAD) for start in starts]

    def _held(self, value: Expr, name: str) -> Expr:
        if not isinstance(value, Load):  # in parentheses, or TVM would substitute it over and over
            value = _helper("", "", value)
        self.prelude.append(tirx.Bind(Var(name, value.ty), value))
        return self.prelude[-1].var

    def _after_prelude(self, *stores: Stmt) -> Stmt:
        prelude, self.prelude = self.prelude, []
        return seq(*prelude, *stores)


def _is_closed(operation: Any, element: str) -> bool:
    """Whether both operands are of the result's format."""
    operands = [widened(bare(x)) for x in (operation.a, operation.b)]
    return all(x is not None and element_of(x) == element for x in operands)


def _words(dtype: str) -> str:
    element, lanes = split_dtype(dtype)
    return vector("uint32", bits_of(element) * lanes // 32)


def _compute(kind: type, a: Expr, b: Expr) -> Expr:
    """TVM would take halves one by one."""
    if element_of(a) != "float16" or kind not in _PACKED:
        return kind(a, b)
    ctype, pair = f"half{lanes_of(a)}", _PACKED[kind]
    name = f"{ctype}_{kind.__name__.lower()}"
    body = f"return {pair}(a, b);"
    if lanes_of(a) == _QUAD:
        body = (
            f"half2 low = {pair}(half2(a.x, a.y), half2(b.x, b.y));\n"
            f"  half2 high = {pair}(half2(a.z, a.w), half2(b.z, b.w));\n"
            "  return half4(low.x, low.y, high.x, high.y);"
        )
    source = f"__forceinline__ __device__ {ctype} {name}({ctype} a, {ctype} b) {{\n  {body}\n}}\n"
    return _helper(name, source, a, b)


def _helper(name: str, source: str, *args: Expr) -> Expr:
    return Call("tirx.cuda.func_call", [StringImm(name), *args, StringImm(source)], ret_ty=args[0].ty)
