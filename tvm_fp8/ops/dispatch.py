"""Picks a GEMM's kernel by its actual M, and attention's by its sizes."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace

from tvm.target import Target

from ..errors import Error
from ..kernels.attention.kernel import attention_func
from ..kernels.gemm import GemmSpec, gemm_func
from ..records.attention import Call
from ..runtime import cache
from ..runtime.cache import Kernel
from ..schedule.buckets import BUCKETS
from .program import is_rehearsing

_records: ContextVar[bool] = ContextVar("records", default=True)


@contextlib.contextmanager
def using_records(wanted: bool) -> Iterator[None]:
    """Lets a benchmark measure the heuristic alone."""
    token = _records.set(wanted)
    cache.programs.clear()
    try:
        yield
    finally:
        _records.reset(token)
        cache.programs.clear()


def kernel_for(spec: GemmSpec, rows: int, target: Target) -> Kernel:
    table = _table(spec, target)
    planned = next((planned for most, planned in table if rows <= most), table[-1][1])
    return replace(_planned(spec, planned), rows=rows)


def all_kernels(spec: GemmSpec, target: Target) -> list[Kernel]:
    """Those that any M can get."""
    return [_planned(spec, rows) for rows in dict.fromkeys(rows for _, rows in _table(spec, target))]


def attention_for(call: Call, target: Target) -> Kernel:
    """With the tiling of its record, if it has one that builds."""
    plain = Kernel(attention_func, (call.spec,), call=call)
    tuned = replace(plain, arguments=(call.tiled(call.recorded(target, _records.get())[1]),))
    if tuned != plain and not is_rehearsing():
        try:
            cache.load(tuned, target)
        except Error as error:
            warnings.warn(
                f"used the heuristic, since a tuning record does not build: {error}", RuntimeWarning, 1
            )
            return plain
    return tuned


def _table(spec: GemmSpec, target: Target) -> list[tuple[int, int]]:
    grouped = spec.grouping in ("contiguous", "masked")  # the host knows only a typical group's size
    fine = (
        []
        if grouped or target.kind.name == "llvm"
        else cache.dispatch_table(_planned(spec, BUCKETS[0]), target)
    )
    return fine or [(top, top) for top in BUCKETS]


def _planned(spec: GemmSpec, rows: int) -> Kernel:
    return Kernel(gemm_func, (replace(spec, expected_rows=rows),), _records.get())
