"""Checks and times candidates, in a worker that one of them may hang or crash."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..errors import Error
from ..runtime.workers import Failure
from .builder import CANDIDATE, REFERENCE, SIGNATURE
from .device_worker import DeviceWorker, Job
from .farm import Farm

TIMEOUT = 10.0
_MOST_SERVERS = 64


class RunnerPool:
    """This machine's device, or a farm's."""

    def __init__(self, farm: str | None = None, timeout: float = TIMEOUT) -> None:
        if not timeout > 0:
            raise Error(f"the timeout must be a positive number of seconds, not {timeout}")
        self.timeout = timeout
        self.devices = DeviceWorker() if farm is None else Farm(farm)
        self._threads = ThreadPoolExecutor(1 if farm is None else _MOST_SERVERS)

    def run(
        self, signature: str, reference: bytes, candidates: Sequence[bytes], effort: int = 1
    ) -> Future[list[float]]:
        """Seconds a launch: the reference's, then each candidate's. A Failure is the candidates' fault."""
        job = Job(signature, reference, list(candidates), effort, self.timeout)
        return self._threads.submit(self.devices.run, job)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.devices.close()


@derived_object
class Runner(ms.runner.PyRunner):
    """MetaSchedule's runner for our `Builder`'s artifacts: it checks a candidate's output, then times it.

    `farm` is "HOST:PORT/KEY", an RPC tracker and the key of its servers. A candidate that is wrong, crashes,
    or takes `timeout` seconds longer than a slow kernel would, fails its trial.
    """

    def __init__(self, farm: str | None = None, timeout: float = TIMEOUT) -> None:
        self._pool = RunnerPool(farm, timeout)
        self._first_times: dict[int, float] = {}
        weakref.finalize(self, self._pool.close)

    def run(self, runner_inputs: list[ms.runner.RunnerInput]) -> list[ms.runner.RunnerFuture]:
        """Returns when all are done, so that no build or search competes with a CPU's timing."""
        jobs = [self._submit(Path(str(job.artifact_path)).parent) for job in runner_inputs]
        return [_Finished(self._result(*job)) for job in jobs]

    def _submit(self, folder: Path) -> tuple[int, bool, Future[list[float]]]:
        if not (folder / SIGNATURE).exists():
            raise Error("tvm_fp8.tuning.Runner takes only the artifacts of tvm_fp8.tuning.Builder")
        candidate, checked = (folder / CANDIDATE).read_bytes(), (folder / REFERENCE).exists()
        reference = (folder / REFERENCE).read_bytes() if checked else candidate
        future = self._pool.run((folder / SIGNATURE).read_text(), reference, ([candidate] if checked else []))
        return hash(reference), checked, future

    def _result(self, key: int, checked: bool, future: Future[list[float]]) -> ms.runner.RunnerResult:
        try:
            times = future.result()
        except Failure as failure:
            return ms.runner.RunnerResult(None, str(failure))
        drift = times[0] / self._first_times.setdefault(key, times[0]) if checked else 1
        return ms.runner.RunnerResult([times[-1] / drift], None)


@derived_object
class _Finished(ms.runner.PyRunnerFuture):
    def __init__(self, result: ms.runner.RunnerResult) -> None:
        self._result = result

    def done(self) -> bool:
        return True

    def result(self) -> ms.runner.RunnerResult:
        return self._result
