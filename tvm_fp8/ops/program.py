"""Runs operations: plans a new form of call, and replays the plan with as little Python as can be."""

import contextlib
import ctypes
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm.target import Target

from ..errors import Error
from ..runtime import cache, forks, libraries
from ..runtime.arrays import CPU, Array, Device
from ..runtime.libraries import BY_TYPE, Library, as_numpy
from .plan import Number, Plan, Step, target_of

_MOST_PROGRAMS = 8192  # one or two a distinct M, say; planning again takes well under a millisecond
_set_stream = tvm_ffi.core._env_set_current_stream  # `use_raw_stream` without its microseconds

# TVM prepares a GPU kernel during its first launch, and lets another thread launch it half-prepared.
_first_launch = threading.Lock()

Result = Array | tuple[Any, ...]  # what is no array in a tuple is returned as it is
Loader = Callable[[cache.Kernel, Target], Callable[..., Any]]

_rehearsing: ContextVar[Loader | None] = ContextVar("rehearsing", default=None)

# While a CUDA graph is captured: the context of a call on a device, which gives what the graph keeps.
Recorder = Callable[[Device], contextlib.AbstractContextManager[list[Any]]]
recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[list[tuple[cache.Kernel, Target]]]:
    """Within it, operations list their kernels instead of running them, and leave their results unwritten."""
    wanted = []

    def note(kernel: cache.Kernel, target: Target) -> Callable[..., None]:
        wanted.append((kernel, target))
        return lambda *_: None

    token = _rehearsing.set(note)
    try:
        yield wanted
    finally:
        _rehearsing.reset(token)


def is_rehearsing() -> bool:
    return _rehearsing.get() is not None


