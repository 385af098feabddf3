"""The records that come with the package, a line each in shipped.txt.

`python -m tvm_fp8.tuning.shipped FOLDER` puts the winners of the tuning runs in that folder there.
"""

import functools
import sys
from collections.abc import Iterable
from pathlib import Path

from . import folders
from .records import Record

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


def main(arguments: list[str]) -> None:
    if len(arguments) != 1 or not (winners := folders.ranked(folders.read(Path(arguments[0])))):
        sys.exit("name one folder that holds tuning records")
    update(winners)
    print(f"{FILE} has {len(read())} records")


if __name__ == "__main__":
    main(sys.argv[1:])
