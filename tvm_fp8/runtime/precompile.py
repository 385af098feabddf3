"""Compiles many kernels at once, a process each: lowering is Python, so threads would take turns."""

import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tvm.target import Target

from ..errors import Error
from ..hardware import cuda_runtime
from . import cache
from .cache import Kernel
from .workers import cores

# One fresh process imports TVM and forks the rest: the caller may hold a CUDA context, so it cannot fork, and
# "spawn" would run its main script again. TVM imports torch if it can, which takes seconds, so we hide it.
_BOOTSTRAP = f"""import sys
sys.modules["torch"] = None
sys.path[:] = sys.argv[2:]
from {__name__} import serve
serve(sys.argv[1])"""


def compile_all(jobs: Iterable[tuple[Kernel, Target]]) -> None:
    """Brings the kernels into memory, compiling in parallel those that are not on disk."""
    distinct = {(kernel, str(target)): (kernel, target) for kernel, target in jobs}
    missing = [key for key, job in distinct.items() if not cache.holds(*job)]
    if min(len(missing), cores()) > 1:
        with tempfile.TemporaryDirectory() as scratch:
            mailbox = Path(scratch, "mailbox")
            mailbox.write_bytes(pickle.dumps(missing))
            command = [sys.executable, "-c", _BOOTSTRAP, str(mailbox), *sys.path]
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
            )
            if done.returncode:
                raise Error(f"a compiling process failed (status {done.returncode}):\n{done.stderr[-2000:]}")
            for key, entry in zip(missing, pickle.loads(mailbox.read_bytes()), strict=True):
                if entry is not None:
                    cache.add(*distinct[key], entry)
    for job in distinct.values():
        cache.load(*job)


def serve(mailbox: str) -> None:
    """The helper process: replaces the request in the mailbox with the entries."""
    from .. import tir  # noqa: F401 (once, before the fork)

    cuda_runtime.load()  # without it, TVM keeps CUDA source in place of the binary
    jobs = pickle.loads(Path(mailbox).read_bytes())
    with ProcessPoolExecutor(min(len(jobs), cores()), multiprocessing.get_context("fork")) as pool:
        entries = list(pool.map(_entry, jobs))
    Path(mailbox).write_bytes(pickle.dumps(entries))


def _entry(job: tuple[Kernel, str]) -> bytes | None:
    kernel, target = job
    try:
        return cache.compile_entry(kernel, Target(target))
    except Exception:  # the caller compiles this one again, and so gets the error with its traceback
        return None
