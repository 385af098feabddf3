"""Picks a GEMM's kernel by its actual M."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace

from tvm.target import Target

from ..kernels.gemm import GemmSpec, gemm_func
from ..runtime import cache
from ..runtime.cache import Kernel
from ..schedule.buckets import BUCKETS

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
