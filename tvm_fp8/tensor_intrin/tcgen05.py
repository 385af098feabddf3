"""Blackwell's tcgen05.mma: operands in shared memory, FP32 accumulators in tensor memory, one issuing thread.

A row describes one block's share of the work, so a pair of blocks has M = 128 too.
"""

from dataclasses import replace
from itertools import product

from ..hardware.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0
from ..hardware.targets import Feature
from ..ir import unpacked_size
from .instruction import MatrixInstruction, Memory, Operand, Shape
from .layout import COLUMN, ROW, Digit, FragmentLayout

FAMILY = "tcgen05"
M, K = 128, 32  # K counts bytes of shared memory
DTYPES = tuple(fmt.dtype for fmt in (E4M3, E5M2, E2M3, E3M2, E2M1))
TENSOR_MEMORY_COLUMNS = 512

PLAIN = ""
PAIR = "pair"  # cta_group::2: two blocks of a cluster hold half of B each
WEIGHT_STATIONARY = "ws"
MICROSCALED, NVFP4 = "mx", "nv"  # these apply a scale to each block of a row of A and of B
SCALES = {MICROSCALED: (E8M0.dtype, 32), NVFP4: (E4M3.dtype, 16)}  # their dtype, and the values in a block

WIDTHS = {
    PLAIN: range(16, 257, 16),
    PAIR: range(32, 257, 32),
    WEIGHT_STATIONARY: (64, 128, 256),
}


def accumulator_layout(n: int) -> FragmentLayout:
    """How two warpgroups read the sums. A warp reaches only the 32 rows of its place in its warpgroup.

    It takes 16 of them, which `tcgen05.ld.16x256b` deals to its lanes just as wgmma does.
    """
    return FragmentLayout(
        (Digit(4, COLUMN, 2), Digit(8, ROW, 1), Digit(4, ROW, 32), Digit(2, ROW, 16)),
        (Digit(2, COLUMN, 1), Digit(2, ROW, 8), Digit(n // 8, COLUMN, 8)),
    )


_UNSCALED = [
    MatrixInstruction(
        FAMILY,
        Shape(M, n, K // unpacked_size(a.dtype)),
        a,
        b,
        d,
        Feature.TCGEN05,
        form,
        blocks=2 if form == PAIR else 1,
    )
    for form, widths in WIDTHS.items()
    for n in widths
    for d in [Operand("float32", accumulator_layout(n), memory=Memory.TENSOR)]
    for dtypes in [DTYPES, ("bfloat16",), ("float16",)]
    for a, b in product(map(Operand.in_shared_memory, dtypes), repeat=2)
]


def _scaled(row: MatrixInstruction, scaling: str, packed: bool) -> MatrixInstruction:
    """kind::mxf8f6f4. On `packed` FP4 it is kind::mxf4 or kind::mxf4nvf4, at twice the K."""
    dtype, block = SCALES[scaling]
    return replace(
        row,
        shape=row.shape._replace(k=2 * K if packed else K),
        a=replace(row.a, packed=packed),
        b=replace(row.b, packed=packed),
        modifier=modifier(scaling, row.modifier),
        scales=(Operand(dtype, memory=Memory.TENSOR),) * 2,
        scale_block=block,
    )


def modifier(scaling: str, form: str) -> str:
    return "_".join(filter(None, (scaling, form)))


_SCALABLE = [row for row in _UNSCALED if row.modifier != WEIGHT_STATIONARY and row.a.dtype in DTYPES]
_FP4 = [row for row in _SCALABLE if row.a.dtype == row.b.dtype == E2M1.dtype]

# Where two rows can do a job, the later is the better.
ROWS = [
    *_UNSCALED,
    *(_scaled(row, MICROSCALED, packed=False) for row in _SCALABLE),
    *(_scaled(row, scaling, packed=True) for scaling in SCALES for row in _FP4),
]
