"""The swizzled layouts of shared memory that TMA, ldmatrix and the tensor cores' descriptors all know."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ...ir import Expr

CHUNK = 16  # bytes: what a swizzle moves as one
LINE = 128  # bytes: all banks together. The swizzle's pattern changes from one line to the next
CORE_ROWS = 8  # the rows over which the pattern repeats
SWIZZLES = (LINE, 64, 32, CHUNK)  # the last moves nothing
ALIGNMENT = CORE_ROWS * LINE  # the hardware takes the pattern from the address

T = TypeVar("T")


@dataclass(frozen=True)
class SharedLayout:
    """A matrix, cut along its contiguous axis into slabs whose rows are `swizzle` bytes long.

    The slabs follow each other. Within a row of one, the chunks trade places by an XOR with the row's number.
    """

    swizzle: int = LINE
    transposed: bool = False  # the first of the two axes is the contiguous one: an operand is MN-major

    @classmethod
    def widest(cls, row_bytes: int, transposed: bool = False) -> "SharedLayout":
        return cls(next(size for size in SWIZZLES if row_bytes % size == 0), transposed)

    def oriented(self, rows: T, columns: T) -> tuple[T, T]:
        """(of the matrix's rows, of its columns) <-> (of the strided axis, of the contiguous one)"""
        return (columns, rows) if self.transposed else (rows, columns)

    def slabs(self, shape: Sequence[Any], indices: Sequence[Expr], size: int) -> tuple[list[int], list[Expr]]:
        """The shape and the indices as they are stored, before the XOR. Elements have `size` bytes."""
        (rows, columns), (row, column) = self.oriented(*map(int, shape[-2:])), self.oriented(*indices[-2:])
        lead, width = [*map(int, shape[:-2])], self.swizzle // size
        if columns == width:
            return [*lead, rows, width], [*indices[:-2], row, column]
        return [*lead, columns // width, rows, width], [*indices[:-2], column // width, row, column % width]

    def turn(self, row: Expr, chunk: int = CHUNK) -> Expr:
        """What the number of each chunk of that row is XORed with."""
        return row // (LINE // self.swizzle) % (self.swizzle // chunk)

    def descriptor_offsets(self, shape: Sequence[Any]) -> tuple[int, int]:
        """A matrix descriptor's leading and stride offsets, in chunks.

        A K-major instruction stays within one slab, and leaves the leading offset unused, unless a slab's
        rows are single chunks.
        """
        spans = self.transposed or self.swizzle == CHUNK
        slab = int(self.oriented(*shape[-2:])[0]) * self.swizzle if spans else CHUNK
        return slab // CHUNK, self.period // CHUNK

    @property
    def period(self) -> int:
        """The bytes after which the pattern repeats. A matrix starts on a multiple of this."""
        return CORE_ROWS * self.swizzle

    @property
    def mode(self) -> int:
        """As tensor maps number the swizzles."""
        return SWIZZLES[::-1].index(self.swizzle)

    def wgmma_descriptor(self, shape: Sequence[Any]) -> int:
        """All of it but the address."""
        leading, stride = self.descriptor_offsets(shape)
        return (-self.mode % 4) << 62 | stride << 32 | leading << 16
