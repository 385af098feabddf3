"""Runs trials on many machines, through TVM's RPC tracker and servers.

A server has a DeviceWorker of its own: kernels never run in the server's process, which a crash would end.
Each connection lies in a local worker, since TVM's client can block for ever.
"""

import functools
import json
import re
import socket
import threading
import time
from typing import Any

import tvm.rpc

from .._register import RUN_TRIAL
from ..errors import Error
from ..runtime.workers import Failure, Worker
from .device_worker import DeviceWorker, Job, ReferenceFailure

PATIENCE = 60.0  # seconds with no server at all
_CONNECT_SECONDS = 15
_POLL_SECONDS = 0.2
_SILENT_TIMEOUTS = 30  # a server that is silent for this many of a candidate's timeouts has gone
_ATTEMPTS = 3
_FAILURES = {kind.__name__: kind for kind in (Failure, ReferenceFailure)}


class Farm:
    """Takes each server that is or becomes free, and keeps it until `close`."""

    def __init__(self, address: str) -> None:
        parts = re.fullmatch(r"(.+):(\d{1,5})/(\S+)", address) if isinstance(address, str) else None
        if parts is None or int(parts[2]) >= 1 << 16:
            raise Error(f"{address!r} is not HOST:PORT/KEY, an RPC tracker's address and its servers' key")
        self._tracker, self._key = (parts[1], int(parts[2])), parts[3]
        try:
            socket.create_connection(self._tracker, _CONNECT_SECONDS).close()
        except OSError as error:
            raise Error(
                f"cannot reach an RPC tracker at {parts[1]}:{parts[2]} ({error}): "
                "start it with `python -m tvm.exec.rpc_tracker`"
            ) from None
        self._idle: list[Worker] = []
        self._connected: set[Worker] = set()
        self._spare = Worker()
        self._changed, self._recruiting = threading.Condition(), threading.Lock()
        self._closed = False

    def run(self, job: Job) -> list[float]:
        """A lost server is not the candidate's fault, so its job goes to another."""
        for _ in range(_ATTEMPTS):
            worker = self._acquire()
            try:
                answer = json.loads(worker.call(_SILENT_TIMEOUTS * job.timeout * job.effort, _send, job))
            except Failure as failure:
                reason = failure
                worker.close()
                self._connected.discard(worker)
                continue
            with self._changed:
                self._idle.append(worker)
                self._changed.notify()
            if "seconds" not in answer:
                raise _FAILURES[answer["kind"]](answer["reason"])
            return list(answer["seconds"])
        raise Failure(f"lost {_ATTEMPTS} servers, the last with: {reason}")

    def close(self) -> None:
        self._closed = True
        for worker in [self._spare, *self._connected]:
            worker.close()

    def _acquire(self) -> Worker:
        deadline, reason = time.monotonic() + PATIENCE, "none is free"
        while not self._closed:
            with self._changed:
                if self._changed.wait_for(lambda: self._idle, _POLL_SECONDS):
                    return self._idle.pop()
            if self._recruiting.acquire(blocking=False):
                try:
                    if self._spare.call(_CONNECT_SECONDS, _connect, self._tracker, self._key):
                        worker, self._spare = self._spare, Worker()
                        self._connected.add(worker)
                        return worker
                except Failure as failure:
                    reason = str(failure)
                finally:
                    self._recruiting.release()
            if self._connected:
                deadline = time.monotonic() + PATIENCE
            elif time.monotonic() > deadline:
                break
        raise Error(
            f"the tracker had no server with the key {self._key!r} for {PATIENCE:.0f} s ({reason}): "
            "start one with `python -m tvm.exec.rpc_server`, where tvm_fp8 is installed, and run again"
        )


_session: dict[str, Any] = {}  # of a local worker


def _connect(address: tuple[str, int], key: str) -> bool:
    tracker = tvm.rpc.connect_tracker(*address)
    if not tracker.summary()["queue_info"].get(key, {}).get("free"):
        return False
    session = tracker.request(key, max_retry=1)
    _session.update(run=session.get_function(RUN_TRIAL), session=session)
    return True


def _send(job: Job) -> str:
    kernels = map(bytearray, [job.reference, *job.candidates])
    return str(_session["run"](job.signature, job.effort, float(job.timeout), *kernels))


def serve(signature: str, effort: int, timeout: float, reference: bytes, *candidates: bytes) -> str:
    """The server's side of `_send`."""
    try:
        job = Job(str(signature), bytes(reference), [*map(bytes, candidates)], effort, timeout)
        return json.dumps({"seconds": _device_worker().run(job)})
    except Failure as failure:
        return json.dumps({"kind": type(failure).__name__, "reason": str(failure)})


_device_worker = functools.cache(DeviceWorker)  # a server forks for each connection, and this ends with it
