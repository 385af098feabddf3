"""The records that come with the package, a line each in shipped.txt."""

import functools
from collections.abc import Iterable
from pathlib import Path

from .record import Record

FILE = Path(__file__).with_name("shipped.txt")
_HEADER = (
    "# format; machine; product; epilogue; schedule; config. docs/tuning.md says how to regenerate it.\n"
)


@functools.cache
def read() -> list[Record]:
    return [Record.parse(line) for line in FILE.read_text().splitlines() if not line.startswith("#")]


def update(records: Iterable[Record]) -> None:
    """The first record of each problem replaces the one in the file. Other problems keep theirs."""
    best = {record.problem: record for record in reversed([*records, *read()])}
    FILE.write_text(_HEADER + "".join(sorted(f"{record}\n" for record in best.values())))
    read.cache_clear()
