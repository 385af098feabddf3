"""A tuning run: searches a matmul at a time, and stores each trial as it ends."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..errors import Error
from ..ir import static
from ..ir.blocks import root_block
from ..match.matmul import EXPECTED_ROWS
from ..match.normalize import normalize
from ..records import annotations, folders, lookup
from ..records.attention import Call
from ..records.folders import CONFIG, FAILED, FAILURE, WON, Trial
from ..records.record import Record
from ..runtime.workers import Failure
from ..schedule import stages
from ..schedule.buckets import step
from . import attention, interrupts, runner, signature
from .builder import BuilderPool
from .device_worker import ReferenceFailure
from .search import Search
from .space import Space, spaces

_FINALISTS = 5
_FINAL_EFFORT = 3
_BATCHES = 8  # each learns from those before it
_SMALLEST_BATCH, _LARGEST_BATCH = 4, 32
_LONGEST_REASON = 300


@dataclass(frozen=True)
class Task:
    """One matmul of one function, for one M."""

    func: tirx.PrimFunc  # as it is built
    static: tirx.PrimFunc  # as it is searched: MetaSchedule takes no symbolic shapes
    number: int
    space: Space
    signature: str

    def schedule(self, trial: Trial) -> s_tir.Schedule:
        """Its trace is what is stored, and its function is what is built."""
        sch = s_tir.Schedule(self.func)
        root = stages.root(sch)
        notes = {f"{CONFIG}{self.number}": trial.record, FAILURE: trial.failure, WON: trial.won}
        for key, value in notes.items():
            if value is not None:
                sch.annotate(root, key, str(value))
        return sch


@dataclass(frozen=True)
class Outcome:
    task: Task
    trials: list[Trial]  # in order, with those of earlier runs
    winner: Trial
    heuristic_seconds: float


def tasks(functions: Iterable[tirx.PrimFunc], target: Target, rows: Sequence[int] = ()) -> Iterator[Task]:
    for func in functions:
        if not func.attrs.get("tirx.is_scheduled"):
            with interrupts.deferred():
                found = [*_tasks_of(annotations.erase(func), target, rows)]
            yield from found


def attention_task(call: Call, target: Target) -> Task:
    func = attention.stand_in(call)
    return Task(func, func, 0, spaces(func, target)[0], attention.signature(call, target).to_json())


def _tasks_of(func: tirx.PrimFunc, target: Target, rows: Sequence[int]) -> Iterator[Task]:
    normal = normalize(func)  # the matmuls speak of its variables
    func = func if root_block(func) else normal  # a trace annotates the root
    matmuls = [matmul for _, matmul in lookup.matmuls(normal, target)]
    symbolic = [matmul.rows for matmul in matmuls if static(matmul.m) is None]
    steps = [*dict.fromkeys(map(step, rows or symbolic[:1]))] if symbolic else ([0] if matmuls else [])
    for top in steps:
        planned, normal = (x.with_attr(EXPECTED_ROWS, top) if top else x for x in (func, normal))
        matmuls = [replace(matmul, rows=top or matmul.rows) for matmul in matmuls]
        arguments = signature.Signature.of(normal, matmuls, target.kind.name).to_json()
        fixed = signature.specialized(normal, matmuls)
        for number, space in enumerate(spaces(fixed, target)):
            yield Task(planned, fixed, number, space, arguments)


class Session(contextlib.AbstractContextManager["Session"]):
    def __init__(
        self,
        target: Target,
        folder: Path,
        farm: str | None = None,
        timeout: float = runner.TIMEOUT,
        on_trial: Callable[[Task, Sequence[Trial]], None] = lambda *_: None,
    ) -> None:
        self.target, self.folder, self.on_trial = target, folder, on_trial
        self.shares_cores = farm is None and target.kind.name == "llvm"
        self._settings = farm, timeout
        self._builder = BuilderPool()
        self._runner: runner.RunnerPool | None = None
        self._database: ms.Database | None = None
        self._kernels: dict[Record, Future[bytes]] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None

    def __exit__(self, *_exception: object) -> None:
        self._builder.close()
        if self._runner is not None:
            self._runner.close()

    def tune(self, task: Task, trials: int) -> Outcome:
        """Goes on until the folder has that many trials of the task, whoever made them."""
        space, self._kernels, search = task.space, {}, None
        batch = min(max(trials // _BATCHES, _SMALLEST_BATCH), _LARGEST_BATCH)
        # An interrupted run must not leave, as its best, something worse than what `compile` had before.
        known = [x for x in map(space.record, range(space.known)) if x not in self.tried(task)]
        if unfinished := known or len(self.tried(task)) < min(trials, len(space)):
            self._start(batch)
        for record in known:
            self.try_all(task, [record])
        while (wanted := min(trials, len(space)) - len(tried := self.tried(task))) > 0:
            with interrupts.deferred():
                search = search or Search(task.static, self.target, task.number, trials, batch)
                records = search.propose(tried)[:wanted]
            if not records:
                break
            self.try_all(task, records)
        if unfinished or self._history(task)[-1].won is None:
            self.hold_final(task)
        winner = max(self._history(task), key=lambda trial: trial.won or 0)
        return Outcome(task, list(self.tried(task).values()), winner, self._anchor(task) or winner.seconds)

    def tried(self, task: Task) -> dict[Record, Trial]:
        """A config that has failed once counts as failed."""
        tried: dict[Record, Trial] = {}
        for trial in self._history(task):
            if trial.failure or trial.record not in tried:
                tried[trial.record] = trial
        return tried

    def try_all(self, task: Task, records: Sequence[Record]) -> None:
        """Builds, checks, times and stores each. A kernel runs as soon as it is built."""
        reference = self._reference(task)
        builds = {self._kernel(task, record): record for record in records}
        if self.shares_cores:
            wait(builds)
        runs: dict[Future[Any], Record] = {}
        while builds or runs:
            for future in wait([*builds, *runs], return_when=FIRST_COMPLETED).done:
                building = future in builds
                record = (builds if building else runs).pop(future)
                try:
                    if building:
                        runs[self._run(task, reference, [future.result()])] = record
                    else:
                        self._store(task, self._timed(task, record, *future.result()))
                except ReferenceFailure as failure:
                    raise Error(f"cannot tune {task.space.problem.product}: {failure}") from None
                except Failure as failure:
                    self._store(
                        task, Trial(record, FAILED, _plain(f"{'build: ' if building else ''}{failure}"))
                    )

    def hold_final(self, task: Task) -> None:
        """Times the best few side by side. The fastest of many trials owes part of its lead to luck."""
        heuristic = task.space.record(0)
        best = folders.ranked(replace(trial, won=None) for trial in self._history(task))
        finalists = [record for record in best if record != heuristic and _fits(task, record)][:_FINALISTS]
        try:
            times = self.compare(task, finalists)
        except Failure:  # one of them fails only now and then: trying each alone records which
            self.try_all(task, finalists)
            tried = self.tried(task)
            finalists = [record for record in finalists if not tried[record].failure]
            try:
                times = self.compare(task, finalists)
            except Failure:  # none can be trusted
                finalists, times = [], [1.0]
        seconds, record = min(zip(times, [heuristic, *finalists], strict=True), key=lambda x: x[0])
        self._store(task, replace(self._timed(task, record, times[0], seconds), won=time.time()))

    def compare(self, task: Task, records: Sequence[Record]) -> list[float]:
        """Seconds a launch: the heuristic's, then each record's."""
        reference, builds = self._reference(task), [self._kernel(task, record) for record in records]
        return self._run(task, reference, [x.result() for x in builds], _FINAL_EFFORT).result()

    def _start(self, builders: int) -> None:
        """Now, and side by side. A run that has nothing left to do starts no process."""
        self._runner = self._runner or runner.RunnerPool(*self._settings)
        for worker in self._builder.workers[:builders]:
            worker.start()

    def _run(
        self, task: Task, reference: bytes, kernels: list[bytes], effort: int = 1
    ) -> Future[list[float]]:
        self._runner = self._runner or runner.RunnerPool(*self._settings)
        return self._runner.run(task.signature, reference, kernels, effort)

    def _kernel(self, task: Task, record: Record) -> Future[bytes]:
        if record not in self._kernels:
            func = stages.function(task.schedule(Trial(record)))
            self._kernels[record] = self._builder.build(func, self.target)
        return self._kernels[record]

    def _reference(self, task: Task) -> bytes:
        try:
            return self._kernel(task, task.space.record(0)).result()
        except Failure as failure:
            raise Error(
                f"cannot tune {task.space.problem.product}, which does not build: {failure}"
            ) from None

    def _timed(self, task: Task, record: Record, reference: float, seconds: float) -> Trial:
        """A card's clocks drift, so a time is scaled to the clocks that the heuristic was first timed at."""
        return Trial(record, seconds * (self._anchor(task) or reference) / reference)

    def _anchor(self, task: Task) -> float | None:
        heuristic = task.space.record(0)
        return next((x.seconds for x in self._history(task) if x.record == heuristic and not x.failure), None)

    def _history(self, task: Task) -> list[Trial]:
        return [trial for trial in folders.read(self.folder) if trial.record.problem == task.space.problem]

    def _store(self, task: Task, trial: Trial) -> None:
        """In this run's own database: JSONDatabase numbers its workloads, so it cannot have two writers."""
        if self._database is None:
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime()) + f"-{time.time_ns() // 10**6 % 1000:03}"
            own = self.folder / f"run-{stamp}-{os.urandom(3).hex()}"
            try:
                own.mkdir()
            except OSError as error:
                raise self._unwritable(error) from None
            self._database = ms.database.JSONDatabase(work_dir=str(own))
        before = len(self._history(task))
        with interrupts.deferred():
            commit(self._database, task, trial, self.target)
        if len(self._history(task)) == before:  # JSONDatabase does not notice
            raise Error(f"could not store a trial in {self.folder}: is the disk full?")
        if trial.won is None:
            self.on_trial(task, list(self.tried(task).values()))

    def _unwritable(self, error: OSError) -> Error:
        return Error(f"cannot keep records in {self.folder} ({error.strerror}): name a writable folder")


def database(outcomes: Sequence[Outcome], target: Target) -> ms.Database:
    result = ms.database.MemoryDatabase()
    for outcome in outcomes:
        others = [trial for trial in outcome.trials if trial.record != outcome.winner.record]
        for trial in [outcome.winner, *others]:
            commit(result, outcome.task, trial, target)
    return result


def commit(database: ms.Database, task: Task, trial: Trial, target: Target) -> None:
    workload = database.commit_workload(ms.tune_context._normalize_mod(task.func))
    record = ms.database.TuningRecord(task.schedule(trial).trace, workload, [trial.seconds], target)
    database.commit_tuning_record(record)


def _fits(task: Task, record: Record) -> bool:
    """An earlier release may have tried it."""
    try:
        lookup.fitted(record, task.space.family, task.space.matmul, task.space.target)
    except ValueError:
        return False
    return True


def _plain(text: str) -> str:
    """One short line, with nothing that a trace would have to escape."""
    return re.sub(r"[^ !#-\[\]-~]+", " ", text)[:_LONGEST_REASON]
