"""How kernels are timed.

A candidate is a CUDA graph of several launches, which rotate over operand sets that together outgrow the L2
cache. Candidates take turns, so that a card whose clocks drift is unkind to all alike, and the median counts.
"""

import functools
import statistics
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import tvm
import tvm_ffi

from .errors import Error
from .ir import ceil_div

ROTATED_BYTES = 150_000_000  # three times an H100's L2 cache
ROUNDS = 11
_MOST_SETS = 256  # operands so small that they need more live in the cache in real use too
_WARM_UP_ROUNDS = 2
_FEWEST_LAUNCHES = 8
_FEWEST_SHORT_LAUNCHES = 32  # the gap between two graphs is microseconds, and must not show
_SHORT_FLOPS = 1e11
_EMPTY_KERNEL = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }\n\0"

Launch = Callable[[], Any]
Replay = Callable[[], Callable[[], float]]  # starts a run; its result waits, and gives the seconds a launch
T = TypeVar("T")


def set_count(nbytes: int) -> int:
    """How many sets of operands to rotate over, each of that size."""
    return int(min(ceil_div(ROTATED_BYTES, max(nbytes, 1)), _MOST_SETS))


def rotation(sets: Sequence[T], flops: float) -> list[T]:
    """The operand set of each launch of a graph."""
    fewest = _FEWEST_SHORT_LAUNCHES if flops < _SHORT_FLOPS else _FEWEST_LAUNCHES
    return [*sets] * int(ceil_div(fewest, len(sets)))


def compare(replays: Mapping[str, Replay], rounds: int = ROUNDS) -> dict[str, float]:
    """Each candidate's median seconds a launch. All runs are queued at once, to keep the GPU busy."""
    names = list(replays)
    runs: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
    for turn in range(_WARM_UP_ROUNDS + rounds):
        first = turn % len(names)
        # A run inherits the clocks that its predecessor's power left, so the direction alternates too.
        for name in (names[first:] + names[:first])[:: -1 if turn % 2 else 1]:
            runs[name].append(replays[name]())
    return {name: statistics.median([wait() for wait in runs[name]][_WARM_UP_ROUNDS:]) for name in names}


def host_replay(launches: Sequence[Launch]) -> Replay:
    """For the CPU."""

    def replay() -> Callable[[], float]:
        start = time.perf_counter()
        for launch in launches:
            launch()
        seconds = (time.perf_counter() - start) / len(launches)
        return lambda: seconds

    return replay


def torch_replay(launches: Sequence[Launch]) -> Replay:
    """For launches on torch's current stream, which may allocate. Each must have run once before."""
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # `torch.cuda.graph` would also empty the allocator's cache, slowly
        graph.capture_begin()
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()

    def replay() -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()

        def wait() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / len(launches)

        return wait

    return replay


def cuda_replay(launches: Sequence[Launch], index: int = 0) -> Replay:
    """For launches on TVM's current stream, which must not make tensors. Each must have run once before."""
    from cuda.bindings import driver

    device = tvm.cuda(index)
    device.sync()  # also makes the device's context current
    stream = _call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    try:
        _call("cuStreamBeginCapture", stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            with tvm_ffi.use_raw_stream(device, int(stream)):
                for launch in launches:
                    launch()
        finally:
            graph = _call("cuStreamEndCapture", stream)
        executable = _call("cuGraphInstantiate", graph, 0)
        _call("cuGraphDestroy", graph)
    finally:
        driver.cuStreamDestroy(stream)

    def replay() -> Callable[[], float]:
        start, end, default_stream = _call("cuEventCreate", 0), _call("cuEventCreate", 0), driver.CUstream(0)
        _call("cuEventRecord", start, default_stream)
        _call("cuGraphLaunch", executable, default_stream)
        _call("cuEventRecord", end, default_stream)

        def wait() -> float:
            _call("cuEventSynchronize", end)
            milliseconds = _call("cuEventElapsedTime", start, end)
            _call("cuEventDestroy", start)
            _call("cuEventDestroy", end)
            return float(milliseconds) / 1e3 / len(launches)

        return wait

    weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
    return replay


@functools.cache
def empty_kernel(index: int = 0) -> Launch:
    """On TVM's current stream. Like another library's kernel, it lets no successor start early."""
    device = tvm.cuda(index)
    device.sync()
    function = _call("cuModuleGetFunction", _call("cuModuleLoadData", _EMPTY_KERNEL), b"empty")
    return lambda: _call("cuLaunchKernel", function, *[1] * 6, 0, tvm_ffi.get_raw_stream(device), 0, 0)


def _call(name: str, *args: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Error(f"{name} failed with {status.name}")
    return results[0] if results else None
