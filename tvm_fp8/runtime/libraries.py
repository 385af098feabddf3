"""The array libraries whose tensors we take and return: one class each.

`read` runs on every call and so does the least it can. `describe` runs once for each form of argument.
"""

import contextlib
import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its dtypes)
import numpy as np
import tvm
import tvm_ffi
from tvm_ffi import DLDeviceType

from ..errors import Error
from ..hardware.formats import E2M1
from .arrays import ALIGNMENT, CPU, Array, Device, Shape, dtype_name, row_major

Reading = tuple[Hashable, Any, Any]  # all that a plan depends on; the address; what keeps the memory alive
Allocator = Callable[[], tuple[Any, int]]  # makes an array, and gives it with its address
Confirmer = Callable[[Sequence[Any]], list[int] | None]  # the arguments' addresses, if they have the form
Guard = Callable[[], contextlib.AbstractContextManager[Any]]

_DEVICE_KINDS = {
    DLDeviceType.kDLCPU: "cpu",
    DLDeviceType.kDLCUDAHost: "cpu",
    DLDeviceType.kDLCUDA: "cuda",
    DLDeviceType.kDLCUDAManaged: "cuda",
}
_FP4_PAIRS = "float4_e2m1fn_x2"  # torch counts the bytes of a row, and we its values
_LEGACY_DEFAULT_STREAM = 1  # DLPack's name for stream 0


class Library:
    """TVM's tensors. The other libraries override what differs."""

    def read(self, value: Any) -> Reading:
        address = value.data_ptr()
        where = value.__dlpack_device__()
        return (self, value.dtype, value.shape, value.strides, where, address % ALIGNMENT), address, value

    def describe(self, name: str, form: Any) -> Array:
        _, dtype, shape, strides, (code, number), misalignment = form
        device = _device(name, _DEVICE_KINDS.get(code, f"DLPack device type {code}"), number)
        return Array(name, str(dtype), shape, strides, device, not misalignment)

    def allocator(self, array: Array) -> Allocator:
        shape, device = tvm_ffi.Shape(array.shape), tvm.device(*array.device)

        def allocate() -> tuple[Any, int]:
            value = tvm.runtime.empty(shape, array.dtype, device)
            return value, value.data_ptr()

        return allocate

    def stream(self, device: Device) -> Callable[[int], int] | None:
        """What gives the caller's stream on a device, unless that is TVM's current one."""
        return None

    def guard(self, device: Device) -> Guard | None:
        """A context that restores the caller's current device, which a TVM kernel sets and leaves."""
        return None

    def confirmer(self, arguments: Sequence[Any]) -> Confirmer | None:
        """A quicker way than `read` to tell that later arguments of these types have the form of these."""
        return None

    def result(self, slot: int) -> Callable[[list[Any]], Any]:
        """From a call's arguments and allocations to what the caller gets for one of the latter."""
        return operator.itemgetter(slot)

    def viewer(self, view: Array) -> Callable[[Any], Any] | None:
        """From an allocation to a view of it, if results of this library may have any strides."""
        return None


