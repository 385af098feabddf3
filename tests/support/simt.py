"""Runs fully lowered GPU kernels on the CPU, with the hardware instructions supplied by the caller.

The threads along threadIdx.x go in lockstep, as NumPy arrays of (thread, vector lane). Such groups run one
after the other from barrier to barrier, so a missing barrier gives a wrong result. Fresh memory is poisoned,
and every access is checked for bounds and alignment.
"""

import math
import operator
from dataclasses import dataclass, field
from itertools import product

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its dtypes)
import numpy as np
import tvm
from tvm import tirx

from tvm_fp8 import ir
from tvm_fp8.api.code_objects import with_distinct_names
from tvm_fp8.hardware.formats import SUB_BYTE
from tvm_fp8.legalize import pack

POISON = 0xFF  # NaN in each float format but FNUZ, where it is the lowest number
WORKSPACE = 1 << 20  # bytes, for each pointer that is no argument of the function
SHARED_START = 48  # addresses start off every swizzle's period, as they may on a GPU


def _truncated(a, b):
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


BINARY = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _truncated, "Mod": np.fmod},
    **{"FloorDiv": operator.floordiv, "FloorMod": operator.mod, "Min": np.minimum, "Max": np.maximum},
    **{name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")},
    **{"And": operator.and_, "Or": operator.or_, "LShift": operator.lshift, "RShift": operator.rshift},
    **{"BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor},
}


@dataclass
class Pointer:
    memory: np.ndarray  # bytes
    offset: np.ndarray  # one for each thread, or one for all
    size: int  # of the allocation; a local one repeats for each thread
    local: bool = False

    def cells(self, group, offset, size):
        """The bytes of the active threads' accesses, as (thread, byte)."""
        offset = np.broadcast_to(self.offset + offset, (group.size, 1))[group.active]
        assert ((offset >= 0) & (offset + size <= self.size)).all(), f"{offset.T} is not in {self.size}"
        assert (offset % math.gcd(size, 16) == 0).all(), "misaligned access"
        if self.local:
            offset = offset + np.flatnonzero(group.active)[:, None] * self.size
        return offset + np.arange(size)

    def read(self, group, size, offset=0):
        data = np.zeros((group.size, size), np.uint8)
        data[group.active] = self.memory[self.cells(group, offset, size)]
        return data

    def write(self, group, data, offset=0):
        data = np.ascontiguousarray(_for_each_thread(group, data)).view(np.uint8)
        self.memory[self.cells(group, offset, data.shape[1])] = data[group.active]


@dataclass
class Group:
    """Threads in lockstep."""

    size: int
    values: dict
    shared: dict  # the block's allocations
    active: np.ndarray
    state: dict = field(default_factory=dict)  # for the stand-ins

    def under(self, condition, function):
        before = self.active
        self.active = before & np.broadcast_to(condition, (self.size, 1))[:, 0]
        result = function(self) if self.active.any() else None
        self.active = before
        return result


def scalar_type(node):
    name, _, lanes = str(node.ty.dtype if hasattr(node.ty, "dtype") else node.dtype).partition("x")
    return np.dtype(name), int(lanes or 1)


def run(mod, target, arguments, stand_ins):
    """Runs the module's one function on NumPy arrays, in place. `stand_ins(call, compiler)` is a closure."""
    mod = with_distinct_names(mod)
    (func,) = mod.functions.values()
    named = {}
    for param, array in zip(func.params, arguments, strict=True):
        whole = array.base if len(param.strides) and array.base is not None else array
        named[f"{param.name}_ptr"] = _moved(_pointer(bytes_of(whole)), array.ctypes.data - whole.ctypes.data)
        steps = [stride // array.itemsize for stride in array.strides][: len(param.strides)]
        for extent, size in zip([*param.shape, *param.strides], [*array.shape, *steps], strict=True):
            if isinstance(extent, ir.Var):
                named[extent.name] = np.full((1, 1), size, ir.dtype_of(extent))
    lower, _, finalize = tirx.get_tir_pipeline("fp8")
    with target:
        lowered = lower(tirx.transform.BindTarget(target.with_host("llvm"))(mod))
        kernels = {name: f for name, f in lowered.functions.items() if "_kernel" in name.name_hint}
        finished = finalize()(tvm.IRModule(kernels))
    (host,) = [f for name, f in lowered.functions.items() if name not in kernels]
    binds = {bind.var.name: bind.value for bind in ir.find(host.body, tirx.Bind)}

    def argument(var):
        """A workspace, or an integer that the host works out, if it is none of the function's."""
        if var.name not in named and var.name.endswith("_ptr"):
            named[var.name] = _pointer(np.full(WORKSPACE, POISON, np.uint8))
        elif var.name not in named:
            compiler, value = Compiler(stand_ins), binds[var.name]
            known = {compiler.slot(other): argument(other) for other in ir.find(value, ir.Var)}
            named[var.name] = compiler.expression(value)(Group(1, known, {}, np.ones(1, bool)))
        return named[var.name]

    for _, kernel in sorted(finished.functions.items(), key=lambda item: item[0].name_hint):
        with np.errstate(all="ignore"):
            _launch(kernel, argument, Compiler(stand_ins))


def bytes_of(array):
    """FP6 and FP4 are packed, as in a TVM tensor. Other types are not copied."""
    if str(array.dtype) not in SUB_BYTE:
        return array.reshape(-1).view(np.uint8)
    return pack(array)._create_view([array.size * ir.bits(array.dtype) // 8], "uint8").numpy()


def _pointer(memory):
    return Pointer(memory, np.zeros((1, 1), np.int64), memory.size)


def _launch(kernel, argument, compiler):
    values = {compiler.slot(param): argument(param) for param in kernel.params}
    probe, axes = Group(1, values, {}, np.ones(1, bool)), {}
    for launch in ir.find(kernel.body, tirx.AttrStmt, lambda x: x.attr_key == "thread_extent"):
        axes[str(launch.node.thread_tag)] = launch.node.var, compiler.expression(launch.value)(probe).item()
    lane, size = axes.pop("threadIdx.x")
    values[compiler.slot(lane)] = np.arange(size, dtype=ir.dtype_of(lane))[:, None]

    def positions(kind):
        chosen = [axis for tag, axis in axes.items() if tag.startswith(kind)]
        for at in product(*[range(extent) for _, extent in chosen]):
            pairs = zip(chosen, at, strict=True)
            yield {compiler.slot(var): np.full((1, 1), x, ir.dtype_of(var)) for (var, _), x in pairs}

    body = compiler.statement(kernel.body)
    for block in positions("blockIdx"):
        shared = {}
        groups = [
            body(Group(size, values | block | at, shared, np.ones(size, bool))) for at in positions("thr")
        ]
        while any(waiting := [next(group, False) for group in groups]):
            assert all(waiting), "some threads never reach a barrier"


class Compiler:
    """Turns IR into closures over a `Group`. A statement is a generator that yields at each barrier."""

    def __init__(self, stand_ins):
        self.stand_ins, self.slots = stand_ins, {}

    def slot(self, var):
        return self.slots.setdefault(var, len(self.slots))

    def statement(self, node):
        if isinstance(node, tirx.AttrStmt):
            return self.statement(node.body)
        if isinstance(node, tirx.SeqStmt):
            parts = [self.statement(part) for part in node.seq]
            return lambda group: (stop for part in parts for stop in part(group))
        if isinstance(node, tirx.For):
            return self._loop(node)
        if isinstance(node, tirx.IfThenElse):
            return self._branch(node)
        if ir.op_name(node).endswith("tvm_storage_sync"):
            return lambda group: iter([group.active.all() or _fail("a barrier in a divergent branch")])
        effect = self._effect(node)
        return lambda group: (effect(group), iter(()))[1]

    def _loop(self, node):
        slot, dtype, body = self.slot(node.loop_var), ir.dtype_of(node.loop_var), self.statement(node.body)
        start, extent = self.expression(node.min), self.expression(node.extent)

        def loop(group):
            for step in range(np.unique(extent(group)).item()):  # the same for all threads
                group.values[slot] = start(group) + np.array(step, dtype)
                yield from body(group)

        return loop

    def _branch(self, node):
        condition = self.expression(node.condition)
        cases = [self.statement(case) for case in (node.then_case, node.else_case) if case is not None]

        def branch(group):
            before, holds = group.active, np.broadcast_to(condition(group), (group.size, 1))[:, 0]
            for case, chosen in zip(cases, (holds, ~holds), strict=False):
                group.active = before & chosen
                if group.active.any():
                    yield from case(group)
            group.active = before

        return branch

    def _effect(self, node):
        if isinstance(node, tirx.Evaluate):
            return self.expression(node.value)
        if isinstance(node, tirx.BufferStore):
            store, value = self.writer(node), self.expression(node.value)
            return lambda group: store(group, value(group))
        if isinstance(node, tirx.AllocBuffer):
            slot, value = self.slot(node.buffer), self._allocation(node.buffer)
        elif isinstance(node, tirx.DeclBuffer):
            slot, value = self.slot(node.buffer), self.expression(node.data)
        else:
            slot, value = self.slot(node.var), self.expression(node.value)
        return lambda group: group.values.__setitem__(slot, value(group))

    def _allocation(self, buffer):
        dtype, lanes = scalar_type(buffer)
        size, slot = int(buffer.shape[0]) * dtype.itemsize * lanes, self.slot(buffer)
        zero, local = np.zeros((1, 1), np.int64), buffer.scope() == "local"

        def allocate(group):
            if local:
                return Pointer(np.full(group.size * size, POISON, np.uint8), zero, size, local=True)
            if slot not in group.shared:
                start = SHARED_START + sum(pointer.size for pointer in group.shared.values())
                group.shared[slot] = Pointer(
                    np.full(start + size, POISON, np.uint8), zero + start, start + size
                )
            return group.shared[slot]

        return allocate

    def _access(self, node):
        """(group -> pointer, group -> byte offset, bytes)."""
        buffer = node.buffer if isinstance(node, tirx.BufferStore) else node.source
        (index,), (dtype, lanes), slot = node.indices, scalar_type(buffer), self.slot(buffer)
        element, count = dtype.itemsize * lanes, 1
        if isinstance(index, tirx.Ramp):
            assert int(index.stride) == 1
            index, count = index.base, int(index.lanes)
        assert scalar_type(index)[1] == 1, "a vector access has become a gather"
        first = self.expression(index)
        return lambda group: group.values[slot], lambda group: first(group) * element, element * count

    def writer(self, node):
        """For a store, or for a load that an instruction uses as its destination."""
        pointer, offset, _ = self._access(node)
        return lambda group, value: pointer(group).write(group, value, offset(group))

    def expression(self, node):
        kind = type(node).__name__
        if kind in BINARY:
            function, a, b = BINARY[kind], self.expression(node.a), self.expression(node.b)
            return lambda group: function(a(group), b(group))
        if kind in ("IntImm", "FloatImm"):
            constant = np.full((1, 1), node.value).astype(scalar_type(node)[0])
            return lambda group: constant
        if isinstance(node, ir.Var):
            slot = self.slot(node)
            return lambda group: group.values[slot]
        if isinstance(node, ir.Load):
            (pointer, offset, size), (dtype, _) = self._access(node), scalar_type(node)
            return lambda group: pointer(group).read(group, size, offset(group)).view(dtype)
        if kind == "Call":
            return self._call(node)
        if kind == "Let":
            bind, body = self._effect(node), self.expression(node.body)
            return lambda group: (bind(group), body(group))[1]
        if kind == "Select":
            parts = [self.expression(x) for x in (node.condition, node.true_value, node.false_value)]
            return lambda group: np.where(*[part(group) for part in parts])
        if kind == "Shuffle":
            vectors, chosen = [*map(self.expression, node.vectors)], [*map(int, node.indices)]
            return lambda group: np.hstack([_for_each_thread(group, x(group)) for x in vectors])[:, chosen]
        value = self.expression(node.a if kind in ("Not", "BitwiseNot") else node.value)
        dtype, lanes = scalar_type(node)
        return {
            "Cast": lambda group: value(group).astype(dtype),
            "Broadcast": lambda group: np.repeat(value(group), lanes, 1),
            "Not": lambda group: ~value(group),
            "BitwiseNot": lambda group: ~value(group),
        }[kind]

    def _call(self, call):
        name = ir.op_name(call).rpartition(".")[2]
        if name == "buffer_data":
            return self.expression(call.args[0])
        if name == "address_of":
            pointer, offset, _ = self._access(call.args[0])
            return lambda group: _moved(pointer(group), offset(group))
        if name == "reinterpret" and isinstance(call.args[0].ty, tvm.ir.PointerType):
            pointer = self.expression(call.args[0])
            return lambda group: pointer(group).offset.astype(np.uint64)
        if name == "reinterpret":
            value, (dtype, _) = self.expression(call.args[0]), scalar_type(call)
            return lambda group: np.ascontiguousarray(value(group)).view(dtype)
        if name == "call_extern" and not call.args[0].value:  # a pair of parentheses
            return self.expression(call.args[1])
        if name == "large_uint_imm":
            constant = np.full((1, 1), int(call.args[0]) | int(call.args[1]) << 32, np.uint64)
            return lambda group: constant
        if name == "if_then_else":
            (condition, yes, no), zero = (
                map(self.expression, call.args),
                np.zeros((1, 1), scalar_type(call)[0]),
            )

            def choose(group):
                holds = condition(group)
                sides = group.under(holds, yes), group.under(~holds, no)
                return np.where(holds, *[zero if side is None else side for side in sides])

            return choose
        return self.stand_ins(call, self)


def _for_each_thread(group, value):
    return np.broadcast_to(value, (group.size, value.shape[1]))


def _moved(pointer, offset):
    return Pointer(pointer.memory, pointer.offset + offset, pointer.size, pointer.local)


def _fail(message):
    raise AssertionError(message)
