"""Drops two warnings that TVM's C++ prints for every ROCm build, as it looks for a GPU that none needs."""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator

_STDERR = 2
_NOISE = re.compile(
    rb"^.*Warning: (Unable to detect ROCm version|Cannot get maximum number of threads for AMD).*\n", re.M
)


@contextlib.contextmanager
def without_rocm_warnings() -> Iterator[None]:
    """All else that is printed meanwhile follows at the end. TVM has no switch for its warnings."""
    with contextlib.ExitStack() as stack:
        if threading.active_count() == 1:  # the descriptor is every thread's
            with contextlib.suppress(OSError):  # it is closed, or there is nowhere to put a file
                stack.enter_context(_filtered())
        yield


@contextlib.contextmanager
def _filtered() -> Iterator[None]:
    with open(os.dup(_STDERR), "wb") as real, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(real.fileno(), _STDERR)
            held.seek(0)
            real.write(_NOISE.sub(b"", held.read()))