class NumPy(Library):
    def read(self, value: Any) -> Reading:
        writable = value.flags.writeable
        if not value.flags.aligned:  # its elements straddle their natural boundaries
            value, writable = value.copy(), False
        address = value.ctypes.data
        return (self, value.dtype, value.shape, value.strides, address % ALIGNMENT, writable), address, value

    def describe(self, name: str, form: Any) -> Array:
        _, dtype, shape, strides, misalignment, writable = form
        steps = tuple(stride // max(dtype.itemsize, 1) for stride in strides)
        return Array(name, str(dtype), shape, steps, CPU, not misalignment, writable, bytewise=True)

    def allocator(self, array: Array) -> Allocator:
        dtype = np.dtype(array.dtype)

        def allocate() -> tuple[Any, int]:
            value = np.empty(array.shape, dtype)
            return value, value.ctypes.data

        return allocate

    def viewer(self, view: Array) -> Callable[[Any], Any] | None:
        strides = [step * view.itemsize for step in view.strides]
        return lambda value: np.ndarray(view.shape, view.dtype, value, 0, strides)


class Torch(Library):
    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]
        # The helpers of torch.compile's kernels save microseconds. They are private, so we can do without.
        self.inductor: Any = getattr(getattr(self.torch._C, "_dynamo", None), "guards", None)

    def read(self, value: Any) -> Reading:
        try:
            address = value.data_ptr()
            form = (self, value.dtype, value.shape, value.stride(), value.device, address % ALIGNMENT)
        except RuntimeError as error:
            raise Error(f"a torch tensor has no plain memory ({error}): pass a dense tensor") from None
        if value.is_neg():  # as `z.conj().imag` is: its memory holds the opposite values
            raise Error("a torch tensor is a lazily negated view: pass its `resolve_neg()`")
        return form, address, value

    def describe(self, name: str, form: Any) -> Array:
        _, dtype, shape, strides, where, misalignment = form
        device = _device(name, where.type, where.index)
        array = Array(
            name, dtype_name(dtype), tuple(shape), strides, device, not misalignment, low_first=True
        )
        if array.dtype != _FP4_PAIRS or not shape:
            return array
        steps = (*(2 * step for step in strides[:-1]), strides[-1] if shape[-1] > 1 else 1)
        return array.view((*shape[:-1], 2 * shape[-1]), steps, E2M1.dtype)

    def allocator(self, array: Array) -> Allocator:
        if array.dtype == E2M1.dtype:
            array = array.view((*array.shape[:-1], array.shape[-1] // 2), dtype=_FP4_PAIRS)
        dtype, device = self._dtype(array), self.torch.device(str(array.device))
        layout = (array.shape, row_major(array.shape))
        if quick := getattr(self.inductor, f"_empty_strided_{array.device.kind}", None):
            empty = functools.partial(quick, *layout, dtype)  # on the current device, which `guard` sets
        else:
            empty = functools.partial(self.torch.empty_strided, *layout, dtype=dtype, device=device)

        def allocate() -> tuple[Any, int]:
            value = empty()
            return value, value.data_ptr()

        return allocate

    def stream(self, device: Device) -> Callable[[int], int] | None:
        # `torch.cuda.current_stream` takes several microseconds; this is what torch.compile's kernels call.
        return None if device == CPU else self.torch._C._cuda_getCurrentRawStream

    def guard(self, device: Device) -> Guard | None:
        if device == CPU or self.torch.cuda.device_count() == 1:
            return None
        return lambda: self.torch.cuda.device(device.number)

    def confirmer(self, arguments: Sequence[Any]) -> Confirmer | None:
        slots = [slot for slot, x in enumerate(arguments) if x is not None]
        tensors = [arguments[slot] for slot in slots]
        plain = (self.torch.Tensor, self.torch.nn.Parameter)
        if not hasattr(self.inductor, "TensorGuards") or any(
            type(x) not in plain or x.data_ptr() % ALIGNMENT for x in tensors
        ):
            return None
        same_form = self.inductor.TensorGuards(  # dtype, device, sizes and strides
            *tensors,
            dynamic_dims_sizes=[[*x.shape] for x in tensors],
            dynamic_dims_strides=[[*x.stride()] for x in tensors],
        ).check
        present = operator.itemgetter(*slots) if len(slots) > 1 else lambda values: values[:1]

        def confirm(values: Sequence[Any]) -> list[int] | None:
            if not same_form(*present(values)):
                return None
            addresses = [0 if x is None else x.data_ptr() for x in values]
            return addresses if math.gcd(ALIGNMENT, *addresses) == ALIGNMENT else None

        return confirm

    def viewer(self, view: Array) -> Callable[[Any], Any] | None:
        dtype = self._dtype(view)
        return lambda x: (x if x.dtype == dtype else x.view(dtype)).as_strided(view.shape, view.strides)

    def _dtype(self, array: Array) -> Any:
        if not hasattr(self.torch, array.dtype):
            raise Error(f"torch has no dtype {array.dtype}: pass NumPy or TVM arrays instead")
        return getattr(self.torch, array.dtype)


class DLPack(Library):
    """Any other library. DLPack does not tell its stream, so we run on TVM's and wait for the result."""

    def read(self, value: Any) -> Reading:
        try:
            code, number = value.__dlpack_device__()
            if _DEVICE_KINDS.get(code) == "cuda":  # the producer makes our stream wait for its own
                stream = tvm_ffi.get_raw_stream(tvm.cuda(number)) or _LEGACY_DEFAULT_STREAM
                return super().read(tvm_ffi.from_dlpack(value.__dlpack__(stream=stream)))
            return super().read(tvm_ffi.from_dlpack(value))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Error(
                f"a {type(value).__name__} cannot be read by DLPack ({error}): pass a NumPy or torch array"
            ) from None

    def guard(self, device: Device) -> Guard | None:
        if device == CPU:
            return None

        @contextlib.contextmanager
        def waiting() -> Any:
            yield
            gpu = tvm.cuda(device.number)
            gpu.sync(tvm_ffi.get_raw_stream(gpu))

        return waiting

    def result(self, slot: int) -> Callable[[list[Any]], Any]:
        def in_kind(values: list[Any]) -> Any:
            if hasattr(values[0], "__array_namespace__"):
                home = values[0].__array_namespace__()
            else:
                home = sys.modules.get(type(values[0]).__module__.partition(".")[0])
            return home.from_dlpack(values[slot]) if hasattr(home, "from_dlpack") else values[slot]

        return in_kind


class Number(Library):
    """A Python or NumPy number, which stands for a float32 scalar. Its value takes its address's place."""

    def read(self, value: Any) -> Reading:
        return (self,), float(value), None


class Absent(Library):
    def read(self, value: Any) -> Reading:
        return (self,), 0, None


def library_of(value: Any, name: str) -> Library:
    if type(value) not in BY_TYPE:
        BY_TYPE[type(value)] = _kind(value, name)()
    return BY_TYPE[type(value)]


BY_TYPE: dict[type, Library] = {type(None): Absent()}


def as_numpy(array: Array, address: int) -> np.ndarray:
    """A NumPy view of host memory, whoever owns it."""
    low, high = array.span
    if low == high:
        return np.empty(array.shape, array.dtype)
    memory = np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type(np.uint8) * (high - low)).from_address(address + low)
    )
    strides: Shape = tuple(step * array.itemsize for step in array.strides)
    return np.ndarray(array.shape, array.dtype, memory, -low, strides)


def _kind(value: Any, name: str) -> type[Library]:
    torch = sys.modules.get("torch")
    kinds: list[tuple[Any, type[Library]]] = [
        (np.ndarray, NumPy),
        (torch.Tensor if torch else (), Torch),
        (tvm_ffi.Tensor, Library),
        (numbers.Real, Number),
    ]
    for cls, library in kinds:
        if isinstance(value, cls):
            return library
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return DLPack
    raise Error(f"`{name}` is a {type(value).__name__}: pass a NumPy, torch, TVM or other DLPack array")


def _device(name: str, kind: str, number: int) -> Device:
    if kind not in ("cpu", "cuda"):
        raise Error(f"`{name}` is on {kind}: move it to the CPU or to a CUDA device")
    return CPU if kind == "cpu" else Device(kind, number)
