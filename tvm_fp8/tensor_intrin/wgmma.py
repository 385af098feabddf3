"""Hopper's warpgroup MMA: sums, and perhaps the first operand, in the registers of 128 threads."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from ..hardware.formats import E2M1, E4M3, E5M2
from ..hardware.targets import Feature
from ..ir import itemsize
from .instruction import MatrixInstruction, Operand, Shape, short_name
from .layout import COLUMN, ROW, Digit, FragmentLayout

M = 64
K_BYTES = 32
WIDTHS = range(8, 257, 8)
FROM_REGISTERS = "rs"  # the form whose first operand lies in registers
WIDENED = (E4M3.dtype, E5M2.dtype, E2M1.dtype, "int8", "uint8")


def accumulator_layout(n: int) -> FragmentLayout:
    """A warp holds 16 rows. Of each 8 columns, a thread holds two neighbours in two rows."""
    return FragmentLayout(
        (Digit(4, COLUMN, 2), Digit(8, ROW, 1), Digit(4, ROW, 16)),
        (Digit(2, COLUMN, 1), Digit(2, ROW, 8), Digit(n // 8, COLUMN, 8)),
    )


def operand_layout(run: int) -> FragmentLayout:
    """Of the first operand, whose registers hold `run` neighbours each."""
    return FragmentLayout(
        (Digit(4, COLUMN, run), Digit(8, ROW, 1), Digit(4, ROW, 16)),
        (Digit(run, COLUMN, 1), Digit(2, ROW, 8), Digit(2, COLUMN, 4 * run)),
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


def _from_registers(row: MatrixInstruction, dtype: str) -> MatrixInstruction:
    wide = row.a.dtype
    a = Operand(dtype, operand_layout(4 // itemsize(wide)), "" if dtype == wide else wide)
    return replace(row, a=a, modifier=FROM_REGISTERS)


# A 16-bit instruction also takes what the threads widen, exactly, on its way to their registers.
REGISTER_ROWS = [
    _from_registers(row, dtype)
    for row in ROWS
    if row.d.dtype == "float32"
    for dtype in (row.a.dtype, *(WIDENED if itemsize(row.a.dtype) == 2 else ()))
]

_BY_TYPES = {(x.a.dtype, x.b.dtype, x.shape.n, bool(x.modifier)): x for x in (*ROWS, *REGISTER_ROWS)}


def find(a: str, b: str, n: int = WIDTHS[0], from_registers: bool = False) -> MatrixInstruction | None:
    return _BY_TYPES.get((a, b, n, from_registers))


def mnemonic(row: MatrixInstruction) -> str:
    types = ".".join(short_name(x.register_dtype) for x in (row.d, row.a, row.b))
    return "wgmma.mma_async.sync.aligned.m{}n{}k{}.".format(*row.shape) + types


def immediates(row: MatrixInstruction, *transposed: bool) -> list[int]:
    """The last operands: the signs of floats, then whether each operand in shared memory is MN-major."""
    signs = [1, 1] if "float" in row.d.dtype else []
    return signs + ([*map(int, transposed)] if row.b.transposable else [])
