"""Hopper's warpgroup MMA: operands in shared memory, sums in the registers of 128 threads."""

from collections.abc import Sequence
from itertools import product

from ..hardware.formats import E4M3, E5M2
from ..hardware.targets import Feature
from ..ir import itemsize
from .instruction import MatrixInstruction, Operand, Shape
from .layout import COLUMN, ROW, Digit, FragmentLayout

M = 64
K_BYTES = 32
WIDTHS = range(8, 257, 8)


def accumulator_layout(n: int) -> FragmentLayout:
    """A warp holds 16 rows. Of each 8 columns, a thread holds two neighbours in two rows."""
    return FragmentLayout(
        (Digit(4, COLUMN, 2), Digit(8, ROW, 1), Digit(4, ROW, 16)),
        (Digit(2, COLUMN, 1), Digit(2, ROW, 8), Digit(n // 8, COLUMN, 8)),
    )


def _rows(
    dtypes: tuple[str, ...], sums: str, widths: Sequence[int], truncates: bool = False
) -> list[MatrixInstruction]:
    """Each width, for each pairing of these types."""
    return [
        MatrixInstruction(
            "wgmma", Shape(M, n, K_BYTES // itemsize(a.dtype)), a, b, d, Feature.WGMMA, truncates=truncates
        )
        for n in widths
        for d in [Operand(sums, accumulator_layout(n))]
        for a, b in product(map(Operand.in_shared_memory, dtypes), repeat=2)
    ]


ROWS = [
    *_rows((E4M3.dtype, E5M2.dtype), "float32", WIDTHS, truncates=True),
    *_rows(("bfloat16",), "float32", WIDTHS),
    *_rows(("float16",), "float32", WIDTHS),
    *_rows(("int8", "uint8"), "int32", (8, 16, 24, *range(32, 225, 16))),
]


_BY_TYPES = {(row.a.dtype, row.b.dtype, row.shape.n): row for row in ROWS}


def find(a: str, b: str, n: int = WIDTHS[0]) -> MatrixInstruction | None:
    return _BY_TYPES.get((a, b, n))


def mnemonic(row: MatrixInstruction) -> str:
    types = ".".join(x.short_name for x in (row.d, row.a, row.b))
    return "wgmma.mma_async.sync.aligned.m{}n{}k{}.".format(*row.shape) + types


def immediates(row: MatrixInstruction, *transposed: bool) -> list[int]:
    """The last operands: the signs of floats, then whether each operand that may be MN-major is."""
    signs = [1, 1] if "float" in row.d.dtype else []
    return signs + [int(flag) for x, flag in zip((row.a, row.b), transposed, strict=True) if x.transposable]
