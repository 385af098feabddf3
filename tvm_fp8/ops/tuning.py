"""`tune` and `explain`, which reach both the compiler and the array-level calls."""

from collections.abc import Iterable
from typing import Any

from tvm.s_tir.meta_schedule.database import MemoryDatabase
from tvm.target import Target

from .. import compiler, targets
from ..tuning import lookup, shipped
from ..tuning.records import Problem, Record
from .definitions import GemmSpec, gemm_func
from .program import rehearsal


def explain(subject: Any, /, *args: Any, **kwargs: Any) -> list[lookup.Choice]:
    """Says which config each matmul gets, and whether from the user's records, shipped ones or the heuristic.

    `explain(mod, target)` answers for `compile(mod, target)`, and `explain(gemm, a, b, ...)` for that call.
    Each answer has a `problem`, a `source` and a `config`.
    """
    if isinstance(subject, compiler.Module) or not callable(subject):
        return _explain_module(subject, *args, **kwargs)
    with rehearsal() as kernels:
        subject(*args, **kwargs)
    with MemoryDatabase():  # as in the kernel cache
        return [x for kernel, target in kernels for x in _explain_module(kernel.func(), target)]


def _explain_module(mod: compiler.Module, target: str | Target | None = None) -> list[lookup.Choice]:
    return compiler.scheduled_with_choices(mod, targets.target(target))[1]


def ship(measured: Iterable[tuple[GemmSpec, Any]], target: str | Target) -> None:
    """For maintainers: makes each config the shipped record of its GEMM, in place of any that is there."""
    resolved, records = targets.target(target), []
    for spec, config in measured:
        ((family, matmul),) = lookup.matmuls(gemm_func(spec), resolved)
        records.append(Record.of(Problem.of(matmul, resolved), family, config))
        lookup.fitted(records[-1], family, matmul, resolved)
    shipped.update(records)
