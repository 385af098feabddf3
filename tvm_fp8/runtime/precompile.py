"""Compiles many kernels at once, a process each: lowering is Python, so threads would take turns."""

import contextlib
from collections.abc import Iterable

from tvm.target import Target

from ..errors import Error
from ..hardware import cuda_runtime
from . import cache
from .cache import Kernel
from .workers import Failure, Pool, cores


def compile_all(jobs: Iterable[tuple[Kernel, Target]]) -> None:
    """Brings the kernels into memory, compiling in parallel those that are not on disk."""
    distinct = {(kernel, str(target)): (kernel, target) for kernel, target in jobs}
    missing = [key for key, job in distinct.items() if not cache.holds(*job)]
    if min(len(missing), cores()) > 1:
        with contextlib.closing(Pool()) as pool:
            entries = {key: pool.submit(_entry, *key) for key in missing}
            try:
                for key, entry in entries.items():
                    if entry.result() is not None:
                        cache.add(*distinct[key], entry.result())
            except Failure as failure:
                raise Error(f"a compiling process failed: {failure}. Try `tvm-fp8 doctor`") from None
    for job in distinct.values():
        cache.load(*job)


def _entry(kernel: Kernel, target: str) -> bytes | None:
    cuda_runtime.load()  # without it, TVM keeps CUDA source in place of the binary
    try:
        return cache.compile_entry(kernel, Target(target))
    except Exception:  # the caller compiles this one again, and so gets the error with its traceback
        return None
