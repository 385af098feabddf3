"""Streams of any library, and what has to be in force while one is captured."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi

from ..errors import Error
from ..hardware import cuda_runtime
from ..ops import program
from ..runtime.arrays import Device

MODES = ("relaxed", "thread_local", "global")
_DEFAULT_STREAMS = (0, 1)  # the null stream and the legacy one, which cannot be captured


@functools.cache
def core() -> Any:
    """`cuda.core`."""
    if cuda_runtime.device(0) is None:
        raise Error("CUDA graphs need an NVIDIA GPU: run `tvm-fp8 doctor`")
    try:
        import cuda.core.graph
    except ImportError as error:
        raise Error(f"CUDA graphs need cuda.core ({error}): pip install 'tvm-fp8[graph]'") from None
    return cuda.core


def device(index: int | None = None) -> Any:
    """That device, else the thread's current one, with its context made current."""
    found = core().Device(index)
    found.set_current()
    return found


def current_torch() -> Any:
    """torch, if this process uses it on a GPU."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    value = getattr(stream, "cuda_stream", getattr(stream, "value", stream))  # torch's; ctypes'
    if not isinstance(value, int) and type(value).__name__ not in ("CUstream", "cudaStream_t"):
        raise Error(f"`stream` is a {type(stream).__name__}: pass a torch or cuda.core stream, or its handle")
    return int(value)


def current(index: int, follows_torch: bool) -> int:
    """The handle of the stream that the caller's work is on."""
    if follows_torch and (torch := current_torch()):
        return int(torch.cuda.current_stream(index).cuda_stream)
    return int(tvm_ffi.get_raw_stream(tvm.cuda(index)) or 0)


def is_capturing(stream: Any = None) -> bool:
    """Whether that stream is being captured; with none, whether TVM's or torch's current stream is."""
    if stream is not None:
        return _is_capturing(handle(stream))
    if cuda_runtime.device(0) is None:
        return False
    index = device().device_id
    return any(_is_capturing(current(index, follows_torch)) for follows_torch in (False, True))


def _is_capturing(stream: int) -> bool:
    if stream in _DEFAULT_STREAMS:
        return False
    core()
    from cuda.bindings import driver

    status, capture = driver.cuStreamIsCapturing(stream)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Error(f"cannot ask about the stream {stream:#x} ({status.name}): pass one that is open")
    return bool(capture != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread allocate and load kernels, whatever mode a capture has."""
    from cuda.bindings import driver

    exchange = driver.cuThreadExchangeStreamCaptureMode
    _, previous = exchange(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        exchange(previous)


@contextlib.contextmanager
def reporting(action: str, kind: type[Error] = Error) -> Iterator[None]:
    """cuda.core's exception for a driver's error is not public, so this takes any."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise kind(f"cannot {action}: {error}") from error


class Workspace:
    """A stream to capture, and the pool that torch allocates from meanwhile.

    A torch op frees its temporaries at once. In a pool that the graph holds, nothing else can get them.
    """

    def __init__(self, stream: Any = None) -> None:
        self.device = device()
        if stream is None:
            self.stream = self.device.create_stream()
        elif handle(stream) in _DEFAULT_STREAMS:
            raise Error("the default stream cannot be captured: pass another, or none")
        else:
            self.stream = core().Stream.from_handle(handle(stream))
        self._pool: Any = None

    @contextlib.contextmanager
    def capturing(self, mode: str, kept: list[Any]) -> Iterator[Any]:
        """Gives cuda.core's builder, which has the graph afterwards. `kept` gets the tensors of our calls."""
        if mode not in MODES:
            raise Error(f"`mode` is {mode!r}: use one of {', '.join(map(repr, MODES))}")
        if is_capturing(self.stream):
            raise Error("the stream is being captured already: end that capture, or pass another stream")
        kept.append(self)
        token = program.recorder.set(functools.partial(self._record, kept))
        try:
            with self._own_pool(), self.on(self.stream), _building(self.stream, mode) as builder:
                yield builder
        finally:
            program.recorder.reset(token)

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """Makes it TVM's current stream, and torch's."""
        index = self.device.device_id
        with contextlib.ExitStack() as stack:
            if torch := current_torch():
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(handle(stream), index)))
            stack.enter_context(tvm_ffi.use_raw_stream(tvm.cuda(index), handle(stream)))
            yield

    @contextlib.contextmanager
    def _record(self, kept: list[Any], where: Device) -> Iterator[list[Any]]:
        if where != (own := Device("cuda", self.device.device_id)):
            raise Error(
                f"a call on {where} would run now and not in the graph, which is on {own}: "
                "move its arrays there, or make their GPU the current one"
            )
        with relaxed():
            yield kept

    @contextlib.contextmanager
    def _own_pool(self) -> Iterator[None]:
        """As `torch.cuda.use_mem_pool`, but its `MemPool` frees when collected, which spoils a capture."""
        torch, index = current_torch(), self.device.device_id
        if torch is None:
            yield
            return
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, self._pool)
        weakref.finalize(self, torch._C._cuda_releasePool, index, self._pool).atexit = False
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(index, self._pool)


@contextlib.contextmanager
def _building(stream: Any, mode: str) -> Iterator[Any]:
    with reporting("begin the capture"):
        builder = stream.create_graph_builder().begin_building(mode)
    try:
        yield builder
    except BaseException:
        with contextlib.suppress(Error):  # the caller's exception says more
            _end(builder, stream)
        raise
    _end(builder, stream)


def _end(builder: Any, stream: Any) -> None:
    try:
        builder.end_building()
    except Exception as error:
        from cuda.bindings import driver

        # Older releases of cuda.core leave a spoilt capture open, and free its graph again when collected.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(builder))
        if is_capturing(stream):
            driver.cuStreamEndCapture(handle(stream))
        raise Error(
            f"the capture was spoilt ({error}): do not wait for the GPU, or copy to the host, during it"
        ) from error
