"""Overrides TVM's global callbacks for one build, and for one thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tvm_ffi

_LOCK = threading.RLock()


@contextlib.contextmanager
def callback(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Other threads go on reaching the callback that was there."""
    with _LOCK:
        previous = tvm_ffi.get_global_func(name, allow_missing=True)
        owner = threading.get_ident()

        def dispatch(*args: Any) -> Any:
            return (function if previous is None or threading.get_ident() == owner else previous)(*args)

        tvm_ffi.register_global_func(name, dispatch, override=True)
        try:
            yield
        finally:
            if previous is None:
                tvm_ffi.registry.remove_global_func(name)
            else:
                tvm_ffi.register_global_func(name, previous, override=True)
