"""Splits vectors into scalars, around loads and stores of up to 16 bytes.

TVM's CUDA has no type for most vectors of more than four lanes, gathers bytes wrongly, and stores a vector
without looking at its alignment. After this pass the only vectors left are the words of such accesses.
"""

from collections.abc import Collection, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Constant
from tvm.ir.prim.expr import RShift

from ...errors import Error
from ...ir import Buffer, Call, Expr, Load, Stmt, Var, all_of, dtype_of, find, op_name, seq
from ...legalize.buffers import (
    Alignment,
    declare_views,
    element_in,
    element_index,
    flat_view,
    flattened,
    is_contiguous,
)
from ...legalize.storage import replace_types
from ...legalize.values import (
    ADDRESS_OF,
    IF_THEN_ELSE,
    REINTERPRET,
    bare,
    bits_of,
    concatenate,
    container,
    convert,
    dtype_in,
    element_of,
    from_bits,
    is_opaque,
    lanes_of,
    opaque,
    pick,
    reinterpret,
    split_dtype,
    to_bits,
    vector,
)

MAX_ACCESS_BYTES = 16
_WORDS = {16: "uint32x4", 8: "uint32x2", 4: "uint32", 2: "uint16"}  # by the bytes of an access
_STOCK_LANES = 4  # up to here TVM is right about the types that it knows
_LANEWISE_CALLS = ("tirx.call_pure_extern", "tirx.call_extern")


def split_vectors(func: tirx.PrimFunc, emulated: Collection[str]) -> tirx.PrimFunc:
    splitter = _Splitter(func, emulated)
    rules = [
        (tirx.BufferStore, splitter.store),
        (tirx.Bind, splitter.bind),
        (tvm.ir.Expr, splitter.expression),
    ]
    body = flattened(tvm_ffi.structural_mutate(func.body, rules))
    func = declare_views(
        func.with_body(body), [(buffer, view) for (buffer, _), view in splitter.views.items()]
    )
    return replace_types(func, _printable, flat_view)


def _printable(dtype: str) -> str:
    """The dtype of a buffer, now that only views of it are used."""
    element, lanes = split_dtype(dtype)
    too_wide = lanes > _STOCK_LANES and (element == "bool" or bits_of(element) * lanes > 8 * MAX_ACCESS_BYTES)
    return element if too_wide else dtype


