"""What a runner's worker does: checks kernels against a reference kernel, and times them beside it."""

import ctypes
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from .. import timing
from ..hardware import cuda_runtime
from ..runtime import archive
from ..runtime.workers import Failure
from .signature import Argument, Signature

_SHORTEST_HOST_REPLAY = 2e-3  # seconds
_LONG_REPLAY = 0.05  # from here on, few rounds are steady enough
_FEWEST_ROUNDS = 3


class _Bench:
    """One function's data, which serves all of its candidates."""

    def __init__(self, signature: Signature, reference: bytes) -> None:
        self.signature, self.arguments = signature, signature.arguments
        cuda_runtime.load()
        self.device = tvm.cpu() if signature.device == "llvm" else tvm.device(signature.device)
        if not self.device.exist:
            raise Failure(f"this machine has no usable {signature.device} device")
        self.exact = self._upload(self._data(exact=True))
        self.poison = {
            at: x.copyto(self.device) for at, x in enumerate(self.exact) if self.arguments[at].written
        }
        self.reference = archive.load(reference)
        self.expected = self._outputs(self.reference)

        start = time.perf_counter()
        self.reference(*self.exact)
        self.device.sync()
        seconds = time.perf_counter() - start
        count = timing.set_count(sum(x.nbytes for x in self.arguments))
        launches = int(_SHORTEST_HOST_REPLAY / seconds) + 1
        first = self._upload(self._data(exact=False))
        on_host = signature.device == "llvm"
        copies = min(count, launches) if on_host else count
        sets = [first, *([x.copyto(self.device) for x in first] for _ in range(copies - 1))]
        self.sets = (sets * launches)[:launches] if on_host else timing.rotation(sets, signature.flops)
        self.replay_seconds = seconds * len(self.sets)
        self.reference_replay = self.replay(self.reference)

    def check(self, kernel: Any) -> None:
        for at, got in self._outputs(kernel).items():
            if wrong := self.arguments[at].differences(got, self.expected[at]):
                raise Failure(f"is wrong in {wrong} elements of argument {at}")

    def replay(self, kernel: Any) -> timing.Replay:
        launches = [functools.partial(kernel, *tensors) for tensors in self.sets]
        if self.signature.device != "cuda":
            return timing.host_replay(launches)
        # Some configs are quick only right after themselves, so every other launch stands apart.
        between = timing.empty_kernel()
        apart: list[timing.Launch] = [functools.partial(_in_turn, x, between) for x in launches]
        return timing.cuda_replay([x if at % 2 else apart[at] for at, x in enumerate(launches)])

    def _outputs(self, kernel: Any) -> dict[int, np.ndarray]:
        for at, poison in self.poison.items():
            poison.copyto(self.exact[at])
        kernel(*self.exact)
        self.device.sync()
        return {at: _download(self.exact[at], self.arguments[at]) for at in self.poison}

    def _data(self, exact: bool) -> list[np.ndarray]:
        return [argument.data(seed, exact) for seed, argument in enumerate(self.arguments)]

    def _upload(self, data: list[np.ndarray]) -> list[Any]:
        tensors = [tvm.runtime.empty(x.shape, x.dtype, self.device) for x in self.arguments]
        for tensor, array in zip(tensors, data, strict=True):
            _copy("From", tensor, array)
        return tensors


_current: dict[tuple[str, bytes], _Bench] = {}


def prepare(signature: str, reference: bytes) -> float:
    """Runs the reference. Returns about how many seconds one round of timing takes it."""
    if (signature, reference) not in _current:
        _current.clear()  # first, for the memory
        _current[signature, reference] = _Bench(Signature.from_json(signature), reference)
    return _current[signature, reference].replay_seconds


def measure(candidates: Sequence[bytes], effort: int) -> list[float]:
    """Seconds a launch: the prepared reference's, then each candidate's."""
    (bench,) = _current.values()
    replays = {"reference": bench.reference_replay}
    for at, kernel in enumerate(map(archive.load, candidates)):
        bench.check(kernel)
        replays[str(at)] = bench.replay(kernel)
    slow = bench.signature.device == "llvm" and bench.replay_seconds > _LONG_REPLAY
    return list(timing.compare(replays, effort * (_FEWEST_ROUNDS if slow else timing.ROUNDS)).values())


def _in_turn(*launches: timing.Launch) -> None:
    for launch in launches:
        launch()


def _download(tensor: Any, argument: Argument) -> np.ndarray:
    array = np.empty(argument.nbytes, "uint8")
    _copy("To", tensor, array)
    return array


def _copy(direction: str, tensor: Any, array: np.ndarray) -> None:
    """As bytes, since `Tensor.copyfrom` does not pack every narrow type."""
    copy = tvm.get_global_func(f"runtime.TVMTensorCopy{direction}Bytes")
    copy(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
