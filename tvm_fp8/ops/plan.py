"""An operation checks its arguments and chooses its kernels once for each form of call; that is its plan.

A form is everything about the arguments but their addresses. Later calls only replay the plan (program.py).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tvm.target import Target

from ..errors import Error
from ..hardware import targets
from ..kernels import copies
from ..runtime.arrays import CPU, Array, Device, Shape, row_major
from ..runtime.cache import Kernel


@dataclass(frozen=True)
class Number:
    """A Python number among a call's arguments."""

    slot: int


@dataclass(frozen=True)
class Step:
    """A kernel, or on the CPU a Python function that gets NumPy arrays."""

    action: Kernel | Callable[..., Any]
    arguments: tuple[Array | Number, ...]


@dataclass
class Plan:
    """What a call allocates and launches, in order."""

    device: Device
    target: Target
    slots: int = 0  # the call's arguments, then its allocations
    allocations: list[Array] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    last_steps: list[Step] = field(default_factory=list)
    written: list[Array] = field(default_factory=list)  # the caller's arrays, which must overlap no other

    @property
    def kernels(self) -> list[Kernel]:
        return [step.action for step in self.steps + self.last_steps if isinstance(step.action, Kernel)]

    def empty(self, shape: Shape, dtype: str, name: str = "result") -> Array:
        """A new packed array, from the allocator of the caller's library."""
        array = Array(name, dtype, tuple(shape), row_major(shape), self.device, slot=self.slots)
        self.slots += 1
        self.allocations.append(array)
        return array

    def launch(self, action: Kernel | Callable[..., Any], *arguments: Array | Number) -> None:
        """Arrays are passed as they are: see `packed` and `output`."""
        self.steps.append(Step(action, arguments))

    def packed(self, array: Array, shape: Shape | None = None) -> Array:
        """`array` as a kernel can take it, copied if need be. A larger `shape` pads it with zeros."""
        shape = array.shape if shape is None else tuple(shape)
        if array.packed and shape == array.shape:
            return array.view(shape)
        copy = self.empty(shape, array.dtype, array.name)
        self.copy(array, copy)
        return copy

    def output(self, out: Array | None, shape: Shape, dtype: str, keep: bool = False) -> tuple[Array, Array]:
        """The packed array that a kernel should write, and the array to return: the caller's `out`, if given.

        With `keep`, what the kernel does not write keeps the value that it has in `out`.
        """
        if out is None:
            result = self.empty(shape, dtype)
            return result, result
        out.require_dtype(dtype)
        out.require_shape(shape)
        if not out.writable or out.overlaps_itself:
            raise Error(f"`{out.name}` is read-only or broadcast: pass an array that can be written")
        self.written.append(out)
        if out.packed:
            return out.view(shape), out
        staging = self.packed(out) if keep else self.empty(shape, dtype)
        self.last_steps += self._copy_steps(staging, out)
        return staging, out

    def copy(self, source: Array, destination: Array) -> None:
        """Any rank and strides. The last two axes may be longer in `destination`, and get zeros."""
        self.steps += self._copy_steps(source, destination)

    def number(self, number: Number, name: str) -> Array:
        """A Python number as a float32 scalar on the device."""
        scalar = self.empty((), "float32", name)
        self.launch(Kernel(copies.number_func, (self.device != CPU,)), number, scalar.view((1,)))
        return scalar

    def _copy_steps(self, source: Array, destination: Array) -> list[Step]:
        if destination.size == 0:
            return []
        bits = f"uint{8 * source.itemsize}"
        source, destination = (
            replace(x.broadcast((1,) * (copies.AXES - x.ndim) + x.shape), dtype=bits)
            for x in (source, destination)
        )
        if _runs_down(destination):
            source, destination = source.T, destination.T
        on_gpu = self.device != CPU
        rank = [source.ndim] if source.ndim > copies.AXES else []
        kernel = Kernel(copies.copy_func, (bits, on_gpu, on_gpu and _runs_down(source), *rank))
        return [Step(kernel, (source, destination))]


@functools.cache
def target_of(device: Device) -> Target:
    return targets.target("llvm") if device == CPU else targets.local_gpu(device.number)


def _runs_down(array: Array) -> bool:
    """Whether neighbours in memory are neighbours in a column."""
    return array.shape[-2] > 1 and (array.shape[-1] == 1 or abs(array.strides[-2]) < abs(array.strides[-1]))
