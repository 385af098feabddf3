"""Keeps CPU kernels from hanging in a forked process, such as a worker of `multiprocessing`."""

import functools
import os


@functools.cache
def protect_children() -> None:
    """Call it before a CPU kernel runs, and not sooner: until then, a child can start threads of its own.

    TVM bug: its thread pool does not survive a fork, and the child waits for ever for its parent's threads.
    """
    os.register_at_fork(after_in_child=_bypass_the_pool)


def _bypass_the_pool() -> None:
    os.environ["TVM_NUM_THREADS"] = "1"  # TVM reads it at each launch
