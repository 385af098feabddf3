"""What a tuning run shows: its progress, a summary, and a chart."""

import contextlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..records import folders
from ..records.folders import FAILED, Trial
from .session import Outcome, Task

CHART = "tuning.png"
_LINES_A_TASK = 8  # of progress, where it cannot be redrawn
_MOST_NAMED = 12  # curves in the chart's legend


class Progress:
    """On standard error."""

    def __init__(self, trials: int, quiet: bool = False) -> None:
        self.trials, self.quiet = trials, quiet
        self.failed: set[Trial] = set()

    def __call__(self, task: Task, trials: Sequence[Trial]) -> None:
        if self.quiet:
            return
        total, live = max(min(self.trials, len(task.space)), len(trials)), sys.stderr.isatty()
        clear = "\r\033[K" if live else ""
        if (last := trials[-1]).failure and last not in self.failed:
            self.failed.add(last)
            print(f"{clear}failed: {last.record.settings}: {last.failure}", file=sys.stderr)
        if live or len(trials) == total or len(trials) % max(total // _LINES_A_TASK, 1) == 0:
            best = min(trial.seconds for trial in trials)
            line = f"{task.space.problem.product}: {len(trials)}/{total}, best {_microseconds(best)} µs"
            print(clear + line, end="" if live and len(trials) < total else "\n", file=sys.stderr, flush=True)


def conclude(folder: Path, outcomes: Sequence[Outcome], quiet: bool) -> None:
    lines = [*summary(outcomes), f"The records are in {folder}."]
    with contextlib.suppress(OSError):  # a finished run in a folder that is only for reading
        if write_chart(folder / CHART, outcomes):
            lines[-1] += f" {CHART} there shows the search."
    if not any(folder.resolve() == other.resolve() for other in folders.folders()):
        lines.append(
            f"For `compile` and `gemm` to use them: export {folders.FOLDERS_VARIABLE}={folder.resolve()}"
        )
    if not quiet:
        print(*lines, sep="\n")


def summary(outcomes: Sequence[Outcome]) -> Iterator[str]:
    width = max(len(x.task.space.problem.product) for x in outcomes)
    line = f"{{:<{width}}} {{:>6}} {{:>6}} {{:>12}} {{:>9}} {{:>8}}  {{}}"
    yield line.format("problem", "trials", "failed", "heuristic µs", "tuned µs", "speed-up", "config")
    for x in outcomes:
        yield line.format(
            x.task.space.problem.product,
            len(x.trials),
            sum(trial.failure is not None for trial in x.trials),
            _microseconds(x.heuristic_seconds),
            _microseconds(x.winner.seconds),
            f"{x.heuristic_seconds / x.winner.seconds:.3f}",
            x.winner.record.settings,
        )


def write_chart(path: Path, outcomes: Sequence[Outcome]) -> bool:
    """The best time so far against the number of trials. False if matplotlib is not installed."""
    if importlib.util.find_spec("matplotlib") is None:
        return False
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for x in outcomes:
        best = itertools.accumulate((trial.seconds for trial in x.trials), min)
        shares = [seconds / x.heuristic_seconds if seconds < FAILED else float("nan") for seconds in best]
        label = f"{x.task.space.problem.product}: {_microseconds(x.heuristic_seconds)} µs"
        axes.step(range(1, len(shares) + 1), shares, where="post", label=label)
    axes.set(xlabel="trials", ylabel="best time so far, over the heuristic's")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if len(outcomes) <= _MOST_NAMED:
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=120)
    return True


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}" if seconds < FAILED else "-"
