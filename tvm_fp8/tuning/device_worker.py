"""One device, and the worker that runs kernels on it."""

from typing import NamedTuple

from .. import timing
from ..runtime.workers import Failure, Worker
from . import measure

_PREPARE_TIMEOUTS = 12  # the reference also waits for the device to start and for its data
_SLOWEST = 4  # times the reference's time: a candidate that is slower still may be stopped


class Job(NamedTuple):
    signature: str
    reference: bytes
    candidates: list[bytes]
    effort: int  # times the usual number of rounds
    timeout: float


class ReferenceFailure(Failure):
    """No candidate can be checked."""


class DeviceWorker:
    def __init__(self) -> None:
        self._worker = Worker()
        self._worker.start()

    def run(self, job: Job) -> list[float]:
        try:
            return self._run(job)
        except Failure:
            self._worker.stop()  # a CUDA error is sticky, and a wrong kernel may have written anywhere
            raise

    def close(self) -> None:
        self._worker.close()

    def _run(self, job: Job) -> list[float]:
        try:
            each = self._worker.call(_PREPARE_TIMEOUTS * job.timeout, measure.prepare, *job[:2])
        except Failure as failure:
            raise ReferenceFailure(f"the reference kernel failed: {failure}") from None
        replays = job.effort * timing.ROUNDS * (1 + _SLOWEST * len(job.candidates))
        return self._worker.call(job.timeout + each * replays, measure.measure, job.candidates, job.effort)
