"""A long-lived process that runs functions, and is replaced when one of them hangs or crashes.

TVM's PopenWorker leaves the time limit to the stuck process, imports torch, and outlives a killed parent.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ..errors import Error

_START_SECONDS = 300
# TVM imports torch if it can, which takes seconds, so we hide it.
_BOOTSTRAP = f"""import sys
sys.modules["torch"] = None
sys.path[:] = sys.argv[2:]
from {__name__} import serve
serve(int(sys.argv[1]))"""


class Failure(Exception):
    """What went wrong with one candidate."""


class Worker:
    """Serves one thread at a time. Any thread may close it."""

    def __init__(self) -> None:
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
                        [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *sys.path],
                        stdin=subprocess.PIPE,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,  # Ctrl-C must not look like a candidate's crash
                    )
                self._connection, self._ready = Connection(ours.detach()), False

    def call(self, timeout: float, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which are pickled. Raises Failure if it raises, crashes or overruns."""
        self.start()
        if not self._ready:
            try:
                self._ready = self._receive(_START_SECONDS)
            except Failure as failure:
                raise Error(f"a tuning worker did not start: {failure}. Try `tvm-fp8 doctor`") from None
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

    def _receive(self, timeout: float) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            status = self.stop() or 0
            raise Failure(f"crashed ({signal.strsignal(-status) if status < 0 else status})") from None
        self.stop()
        raise Failure(f"did not finish in {timeout:.0f} s")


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
