"""The instructions that one warp runs on operands in its registers."""

from dataclasses import replace
from itertools import product

from ..hardware.formats import E2M1, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, SUB_BYTE
from ..hardware.targets import Feature
from ..ir import bits, unpacked_size
from . import tcgen05
from .instruction import MatrixInstruction, Operand, Shape
from .layout import COLUMN, ROW, Digit, FragmentLayout

OCP = (E4M3.dtype, E5M2.dtype)
FNUZ = (E4M3_FNUZ.dtype, E5M2_FNUZ.dtype)
INT8 = ("int8", "uint8")
HALVES = ("float16", "bfloat16")
SATURATING, WIDENING, F8F6F4 = "satfinite", "widen", "f8f6f4"
MX_BLOCK = 32


def _quads(run: int) -> tuple[Digit, Digit]:
    """NVIDIA's lanes: four neighbours share a row, and take turns to hold `run` of its values."""
    return Digit(4, COLUMN, run), Digit(8, ROW, 1)


_MMA_SUMS = FragmentLayout(_quads(2), (Digit(2, COLUMN, 1), Digit(2, ROW, 8)))


def _mma(
    k: int, a: str, b: str, d: str, needs: Feature, modifier: str = "", packed: bool = False
) -> MatrixInstruction:
    word = 32 // bits(a) if packed else 4 // unpacked_size(a)  # the values in a register
    run, runs = Digit(word, COLUMN, 1), Digit(k // (4 * word), COLUMN, 4 * word)
    return MatrixInstruction(
        "mma",
        Shape(16, 8, k),
        Operand(a, FragmentLayout(_quads(word), (run, Digit(2, ROW, 8), runs)), packed=packed),
        Operand(b, FragmentLayout(_quads(word), (run, runs)), packed=packed),
        Operand(d, _MMA_SUMS),
        needs,
        modifier,
    )


def _scaled_mma(k: int, a: str, b: str) -> MatrixInstruction:
    """kind::mxf8f6f4, or kind::mxf4 at twice its k.

    The first two lanes of a quad give the scales of its two rows of A, and the first those of its row of B.
    """
    blocks = (Digit(k // MX_BLOCK, COLUMN, 1),)
    of_a = FragmentLayout((Digit(2, ROW, 8), Digit(2, ROW, 0), Digit(8, ROW, 1)), blocks)
    of_b = FragmentLayout((Digit(4, ROW, 0), Digit(8, ROW, 1)), blocks)
    row = _mma(k, a, b, "float32", Feature.MMA_F8F6F4, tcgen05.MICROSCALED, packed=k > MX_BLOCK)
    return replace(row, scales=(Operand(E8M0.dtype, of_a), Operand(E8M0.dtype, of_b)))


def _widening_mma(a: str, b: str, wide: str) -> MatrixInstruction:
    """The 16-bit m16n8k16, fed with FP8.

    A lane holds k = 4q..4q+3 where the hardware expects 2q, 2q+1, 2q+8, 2q+9. Both operands agree on
    that order, so the sum is the same, and one word of FP8 fills two registers with no shuffle.
    """
    pair, pairs = Digit(2, COLUMN, 1), Digit(2, COLUMN, 2)
    return MatrixInstruction(
        "mma",
        Shape(16, 8, 16),
        Operand(a, FragmentLayout(_quads(4), (pair, Digit(2, ROW, 8), pairs)), wide if a in OCP else ""),
        Operand(b, FragmentLayout(_quads(4), (pair, pairs)), wide if b in OCP else ""),
        Operand("float32", _MMA_SUMS),
        Feature.MMA_SYNC,
        WIDENING,
    )


MMA_FP8 = [_mma(k, a, b, "float32", Feature.MMA_FP8) for k, a, b in product((32, 16), OCP, OCP)]
MMA_F8F6F4 = [
    _mma(32, a, b, "float32", Feature.MMA_F8F6F4, F8F6F4) for a, b in product(tcgen05.DTYPES, repeat=2)
]
MMA_SCALED = [_scaled_mma(64, E2M1.dtype, E2M1.dtype)] + [
    _scaled_mma(32, a, b) for a, b in product(tcgen05.DTYPES, repeat=2)
]
MMA_INT8 = [
    _mma(k, a, b, "int32", Feature.MMA_SYNC, modifier)
    for k, modifier, a, b in product((32, 16), ("", SATURATING), INT8, INT8)
]
MMA_HALVES = [_mma(16, half, half, "float32", Feature.MMA_SYNC) for half in HALVES]
MMA_WIDENING = [_widening_mma(a, b, "float16") for a, b in product(OCP, OCP)] + [
    _widening_mma(*pair, half) for half, fp8 in product(HALVES, OCP) for pair in ((half, fp8), (fp8, half))
]


def _amd(family: str, size: int, k: int, a: str, b: str, needs: Feature) -> MatrixInstruction:
    """`size` lanes lie along the rows of an operand and along the columns of the sums.

    Each further group of lanes takes the next eight bytes of k, and the next few rows of the sums.
    """
    wave, run = (32, 8) if family == "wmma" else (64, 4)
    groups, along = wave // size, 8 // unpacked_size(a)
    operand = FragmentLayout(
        (Digit(size, ROW, 1), Digit(groups, COLUMN, along)),
        (Digit(along, COLUMN, 1), Digit(k // (groups * along), COLUMN, groups * along)),
    )
    sums = FragmentLayout(
        (Digit(size, COLUMN, 1), Digit(groups, ROW, run)),
        (Digit(run, ROW, 1), Digit(size // (groups * run), ROW, groups * run)),
    )
    shape = Shape(size, size, k)
    return MatrixInstruction(
        family, shape, Operand(a, operand), Operand(b, operand), Operand("float32", sums), needs
    )


def _scaled_mfma(a: str, b: str) -> MatrixInstruction:
    """Group g of 16 lanes gives the scales of block g, and holds that block of FP6 or FP4.

    Of FP8, it holds 16 values from each half of k.
    """

    def operand(dtype: str) -> Operand:
        run = MX_BLOCK if dtype in SUB_BYTE else 16
        values = Digit(run, COLUMN, 1), Digit(MX_BLOCK // run, COLUMN, 4 * run)
        layout = FragmentLayout((Digit(16, ROW, 1), Digit(4, COLUMN, run)), values)
        return Operand(dtype, layout, packed=dtype in SUB_BYTE)

    scales = Operand(E8M0.dtype, FragmentLayout((Digit(16, ROW, 1), Digit(4, COLUMN, 1)), ()))
    row = _amd("mfma", 16, 128, a, b, Feature.MFMA_SCALE)
    return replace(row, a=operand(a), b=operand(b), modifier=tcgen05.MICROSCALED, scales=(scales, scales))


_SAME_HALVES = [(half, half) for half in HALVES]
RDNA4_WMMA = [_amd("wmma", 16, 16, a, b, Feature.WMMA_FP8) for a, b in (*product(OCP, OCP), *_SAME_HALVES)]
CDNA_MFMA = [
    _amd("mfma", size, k // unpacked_size(a), a, b, needs)
    for pairs, needs in (
        (product(FNUZ, FNUZ), Feature.MFMA_FNUZ),
        (product(OCP, OCP), Feature.MFMA_FP8),
        (_SAME_HALVES, Feature.MFMA),
    )
    for (size, k), (a, b) in product(((16, 32), (32, 16)), pairs)
]
MFMA_SCALED = [_scaled_mfma(a, b) for a, b in product(tcgen05.DTYPES, repeat=2)]

# Where several rows can do a job, the earliest is the best, but for those that also apply its scales.
# Tuning records count in this order, so new rows go last.
UNSCALED_ROWS = MMA_FP8 + MMA_F8F6F4 + MMA_INT8 + MMA_HALVES + MMA_WIDENING + RDNA4_WMMA + CDNA_MFMA
WARP_ROWS = UNSCALED_ROWS + MMA_SCALED + MFMA_SCALED
