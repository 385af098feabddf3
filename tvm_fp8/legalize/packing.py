"""Turns accesses to FP6 and FP4 buffers into accesses to bytes.

Tensors are packed. A function's own buffers hold a code a byte, unless their address is taken. A store of
part of a byte reads, changes and writes it if one thread owns the byte. Otherwise it is atomic on a GPU, and
refused on the CPU.
"""

import math
from collections.abc import Iterator
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import PrimType

from ..errors import Error
from ..hardware.formats import E2M1, FORMATS, Format
from ..ir import Buffer, Call, Expr, Load, Stmt, Var, conjuncts, dtype_of, find, op_name, rewrite, seq, static
from ..ir import uses as mentions
from .buffers import (
    Alignment,
    declare_views,
    element_in,
    element_index,
    flat_view,
    flattened,
    holds_for_a_prefix,
    is_contiguous,
    lane_of,
)
from .support import target_of
from .values import (
    ADDRESS_OF,
    REINTERPRET,
    bits_of,
    concatenate,
    convert,
    element_of,
    format_of,
    formats_in,
    from_bits,
    lanes_of,
    let,
    pick,
    to_bits,
    vector,
)

# `tvm.runtime.tensor` puts the first of two FP4 values in the high half of their byte.
HIGH_FIRST = (E2M1,)
_CONCURRENT_LOOPS = (tirx.ForKind.PARALLEL, tirx.ForKind.THREAD_BINDING)


def group_size(fmt: Format) -> int:
    """The fewest elements that fill whole bytes."""
    return 8 // math.gcd(fmt.bits, 8)


