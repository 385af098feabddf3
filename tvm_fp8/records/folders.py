"""Reads the user's trials from MetaSchedule's JSON databases, without MetaSchedule.

Its own reader stops at the first damaged line, and takes seconds to load the workloads. Nothing here writes.
"""

import functools
import json
import math
import os
import statistics
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm.target import Target

from .record import Problem, Record, machine

FOLDERS_VARIABLE = "TVM_FP8_RECORDS"
# Annotations of the root block, and so instructions of a trace.
CONFIG = "fp8.config."  # and the matmul's number in its function: a Record
FAILURE = "fp8.failure"  # why the trial has no time
WON = "fp8.won"  # when the config won a run's final, in seconds since the epoch
FAILED = 1e10  # the seconds that MetaSchedule gives a failed trial

_FILE = "database_tuning_record.json"
_SCALE_BLOCKS = (1, 16, 32, 128)  # a problem's K is in whole blocks of scales
_LEVELS = ("", "*/", "*/*/")  # a run has a folder of its own, and whole folders may be copied in


@dataclass(frozen=True)
class Trial:
    record: Record
    seconds: float = FAILED
    failure: str | None = None
    won: float | None = None


def folders() -> list[Path]:
    """Where the user's records are. `tune` writes to the first, unless it is told otherwise."""
    if chosen := [Path(x).expanduser() for x in os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep) if x]:
        return chosen
    return [Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "tvm_fp8")]


def read(folder: Path) -> list[Trial]:
    """The trials in a folder, oldest run first. Lines that are not our records are reported and skipped."""
    trials: list[Trial] = []
    for file in _files(folder):
        try:
            status = file.stat()
            found, complaint = _read_file(file, status.st_size, status.st_mtime_ns)
        except OSError as error:
            found, complaint = [], f"cannot read the tuning records in {file}: {error.strerror}"
        if complaint:
            warnings.warn(complaint, RuntimeWarning, stacklevel=1)
        trials += found
    return trials


def parse(record: Any) -> list[Trial]:
    """From a TuningRecord's JSON, a trial for each matmul. Raises ValueError with the reason."""
    try:
        (instructions, _), times, *_ = record
        notes = {
            x[2][0]: x[1][1].strip('"') for x in instructions if x[0] == "Annotate" and _is_text(x[1][1])
        }
        seconds = statistics.median(map(float, times or [FAILED]))
        won = float(notes[WON]) if WON in notes else None
        texts = [text for key, text in notes.items() if key.startswith(CONFIG)]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError("is not a tuning record") from None
    if not texts:
        raise ValueError("has no tvm_fp8 config")
    if not (0 < seconds < FAILED and math.isfinite(won or 0)):
        return [Trial(Record.parse(text), FAILED, notes.get(FAILURE, "it failed")) for text in texts]
    return [Trial(Record.parse(text), seconds, None, won) for text in texts]


def ranked(trials: Iterable[Trial]) -> list[Record]:
    """Best first: the latest winners of a final, which were timed side by side, then the rest by time."""
    trials = sorted(trials, key=lambda x: (-(x.won or 0), x.seconds))
    failed = {x.record for x in trials if x.failure}  # even once: it may be wrong only now and then
    return list(dict.fromkeys(x.record for x in trials if x.record not in failed))


def fingerprint(target: Target, k: int) -> list[list[str]]:
    """Changes whenever the user's records would choose otherwise for a matmul with this K."""
    depths = {-(-k // block) * block for block in _SCALE_BLOCKS}
    wanted, here = [f" k={depth} ".encode() for depth in depths], machine(target)
    found = []
    for folder in folders():
        trials: list[Trial] = []
        for file in _files(folder):
            try:
                lines = [x for x in file.read_bytes().splitlines() if any(w in x for w in wanted)]
            except OSError:  # the compiler reports it
                continue
            trials += _parse_lines(lines)[0]
        best: dict[Problem, Record] = {}
        for record in ranked(x for x in trials if x.record.problem.machine == here):
            best.setdefault(record.problem, record)
        if best:
            found.append(sorted(map(str, best.values())))
    return found


def _files(folder: Path) -> list[Path]:
    return sorted(file for level in _LEVELS for file in folder.glob(level + _FILE))


@functools.lru_cache(maxsize=256)
def _read_file(file: Path, *_version: int) -> tuple[list[Trial], str | None]:
    trials, bad = _parse_lines(file.read_bytes().splitlines())
    if not bad:
        return trials, None
    (number, reason), others = bad[0], (f", and {len(bad) - 1} more" if len(bad) > 1 else "")
    return trials, f"skipped line {number} of {file}, which {reason}{others}"


def _parse_lines(lines: list[bytes]) -> tuple[list[Trial], list[tuple[int, str]]]:
    parsed = [(number, _parse_line(line)) for number, line in enumerate(lines, 1) if line.strip()]
    trials = [trial for _, found in parsed if isinstance(found, list) for trial in found]
    return trials, [(number, reason) for number, reason in parsed if isinstance(reason, str)]


@functools.lru_cache(maxsize=1 << 16)  # a run reads its file again after each trial
def _parse_line(line: bytes) -> list[Trial] | str:
    try:
        _workload, record = json.loads(line)
    except (TypeError, ValueError):
        return "is cut short, or is not a tuning record"
    try:
        return parse(record)
    except ValueError as error:
        return str(error)


def _is_text(value: Any) -> bool:
    """A trace quotes its strings, to tell them from its variables."""
    return isinstance(value, str) and value.startswith('"')