class _Splitter:
    def __init__(self, func: tirx.PrimFunc, emulated: Collection[str]) -> None:
        self.emulated = emulated
        self.alignment = Alignment(func.body)
        self.views: dict[tuple[Buffer, str], Buffer] = {}
        self.variables: dict[Expr, list[Expr]] = {}  # the lanes of each variable that is gone
        self.prelude: list[tuple[Expr, Expr]] = []  # what must be bound before the lanes are used
        self.guards: list[Expr] = []  # under which the present branch may read memory

    def store(self, store: Any, mutator: Any) -> Stmt:
        if not self._needs_splitting(store):
            return mutator.default_mutate(store)
        values = self._lanes(store.value)
        index = element_index(store.buffer, store.indices[0])
        if access := self._wide_access(store.buffer, index):
            view, places = access
            words = self._regroup(values, element_in(view))
            values = [concatenate(chunk) for chunk in _chunks(words, len(words) // len(places))]
        else:
            view, places = self._view(store.buffer, element_in(store.buffer)), self._lanes(index)
        # Every lane is computed before any is stored, as the value may read the same buffer.
        values = [self._hold(value) for value in values] if len(values) > 1 else values
        stores = [tirx.BufferStore(view, value, [place]) for value, place in zip(values, places, strict=True)]
        return seq(*(tirx.Bind(*binding) for binding in self._take_prelude()), *stores)

    def bind(self, bind: Any, mutator: Any) -> Stmt:
        if lanes_of(bind.var) == 1 or not self._needs_splitting(bind.value):
            return mutator.default_mutate(bind)
        self.variables[bind.var] = [self._hold(lane) for lane in self._lanes(bind.value)]
        return seq(*(tirx.Bind(*binding) for binding in self._take_prelude()))

    def expression(self, expr: Expr, mutator: Any) -> Expr:
        """A vector anywhere else: an argument of an intrinsic, or the source of a scalar."""
        if op_name(expr) == ADDRESS_OF:
            return self._address(expr)
        takes_vector = isinstance(expr, tirx.Shuffle | tirx.Let) or op_name(expr) == REINTERPRET
        if (
            not element_of(expr)
            or not (takes_vector or lanes_of(expr) > 1)
            or not self._needs_splitting(expr)
        ):
            return mutator.default_mutate(expr)
        result = self._assemble(self._lanes(expr), dtype_of(expr))
        for var, value in reversed(self._take_prelude()):
            result = tirx.Let(var, value, result)
        return result

    def _needs_splitting(self, root: Any) -> bool:
        vectors = find(root, tvm.ir.Expr, lambda expr: lanes_of(expr) > 1)
        return any(
            lanes_of(expr) > _STOCK_LANES
            or element_of(expr) in (*self.emulated, "uint8")
            or isinstance(expr, tirx.Shuffle)
            or expr in self.variables
            for expr in vectors
        )

    def _address(self, call: Any) -> Expr:
        load = call.args[0]
        if not isinstance(load, Load) or _printable(dtype_in(load.source.ty)) == dtype_in(load.source.ty):
            return call
        view = self._view(load.source, element_in(load.source))
        return tirx.address_of(view[element_index(load.source, load.indices[0]).base])

    def _lanes(self, expr: Expr) -> list[Expr]:
        if expr in self.variables:
            return self.variables[expr]
        if not element_of(expr) or isinstance(expr, Constant):
            return [expr]
        if isinstance(expr, Var):
            return self._extract(expr)
        if isinstance(expr, Load):
            return self._load(expr)
        if isinstance(expr, Call):
            return self._call(expr)
        if isinstance(expr, tirx.Broadcast):
            return [self._hold(self._scalar(expr.value))] * lanes_of(expr)
        if isinstance(expr, tirx.Ramp):
            base, stride = self._hold(self._scalar(expr.base)), self._scalar(expr.stride)
            return [base + stride * lane for lane in range(lanes_of(expr))]
        if isinstance(expr, tirx.Shuffle):
            sources = [lane for part in expr.vectors for lane in self._lanes(part)]
            return [sources[int(index)] for index in expr.indices]
        if isinstance(expr, tirx.Let):
            self.variables[expr.var] = [self._hold(lane) for lane in self._lanes(bare(expr.value))]
            return self._lanes(expr.body)
        if isinstance(expr, tirx.Cast):
            return [convert(element_of(expr), lane) for lane in self._lanes(expr.value)]
        names = [name for name in ("condition", "true_value", "false_value", "a", "b") if hasattr(expr, name)]
        if not names:
            raise Error(f"cannot split `{expr}` into lanes: do not vectorize its loop")
        return [
            type(expr)(*lane) for lane in zip(*(self._lanes(getattr(expr, n)) for n in names), strict=True)
        ]

    def _scalar(self, expr: Expr) -> Expr:
        (lane,) = self._lanes(expr)
        return lane

    def _call(self, call: Any) -> list[Expr]:
        name, element, count = op_name(call), element_of(call), lanes_of(call)
        if name == REINTERPRET and element_of(call.args[0]):
            lanes = self._lanes(call.args[0])
            if is_opaque(call):
                return [opaque(lane) for lane in lanes]
            return (
                [from_bits(element, x) for x in lanes]
                if len(lanes) == count
                else self._regroup(lanes, element)
            )
        if name == IF_THEN_ELSE:
            return self._branch(self._hold(self._scalar(call.args[0])), *call.args[1:])
        if name == ADDRESS_OF:
            return [call]
        args = [self._lanes(arg) for arg in call.args]
        if count > 1 and (name in _LANEWISE_CALLS or _is_vectorizable(call)):
            rows = [[arg[lane if len(arg) > 1 else 0] for arg in args] for lane in range(count)]
            return [Call(call.op, row, call.attrs, ret_ty=element) for row in rows]
        whole = [self._assemble(new, dtype_in(old.ty)) for new, old in zip(args, call.args, strict=True)]
        result = Call(call.op, whole, call.attrs, call.ty_args, ret_ty=call.ty)
        return [result] if count == 1 else self._extract(self._hold(result))

    def _branch(self, condition: Expr, taken: Expr, other: Expr) -> list[Expr]:
        """Chooses between whole words, so that a padded copy stays a copy."""
        element, sides = element_of(taken), []
        carrier = "uint32" if _fills_words(dtype_of(taken)) else element
        for guard, value in ((condition, taken), (tirx.Not(condition), other)):
            self.guards.append(guard)
            sides.append(self._regroup(self._lanes(value), carrier))
            self.guards.pop()
        return self._regroup([tirx.Select(condition, *pair) for pair in zip(*sides, strict=True)], element)

    def _load(self, load: Any) -> list[Expr]:
        buffer, index = load.source, element_index(load.source, load.indices[0])
        if access := self._wide_access(buffer, index):
            view, places = access
            words = [word for place in places for word in self._extract(self._read(view, place))]
            return self._regroup(words, element_in(buffer))
        return [self._read(self._view(buffer, element_in(buffer)), place) for place in self._lanes(index)]

    def _read(self, view: Buffer, index: Expr) -> Expr:
        value = tirx.BufferLoad(view, [index])
        if self.guards:
            nothing = tirx.const(0, dtype_of(value))
            value = Call(IF_THEN_ELSE, [all_of(self.guards), value, nothing], ret_ty=value.ty)
        return self._hold(value)

    def _wide_access(self, buffer: Buffer, index: Expr) -> tuple[Buffer, list[Expr]] | None:
        """The view with the widest words that are sure to be aligned, and the indices into it."""
        if not is_contiguous(index) or element_in(buffer) == "bool" or bits_of(element_in(buffer)) < 8:
            return None
        size = bits_of(element_in(buffer)) // 8
        for width, dtype in _WORDS.items():
            step = width // size
            fits = step > 1 and lanes_of(index) % step == 0 and width <= buffer.ty.data_alignment
            if fits and self.alignment.divides(step, index.base):
                first = self._scalar(index.base) // step
                return self._view(buffer, dtype), [first + k for k in range(lanes_of(index) // step)]
        return None

    def _view(self, buffer: Buffer, dtype: str) -> Buffer:
        if dtype == dtype_in(buffer.ty):
            return buffer
        if (buffer, dtype) not in self.views:
            self.views[buffer, dtype] = flat_view(buffer, dtype)
        return self.views[buffer, dtype]

    def _regroup(self, lanes: Sequence[Expr], element: str) -> list[Expr]:
        """The same bits, in lanes of another type."""
        if element_of(lanes[0]) == element:
            return list(lanes)
        words, bits = [to_bits(lane) for lane in lanes], bits_of(container(element))
        while bits_of(element_of(words[0])) < bits:
            words = [_join(low, high) for low, high in _chunks(words, 2)]
        if (held := bits_of(element_of(words[0]))) > bits:
            words = [_field(word, at, bits) for word in map(self._hold, words) for at in range(0, held, bits)]
        return [from_bits(element, word) for word in words]

    def _extract(self, var: Expr) -> list[Expr]:
        """The lanes of a variable that stays a vector."""
        dtype = dtype_of(var)
        if lanes_of(var) > 1 and _fills_words(dtype):
            words = self._extract(self._hold(reinterpret(_word_vector(dtype), var)))
            return self._regroup(words, element_of(var))
        return [self._hold(pick(var, [lane])) for lane in range(lanes_of(var))]

    def _assemble(self, lanes: Sequence[Expr], dtype: str) -> Expr:
        if len(lanes) > 1 and _fills_words(dtype):
            return reinterpret(dtype, concatenate(self._regroup(lanes, "uint32")))
        return concatenate(lanes)

    def _hold(self, value: Expr) -> Expr:
        """The value in a form that is free to use many times."""
        if op_name(value) == REINTERPRET and lanes_of(value) == lanes_of(value.args[0]) == 1:
            return Call(REINTERPRET, [self._hold(value.args[0])], ret_ty=value.ty)
        if isinstance(value, Var | Constant) or _source_of(value):
            return value
        # TVM bug: its analyzer carries an integer's range through a cast to float, and aborts at a division.
        if "float" in element_of(value) and find(value, tirx.Cast, lambda x: "int" in element_of(x.value)):
            value = opaque(value)
        self.prelude.append((Var("v", value.ty), value))
        return self.prelude[-1][0]

    def _take_prelude(self) -> list[tuple[Expr, Expr]]:
        prelude, self.prelude = self.prelude, []
        return prelude


def _is_vectorizable(call: Any) -> bool:
    return bool(op_name(call) and call.op.get_attr("TVectorizable"))


def _fills_words(dtype: str) -> bool:
    element, lanes = split_dtype(dtype)
    return element != "bool" and bits_of(element) in (8, 16) and bits_of(element) * lanes % 32 == 0


def _word_vector(dtype: str) -> str:
    element, lanes = split_dtype(dtype)
    return vector("uint32", bits_of(element) * lanes // 32)


def _chunks(items: Sequence[Expr], size: int) -> list[Sequence[Expr]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _field(word: Expr, offset: int, bits: int) -> Expr:
    word, start = _source_of(word) or (word, 0)
    return convert(f"uint{bits}", word >> start + offset if start + offset else word)


def _source_of(value: Expr) -> tuple[Expr, int] | None:
    """The inverse of `_field`: a word and the offset into it."""
    if not isinstance(value, tirx.Cast):
        return None
    word, offset = value.value, 0
    if isinstance(word, RShift) and isinstance(word.b, tirx.IntImm):
        word, offset = word.a, int(word.b)
    unsigned = all(element_of(x).startswith("uint") and lanes_of(x) == 1 for x in (value, word))
    inside = unsigned and offset + bits_of(element_of(value)) <= bits_of(element_of(word))
    return (word, offset) if inside and isinstance(word, Var) else None


def _join(low: Expr, high: Expr) -> Expr:
    """Two lanes as one of twice the width. Neighbours in a word are cut from it again at no cost."""
    bits, first, second = bits_of(element_of(low)), _source_of(low), _source_of(high)
    if first and second and first[0].same_as(second[0]) and first[1] + bits == second[1]:
        return _field(*first, 2 * bits)
    return convert(f"uint{2 * bits}", low) | convert(f"uint{2 * bits}", high) << bits
