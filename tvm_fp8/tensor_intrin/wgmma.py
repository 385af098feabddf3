"""Hopper's warpgroup MMA: operands in shared memory, FP32 accumulators in the registers of 128 threads."""

from itertools import product

from ..hardware.formats import E4M3, E5M2
from ..hardware.targets import Feature
from .instruction import MatrixInstruction, Operand, Shape
from .layout import COLUMN, ROW, Digit, FragmentLayout

M, K = 64, 32
WIDTHS = range(8, 257, 8)


def accumulator_layout(n: int) -> FragmentLayout:
    """A warp holds 16 rows. Of each 8 columns, a thread holds two neighbours in two rows."""
    return FragmentLayout(
        (Digit(4, COLUMN, 2), Digit(8, ROW, 1), Digit(4, ROW, 16)),
        (Digit(2, COLUMN, 1), Digit(2, ROW, 8), Digit(n // 8, COLUMN, 8)),
    )


ROWS = [
    MatrixInstruction("wgmma", Shape(M, n, K), Operand(a.dtype), Operand(b.dtype), d, Feature.WGMMA)
    for n in WIDTHS
    for d in [Operand("float32", accumulator_layout(n))]
    for a, b in product((E4M3, E5M2), repeat=2)
]