class Operation:
    """Decorates `planner(plan, *arrays, *options)`, which returns an `Array` or a tuple of them.

    Call it as `operation(arrays, options)`. An array may also be None or a number; options are hashable.
    Results are of the first array's library, and kernels run on its stream.
    """

    def __init__(self, planner: Callable[..., Result]) -> None:
        self.planner = planner
        self.names = list(inspect.signature(planner).parameters)[1:]

    def __call__(self, arrays: Sequence[Any], options: tuple[Hashable, ...] = ()) -> Any:
        if (note := _rehearsing.get()) is not None:
            forms, addresses, _owners = zip(*self._read(arrays), strict=True)
            return self._program(forms, options, note).run(arrays, [*addresses])
        if (record := recorder.get()) is not None:
            return self._record(arrays, options, record)
        # A program has one set of kernel arguments, so each thread has its own.
        call = (self, threading.get_ident(), options)
        # The shortcut: guess the form from the main shapes, and have the library confirm it in one step.
        try:
            guess: Hashable = (call, arrays[0].shape, arrays[len(arrays) > 1].shape, *map(type, arrays))
            shortcut = cache.programs.get(guess)
        except (AttributeError, RuntimeError, TypeError):  # the long way says what is wrong
            guess = shortcut = None
        if shortcut is not None and (confirmed := shortcut[0](arrays)):
            return shortcut[1].run(arrays, confirmed)

        forms, addresses, _owners = zip(*self._read(arrays), strict=True)
        try:
            program = cache.programs.get((call, forms))
        except TypeError:
            raise Error(f"the options {options} should be plain strings, numbers or tuples") from None
        if program is not None:
            # The confirmer also checks what no form holds, such as torch's inference mode.
            if (
                shortcut is not None
                and shortcut[1] is program
                and (confirm := program.library.confirmer(arrays))
            ):
                cache.programs[guess] = (confirm, program)
            return program.run(arrays, [*addresses])
        program = self._program(forms, options, cache.load)
        if not program.on_gpu:
            forks.protect_children()
        with _first_launch if program.on_gpu else contextlib.nullcontext():
            result = program.run(arrays, [*addresses])
        if len(cache.programs) >= _MOST_PROGRAMS:
            cache.programs.clear()
        cache.programs[call, forms] = program
        if guess is not None and (confirm := program.library.confirmer(arrays)):
            cache.programs[guess] = (confirm, program)
        return result

    def plan(
        self,
        arguments: Sequence[Array | Number | None],
        options: tuple[Any, ...],
        target: Target | None = None,
    ) -> tuple[Plan, Result]:
        """Needs no memory and, given a target, no device."""
        first = arguments[0]
        if not isinstance(first, Array):
            raise Error(f"`{self.names[0]}` must be a NumPy, torch, TVM or other DLPack array")
        for other in arguments:
            if isinstance(other, Array) and other.device != first.device:
                raise Error(
                    f"`{first.name}` is on {first.device} and `{other.name}` is on {other.device}: "
                    "move them to one device"
                )
        plan = Plan(first.device, target or target_of(first.device), len(arguments))
        named = zip(arguments, self.names, strict=False)
        arrays = [plan.number(x, name) if isinstance(x, Number) else x for x, name in named]
        return plan, self.planner(plan, *arrays, *options)

    def _record(self, arrays: Sequence[Any], options: tuple[Hashable, ...], record: Recorder) -> Any:
        forms, addresses, _owners = zip(*self._read(arrays), strict=True)
        if any(isinstance(form[0], libraries.DLPack) for form in forms):
            raise Error("a CUDA graph takes only torch and TVM tensors: convert others with `from_dlpack`")
        arguments = self._describe(forms)
        plan, result = self.plan(arguments, options)
        with record(plan.device) as kept, _first_launch:
            given = [x for x in arguments if isinstance(x, Array)]
            program = Program(plan, given, result, forms[0][0], cache.load)
            program.kept = kept
            try:
                return program.run(arrays, [*addresses])
            finally:
                program.kept = None  # a program is cyclic garbage, and would hold them until it is collected

    def _read(self, arrays: Sequence[Any]) -> list[libraries.Reading]:
        try:
            return [BY_TYPE[type(x)].read(x) for x in arrays]
        except KeyError:
            return [
                libraries.library_of(x, name).read(x) for x, name in zip(arrays, self.names, strict=False)
            ]

    def _describe(self, forms: Sequence[Any]) -> list[Array | Number | None]:
        def describe(slot: int, form: Any) -> Array | Number | None:
            if isinstance(form[0], libraries.Absent):
                return None
            if isinstance(form[0], libraries.Number):
                return Number(slot)
            return replace(form[0].describe(self.names[slot], form), slot=slot)

        return [describe(slot, form) for slot, form in enumerate(forms)]

    def _program(self, forms: Sequence[Any], options: tuple[Hashable, ...], load: Loader) -> "Program":
        arguments = self._describe(forms)
        plan, result = self.plan(arguments, options)
        return Program(plan, [x for x in arguments if isinstance(x, Array)], result, forms[0][0], load)