def pack_sub_byte(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if all(fmt.bits == 8 for fmt in formats_in(func)):
        return func
    return _Packer(func.with_body(rewrite(func.body, Call, _lanewise_reinterpret))).run()


class _Packer:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.func = func
        self.alignment = Alignment(func.body)
        buffers = {
            v for v in find(func, Var) if isinstance(v.ty, tirx.BufferType) and _sub_byte(element_in(v))
        }
        # TVM's reduction across threads must find its own loads; this pass's next run takes their buffers.
        reductions = find(func.body, Call, lambda call: op_name(call) == "tirx.tvm_thread_allreduce")
        results = [arg for call in reductions for arg in call.args[int(call.args[0]) + 2 :]]
        buffers -= {arg.source for arg in results if isinstance(arg, Load)}
        self.spread = {node.buffer for node in find(func.body, tirx.AllocBuffer)} - _addressed(func.body)
        self.bytes = {b: flat_view(b, "uint8", element_bits=8 if b in self.spread else None) for b in buffers}
        self.words: dict[Buffer, Buffer] = {}
        self.path: list[Any] = []  # the loops, thread launches and conditions around the present statement
        self.contended = False

    def run(self) -> tirx.PrimFunc:
        body = self._rewrite()
        if self.contended:  # once one thread may write into another's byte, no byte has an owner
            body = self._rewrite()
        views = [(param, self.bytes[param]) for param in self.func.params if param in self.bytes]
        return declare_views(declare_views(self.func.with_body(body), views), self.words.items())

    def _rewrite(self) -> Stmt:
        rules = [
            ((tirx.For, tirx.AttrStmt, tirx.IfThenElse, tirx.While), self._enter),
            (tirx.BufferStore, self._store),
            (Load, self._load),
            (Call, self._call),
            (Var, lambda var, _: self.bytes.get(var, var)),
        ]
        return flattened(tvm_ffi.structural_mutate(self.func.body, rules))

    def _enter(self, node: Stmt, mutator: Any) -> Stmt:
        self.path.append(node)
        result = mutator.default_mutate(node)
        self.path.pop()
        return result

    def _call(self, call: Any, mutator: Any) -> Expr:
        name, args = op_name(call), list(call.args)
        if name == ADDRESS_OF and isinstance(args[0], Load) and args[0].source in self.bytes:
            fmt, index = self._place(args[0].source, mutator.mutate(args[0].indices))
            return tirx.address_of(self.bytes[args[0].source][self._first_byte(fmt, lane_of(index, 0))])
        if name == "tirx.tvm_access_ptr" and _sub_byte(element_of(args[0])):
            fmt = FORMATS[element_of(args[0])]
            offset, extent = (mutator.mutate(arg) * lanes_of(args[0]) for arg in args[2:4])
            span = [self._first_byte(fmt, offset), _byte_of(fmt, extent + (group_size(fmt) - 1))]
            args = [tirx.type_annotation("uint8"), mutator.mutate(args[1]), *span, args[4]]
            return Call(call.op, args, ret_ty=call.ty)
        return mutator.default_mutate(call)

    def _first_byte(self, fmt: Format, index: Expr) -> Expr:
        known = self.alignment.analyzer.modular_set(index)
        if known.coeff % group_size(fmt) == 0 and known.base % group_size(fmt) != 0:
            raise Error(
                f"element {index} of a {fmt.dtype} buffer has no address: use a multiple of {group_size(fmt)}"
            )
        return _byte_of(fmt, index)

    def _place(self, buffer: Buffer, indices: Any) -> tuple[Format, Expr]:
        if len(indices) != 1:
            raise Error(f"{buffer.name} is packed and has {len(indices)} dimensions: run FlattenBuffer first")
        return FORMATS[element_in(buffer)], element_index(buffer, indices[0])

    def _whole_bytes(self, fmt: Format, index: Expr) -> Expr | None:
        """The index of the bytes that just these elements fill."""
        group, lanes = group_size(fmt), lanes_of(index)
        if not is_contiguous(index) or lanes % group or not self.alignment.divides(group, index.base):
            return None
        first, count = _byte_of(fmt, index.base), lanes * fmt.bits // 8
        return first if count == 1 else tirx.Ramp(first, index.stride, count)

    def _load(self, load: Any, mutator: Any) -> Expr:
        if load.source not in self.bytes:
            return mutator.default_mutate(load)
        fmt, index = self._place(load.source, mutator.mutate(load.indices))
        view = self.bytes[load.source]
        if load.source in self.spread:
            codes = tirx.BufferLoad(view, [index])
        elif (whole := self._whole_bytes(fmt, index)) is not None:
            codes = _in_tensor_order(fmt, _regroup(tirx.BufferLoad(view, [whole]), 8, fmt.bits, "uint8"))
        else:
            codes = let(
                index, lambda i: concatenate([_read(view, fmt, pick(i, [k])) for k in range(lanes_of(i))])
            )
        return from_bits(fmt.dtype, codes)

    def _store(self, store: Any, mutator: Any) -> Stmt:
        if store.buffer not in self.bytes:
            return mutator.default_mutate(store)
        fmt, index = self._place(store.buffer, mutator.mutate(store.indices))
        view, lanes = self.bytes[store.buffer], lanes_of(index)
        # Not `to_bits`: later passes tell by the narrow type that they must handle this statement.
        codes = Call(REINTERPRET, [mutator.mutate(store.value)], ret_ty=vector("uint8", lanes))
        if store.buffer in self.spread:
            return tirx.BufferStore(view, codes, [index])
        if (whole := self._whole_bytes(fmt, index)) is not None:
            return tirx.BufferStore(
                view, _regroup(_in_tensor_order(fmt, codes), fmt.bits, 8, "uint8"), [whole]
            )
        shared = store.buffer.scope() != "local" and any(map(_is_concurrent, self.path))
        self.contended |= shared and not self._owns_its_bytes(fmt, index)
        write = self._write_atomically if shared and self.contended else _write
        held, places = Var("codes", codes.ty), Var("places", index.ty)
        writes = [
            tirx.IfThenElse(mask != 0, write(view, byte, mask, bits), None)
            if spills
            else write(view, byte, mask, bits)
            for k in range(lanes)
            for spills, (byte, mask, bits) in enumerate(_pieces(fmt, pick(places, [k]), pick(held, [k])))
        ]
        return seq(tirx.Bind(held, codes), tirx.Bind(places, index), *writes)

    def _owns_its_bytes(self, fmt: Format, index: Expr) -> bool:
        """Whether a serial loop walks whole groups from their start, so that a byte has one writer."""
        guards = []
        for node in reversed(self.path):
            if isinstance(node, tirx.IfThenElse) and node.else_case is None:
                guards += conjuncts(node.condition)
                continue
            if not isinstance(node, tirx.For) or _is_concurrent(node) or lanes_of(index) > 1:
                return False
            var, group = node.loop_var, group_size(fmt)
            start = self.alignment.analyzer.simplify(index - var)
            inner = [bind.var for bind in find(node.body, tirx.Bind)]
            return (
                (static(node.min), node.step) == (0, None)
                and self.alignment.divides(group, node.extent)
                and self.alignment.divides(group, start)
                and not mentions(start, var)
                and not mentions([index, *guards], *inner)
                and all(holds_for_a_prefix(guard, var) for guard in guards)
            )
        return False

    def _write_atomically(self, view: Buffer, byte: Expr, mask: Expr, bits: Expr) -> Stmt:
        kind = target_of(self.func).kind.name
        if kind not in ("cuda", "rocm") or view.scope() != "global":
            raise Error(
                f"threads would race for the bytes of {view.name}, whose elements are smaller than a byte: "
                "give each thread an inner loop over whole bytes (2 FP4 or 4 FP6 values), or a vector of them"
            )
        words: Buffer = self.words.setdefault(view, flat_view(view, "uint32"))
        shift = convert("uint32", byte % 4 * 8)

        def add(amount: Expr) -> Expr:  # the one atomic that TVM has on both vendors' GPUs
            pointer = tirx.address_of(words[byte // 4])
            if kind == "cuda":
                return tirx.call_extern("uint32", "atomicAdd", pointer, amount)
            return tirx.call_intrin("uint32", "tirx.atomic_add", pointer, amount)

        old = Var("old", "uint32")
        # In 64 bits, because TVM tells LLVM that a 32-bit difference does not wrap.
        change = convert("int64", bits << shift) - convert("int64", old & mask << shift)
        return seq(tirx.Bind(old, add(tirx.const(0, "uint32"))), add(convert("uint32", change)))


def _sub_byte(element: str) -> Format | None:
    return FORMATS[element] if element in FORMATS and FORMATS[element].bits < 8 else None


def _is_concurrent(node: Stmt) -> bool:
    if isinstance(node, tirx.For):
        return node.kind in _CONCURRENT_LOOPS
    return isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent"


def _addressed(body: Stmt) -> set[Buffer]:
    """The buffers whose layout something other than a load or a store may see."""
    args = [call.args[0] for call in find(body, Call) if op_name(call) in (ADDRESS_OF, "tirx.buffer_data")]
    return {arg.source if isinstance(arg, Load) else arg for arg in args}


def _byte_of(fmt: Format, index: Expr) -> Expr:
    """The first byte of an element's group."""
    return index // group_size(fmt) * (group_size(fmt) * fmt.bits // 8)


def _locate(fmt: Format, index: Expr) -> tuple[Expr, Expr]:
    """The byte in which an element starts, and the bit within it."""
    position = index % group_size(fmt)
    bit = (group_size(fmt) - 1 - position if fmt in HIGH_FIRST else position) * fmt.bits
    return _byte_of(fmt, index) + bit // 8, convert("uint32", bit % 8)


def _read(view: Buffer, fmt: Format, index: Expr) -> Expr:
    byte, shift = _locate(fmt, index)
    word = convert("uint32", view[byte])
    if 8 % fmt.bits:  # the next byte is read only if the element runs into it: there may be none
        word |= convert("uint32", view[byte + convert(dtype_of(byte), shift > 8 - fmt.bits)]) << 8
    return convert("uint8", word >> shift & (1 << fmt.bits) - 1)


def _pieces(fmt: Format, index: Expr, code: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """(byte, mask, bits) for each byte that an element can touch."""
    byte, shift = _locate(fmt, index)
    mask, bits = tirx.const((1 << fmt.bits) - 1, "uint32") << shift, convert("uint32", code) << shift
    for k in range(2 if 8 % fmt.bits else 1):
        yield byte + k, mask >> 8 * k & 0xFF, bits >> 8 * k & 0xFF


def _write(view: Buffer, byte: Expr, mask: Expr, bits: Expr) -> Stmt:
    return tirx.BufferStore(view, convert("uint8", convert("uint32", view[byte]) & ~mask | bits), [byte])


def _in_tensor_order(fmt: Format, codes: Expr) -> Expr:
    if fmt not in HIGH_FIRST:
        return codes
    return pick(codes, [lane ^ group_size(fmt) - 1 for lane in range(lanes_of(codes))])


def _regroup(value: Expr, old: int, new: int, element: str) -> Expr:
    """Cuts a little-endian string of `old`-bit lanes into `new`-bit lanes of an unsigned type."""
    count = lanes_of(value) * old // new
    wide = f"uint{max(old, new, 8)}"

    def constants(values: list[int]) -> Expr:
        return concatenate([tirx.const(v, wide) for v in values])

    def build(source: Expr) -> Expr:
        result: Expr = None
        for term in range(max((k * new + new - 1) // old - k * new // old for k in range(count)) + 1):
            picks = [min(k * new // old + term, (k * new + new - 1) // old) for k in range(count)]
            offsets = [lane * old - k * new for k, lane in enumerate(picks)]
            part = pick(source, picks) << constants([max(offset, 0) for offset in offsets])
            part >>= constants([max(-offset, 0) for offset in offsets])
            result = part if result is None else result | part
        return result & (1 << new) - 1 if new < bits_of(wide) else result

    return convert(element, let(convert(wide, value), build, "packed"))


def _lanewise_reinterpret(call: Any) -> Expr:
    """Leaves only the reinterpretation of a sub-byte code as the low bits of a clean byte."""
    if op_name(call) != REINTERPRET or not isinstance(call.ty, PrimType) or call.ty == call.args[0].ty:
        return call
    value, element = call.args[0], element_of(call)
    source, target = _sub_byte(element_of(value)), _sub_byte(element)
    if not (source or target) or (element == "uint8" and lanes_of(call) == lanes_of(value)):
        return call
    bits = to_bits(value)
    if lanes_of(call) != lanes_of(value):
        unsigned = "uint8" if format_of(call) else f"uint{bits_of(element)}"
        bits = _regroup(bits, bits_of(element_of(value)), bits_of(element), unsigned)
    elif target:
        bits &= (1 << target.bits) - 1
    return from_bits(element, bits)
