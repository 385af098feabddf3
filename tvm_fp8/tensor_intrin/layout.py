"""Fragment layouts: which element of a tile each register of each thread holds."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

ROW, COLUMN = 0, 1


class Digit(NamedTuple):
    """One digit of a mixed-radix index. Each of its `extent` values moves `stride` along `axis`.

    Threads that differ only in a digit of stride 0 hold the same elements.
    """

    extent: int
    axis: int
    stride: int


@dataclass(frozen=True)
class FragmentLayout:
    """(thread, value) -> (row, column), as the digits of the two indices, least significant first."""

    thread_digits: tuple[Digit, ...]
    value_digits: tuple[Digit, ...]

    def __post_init__(self) -> None:
        for axis in (ROW, COLUMN):
            covered = 1
            for digit in sorted(self._digits(axis), key=lambda d: (d.stride, d.extent)):
                if digit.stride != covered:
                    raise ValueError(f"{self} does not hold each element once")
                covered *= digit.extent

    @property
    def threads(self) -> int:
        return prod(digit.extent for digit in self.thread_digits)

    @property
    def values(self) -> int:
        return prod(digit.extent for digit in self.value_digits)

    @property
    def shape(self) -> tuple[int, int]:
        return prod(d.extent for d in self._digits(ROW)), prod(d.extent for d in self._digits(COLUMN))

    def coordinate(self, thread: Any, value: Any) -> tuple[Any, Any]:
        """Works on integers, NumPy arrays and TIR expressions alike."""
        place = [0, 0]
        for index, digits in ((thread, self.thread_digits), (value, self.value_digits)):
            below = 1
            for digit in digits:
                place[digit.axis] += index // below % digit.extent * digit.stride
                below *= digit.extent
        return place[ROW], place[COLUMN]

    def with_width(self, columns: int) -> "FragmentLayout":
        """The same pattern for another number of columns, which the last digit of the value counts."""
        *inner, last = self.value_digits
        return FragmentLayout(self.thread_digits, (*inner, last._replace(extent=columns // last.stride)))

    def _digits(self, axis: int) -> list[Digit]:
        return [x for x in self.thread_digits + self.value_digits if x.axis == axis and x.stride]