class Program:
    """A plan with its kernels loaded and their arguments laid out, all but the addresses."""

    def __init__(
        self, plan: Plan, arguments: list[Array], result: Result, library: Library, load: Loader
    ) -> None:
        self.library = library
        self.single = isinstance(result, Array)
        results = [result] if isinstance(result, Array) else result
        self.results = [self._result(plan, array) for array in results]
        self.allocations = plan.allocations
        self.allocators = [library.allocator(array) for array in plan.allocations]
        # `out` meets `other` if the distance between their addresses lies strictly between the bounds.
        self.apart = [
            (out.slot, other.slot, out.span[0] - other.span[1], out.span[1] - other.span[0])
            for out in plan.written
            for other in arguments
            if other.slot != out.slot and out.size and other.size
        ]
        self.names = {array.slot: array.name for array in arguments}
        self.kept: list[Any] | None = None  # a graph's, which must hold the temporaries too
        self.addresses: list[Any] = []  # of the call in progress
        self.fields: list[tuple[_DLTensor, int]] = []  # each with the slot whose address it takes
        self.steps = [self._step(step, plan.target, load) for step in plan.steps + plan.last_steps]
        self.stream = library.stream(plan.device)
        self.on_gpu = plan.device != CPU
        self.device = (tvm_ffi.device(*plan.device).dlpack_device_type(), plan.device.number)
        guard = library.guard(plan.device)
        self.run = self._run if guard is None else functools.partial(self._run_within, guard)

    def _run_within(self, guard: libraries.Guard, arguments: Sequence[Any], addresses: list[Any]) -> Any:
        with guard():
            return self._run(arguments, addresses)

    def _run(self, arguments: Sequence[Any], addresses: list[Any]) -> Any:
        for out, other, low, high in self.apart:
            if low < addresses[other] - addresses[out] < high:
                raise Error(f"`{self.names[out]}` overlaps `{self.names[other]}`: give it memory of its own")
        values, self.addresses = [*arguments], addresses
        try:
            for allocate in self.allocators:
                value, address = allocate()
                values.append(value)
                addresses.append(address)
        except (MemoryError, RuntimeError, ValueError) as error:  # each library has its own
            array = self.allocations[len(values) - len(arguments)]
            # Of the library's class too, which is what code that retries with a smaller batch catches.
            theirs = MemoryError if isinstance(error, MemoryError) else type(error)
            raise type("OutOfMemory", (Error, theirs), {})(
                f"{array.device} has no memory for `{array.name}`, {array.dtype} {array.shape}: "
                f"free some, or work on smaller parts ({error})"
            ) from error
        if self.kept is not None:
            self.kept += values
        for tensor, slot in self.fields:
            tensor.data = addresses[slot]
        if self.stream is None:
            for step in self.steps:
                step()
        else:
            kind, number = self.device
            stream = self.stream(number)
            previous = _set_stream(kind, number, stream)
            try:
                for step in self.steps:
                    step()
            finally:
                if previous != stream:
                    _set_stream(kind, number, previous)
        if self.single:
            return self.results[0](values)
        return tuple([result(values) for result in self.results])

    def _result(self, plan: Plan, array: Any) -> Callable[[list[Any]], Any]:
        if not isinstance(array, Array):
            return lambda _: array
        whole = next((other for other in plan.allocations if other.slot == array.slot), None)
        if whole is None:  # the caller's `out`
            return operator.itemgetter(array.slot)
        if (array.dtype, array.shape, array.strides) == (whole.dtype, whole.shape, whole.strides):
            return self.library.result(array.slot)
        if view := self.library.viewer(array):
            return lambda values: view(values[array.slot])
        copy = plan.empty(array.shape, array.dtype)
        plan.copy(*(x.view((x.size,)) if array.packed else x for x in (array, copy)))
        return self.library.result(copy.slot)

    def _step(self, step: Step, target: Target, load: Loader) -> Callable[[], Any]:
        action, arguments = step.action, step.arguments
        if not isinstance(action, cache.Kernel):
            return lambda: action(*map(self._on_host, arguments))
        function = load(action, target)
        pointers = [self._pointer(x) if isinstance(x, Array) else None for x in arguments]
        if None not in pointers:
            return functools.partial(function, *pointers)
        return lambda: function(*(p or self._on_host(x) for p, x in zip(pointers, arguments, strict=True)))

    def _on_host(self, argument: Array | Number) -> Any:
        address = self.addresses[argument.slot]
        return as_numpy(argument, address) if isinstance(argument, Array) else address

    def _pointer(self, array: Array) -> ctypes.c_void_p:
        """A kernel takes a bare DLTensor, so any view of any library's memory costs nothing to pass."""
        dtype, extents = tvm_ffi.dtype(array.dtype), ctypes.c_int64 * array.ndim
        device = tvm_ffi.device(*array.device)
        where, what = (device.dlpack_device_type(), device.index), (dtype.type_code, dtype.bits, dtype.lanes)
        tensor = _DLTensor(None, *where, array.ndim, *what, extents(*array.shape), extents(*array.strides), 0)
        self.fields.append((tensor, array.slot))
        return ctypes.c_void_p(ctypes.addressof(tensor))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )
