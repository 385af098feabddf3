"""`tune` and `explain`, which reach both the compiler and the array-level calls."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir.meta_schedule.database import Database, MemoryDatabase
from tvm.target import Target

from .. import tir
from ..errors import Error
from ..hardware import cuda_runtime, targets
from ..kernels.gemm import GemmSpec, gemm_func
from ..match.matmul import EXPECTED_ROWS
from ..ops.program import rehearsal
from ..records import folders, lookup, shipped
from ..records.record import Problem, Record, machine, with_rows
from ..runtime import cache
from ..schedule.buckets import step
from .compile import decisions


def tune(
    mod: tir.Module | Callable[[], Any],
    target: str | Target | None = None,
    *,
    work_dir: str | os.PathLike[str] | None = None,
    trials: int = 64,
    rows: int | Iterable[int] = (),
    farm: str | None = None,
    timeout: float = 10.0,
    quiet: bool = False,
) -> Database:
    """Searches for each matmul's fastest config, until `work_dir` holds that many `trials` of it.

    `mod` may also be a function of no arguments. It is called once with our kernels skipped, and the GEMMs
    and the attention that it would have run are tuned, for the device of its arrays.

    `compile` and `gemm` find the records if `work_dir` is left out, or is named in $TVM_FP8_RECORDS;
    `compile` also finds them within `with database:`. A symbolic M is tuned for each of `rows`,
    by default the function's "fp8.expected_rows". `farm` is an RPC tracker's "HOST:PORT/KEY". A candidate is
    given up after about `timeout` seconds.
    """
    from ..tuning import report, session

    kernels, resolved = _rehearsed(mod, target) if _is_call(mod) else ([], targets.target(target))
    folder = Path(work_dir or folders.folders()[0]).expanduser()
    rows = list(rows) if isinstance(rows, Iterable) else [rows]
    if bad := [x for x in (trials, *rows) if not isinstance(x, Integral) or x < 1]:
        raise Error(f"`trials` and `rows` must be positive integers, not {bad[0]!r}")
    if farm is None:
        _check_is_here(resolved)
    gemms = [x.func().with_attr(EXPECTED_ROWS, x.rows) for x in kernels if x.rows]
    functions = gemms if _is_call(mod) else list(tir.as_module(mod).functions.values())
    if not all(isinstance(func, tvm.tirx.PrimFunc) for func in functions):  # Relax makes its own, as it fuses
        functions = [func for func, _ in decisions(mod, resolved)]
    attentions = [session.attention_task(x.call, resolved) for x in kernels if x.call]
    tasks = {task.space.problem: task for task in (*session.tasks(functions, resolved, rows), *attentions)}
    if not tasks:
        raise Error(f"there is no unscheduled matmul to tune that {machine(resolved)} has a schedule for")

    outcomes, progress = [], report.Progress(trials, quiet)
    try:
        with session.Session(resolved, folder, farm, timeout, progress) as run:
            for task in tasks.values():
                outcomes.append(run.tune(task, trials))
    finally:
        cache.forget()
        if outcomes:
            report.conclude(folder, outcomes, quiet)
    return session.database(outcomes, resolved)


def _is_call(subject: Any) -> bool:
    return callable(subject) and not isinstance(subject, tir.Module)


def _rehearsed(function: Any, target: str | Target | None) -> tuple[list[cache.Kernel], Target]:
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise Error("`tune` calls a function with no arguments: pass `lambda: attention(q, k, v)`") from None
    with rehearsal() as wanted:
        function()
    named = [] if target is None and wanted else [targets.target(target)]
    machines = {machine(x): x for x in (*named, *(x for _, x in wanted))}
    if len(machines) > 1:
        raise Error(f"cannot tune for {' and '.join(machines)} at once: the arrays' one device is the target")
    return [kernel for kernel, _ in wanted], next(iter(machines.values()))


def _check_is_here(target: Target) -> None:
    if target.kind.name == "llvm":
        return
    if target.kind.name == "rocm":
        here = tvm.rocm().exist
    else:
        here = cuda_runtime.device(0) and _capability(targets.local_gpu()) == _capability(target)
    if not here:
        raise Error(
            f"this machine has no {targets.architecture(target).name} GPU to time kernels on: "
            "tune where there is one, or name a farm"
        )


def _capability(target: Target) -> str:
    return targets.architecture(target).name.rstrip("af")


def explain(subject: Any, /, *args: Any, **kwargs: Any) -> list[lookup.Choice]:
    """Says which config each matmul gets, and whether from the user's records, shipped ones or the heuristic.

    `explain(mod, target)` answers for `compile(mod, target)`, and `explain(gemm, a, b, ...)` for that call.
    Each answer has a `problem`, a `source` and a `config`.
    """
    if not _is_call(subject):
        return _explain_module(subject, *args, **kwargs)
    with rehearsal() as kernels:
        subject(*args, **kwargs)
    with MemoryDatabase():  # as in the kernel cache
        found = [(x, kernel.rows) for kernel, target in kernels for x in _explain_kernel(kernel, target)]
    # One kernel serves many M, so the problem names the caller's.
    return [replace(x, problem=with_rows(x.problem, step(rows))) if rows else x for x, rows in found]


def _explain_kernel(kernel: cache.Kernel, target: Target) -> list[lookup.Choice]:
    if kernel.call:
        return [lookup.Choice(kernel.call.problem(target).product, *kernel.call.recorded(target))]
    return _explain_module(kernel.func(), target)


def _explain_module(mod: tir.Module, target: str | Target | None = None) -> list[lookup.Choice]:
    return [x for _, choices in decisions(mod, targets.target(target)) for x in choices]


def ship(measured: Iterable[tuple[GemmSpec, Any]], target: str | Target) -> None:
    """For maintainers: makes each config the shipped record of its GEMM, in place of any that is there."""
    resolved, records = targets.target(target), []
    for spec, config in measured:
        ((family, matmul),) = lookup.matmuls(gemm_func(spec), resolved)
        records.append(Record.of(Problem.of(matmul, resolved), family, config))
        lookup.fitted(records[-1], family, matmul, resolved)
    shipped.update(records)
