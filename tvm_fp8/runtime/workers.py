"""Long-lived processes that run functions, and are replaced when one of them hangs or crashes.

TVM's PopenWorker leaves the time limit to the stuck process, imports torch, and outlives a killed parent.
`multiprocessing` would either fork a caller that holds a CUDA context, or run its main script again.
"""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from ..errors import Error

_START_SECONDS = 300
_MOST_WORKERS = 32
_HIDE_TORCH = "import sys; sys.modules['torch'] = None\n"  # TVM imports it if it can, which takes seconds
_BOOTSTRAP = f"""import sys
sys.path[:] = sys.argv[2:]
from {__name__} import serve
serve(int(sys.argv[1]))"""


class Failure(Exception):
    """What went wrong with one call."""


class Worker:
    """Serves one thread at a time. Any thread may close it."""

    def __init__(self, with_torch: bool = False) -> None:
        self._script = _BOOTSTRAP if with_torch else _HIDE_TORCH + _BOOTSTRAP
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = self._ready = False

    def start(self) -> None:
        """Returns at once, so that the imports overlap with the caller's work."""
        with self._lock:
            if self._closed:
                raise Error("the tuner's workers have been closed: make a new Builder or Runner")
            if self._process is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-c", self._script, str(theirs.fileno()), *sys.path],
                        stdin=subprocess.PIPE,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,  # Ctrl-C must not look like a candidate's crash
                    )
                self._connection, self._ready = Connection(ours.detach()), False

    def call(self, timeout: float | None, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which are pickled. Raises Failure if it raises, crashes or overruns."""
        self.start()
        if not self._ready:
            try:
                self._ready = self._receive(_START_SECONDS)
            except Failure as failure:
                raise Error(f"a worker process did not start: {failure}. Try `tvm-fp8 doctor`") from None
        with contextlib.suppress(OSError):  # it has died, as the answer will show
            self._connection.send((function, args))
        succeeded, value = self._receive(timeout)
        if not succeeded:
            raise Failure(value)
        return value

    def stop(self) -> int | None:
        """The next call starts another process. Returns this one's exit status."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.communicate()
        return process.returncode

    def close(self) -> None:
        self._closed = True
        self.stop()

    def _receive(self, timeout: float | None) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            status = self.stop() or 0
            raise Failure(f"crashed ({signal.strsignal(-status) if status < 0 else status})") from None
        self.stop()
        raise Failure(f"did not finish in {timeout:.0f} s")


class Pool:
    """Workers that start as they are needed: one a core at most, unless `workers` says otherwise."""

    def __init__(
        self, workers: int | None = None, timeout: float | None = None, with_torch: bool = False
    ) -> None:
        if workers is not None and workers < 1:
            raise Error(f"there must be at least one worker, not {workers}")
        self.timeout = timeout
        self.workers = [Worker(with_torch) for _ in range(workers or min(cores(), _MOST_WORKERS))]
        self._threads = ThreadPoolExecutor(len(self.workers))
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()  # so that a small job starts few processes
        for worker in reversed(self.workers):
            self._idle.put(worker)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """As `Worker.call`, on the first that is free."""
        return self._threads.submit(self._call, function, *args)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            worker.close()

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(self.timeout, function, *args)
        finally:
            self._idle.put(worker)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        connection.send(True)
        while True:
            function, args = connection.recv()
            try:
                answer = True, function(*args)
            except (Error, Failure) as error:
                answer = False, str(error)
            except Exception as error:
                answer = False, "".join(traceback.format_exception_only(error)).strip()
            connection.send(answer)


def _exit_with_parent() -> None:
    """The parent holds our input open. If it is killed, no hung kernel may keep the GPU."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
