"""`python -m tvm_fp8.tuning.shipped FOLDER` ships the winners of the tuning runs in that folder."""

import sys
from pathlib import Path

from ..records import folders
from ..records.shipped import FILE, read, update


def main(arguments: list[str]) -> None:
    if len(arguments) != 1 or not (winners := folders.ranked(folders.read(Path(arguments[0])))):
        sys.exit("name one folder that holds tuning records")
    update(winners)
    print(f"{FILE} has {len(read())} records")


if __name__ == "__main__":
    main(sys.argv[1:])
