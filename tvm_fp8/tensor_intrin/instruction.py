"""One row of the instruction table."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..hardware.formats import FORMATS
from ..hardware.targets import Feature
from ..ir import bits
from .layout import FragmentLayout

_SHORT_NAMES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int32": "s32",
    "int8": "s8",
    "uint8": "u8",
}


def short_name(dtype: str) -> str:
    """As in PTX: "e4m3", "bf16", "s8"."""
    return FORMATS[dtype].name if dtype in FORMATS else _SHORT_NAMES[dtype]


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Memory(Enum):
    REGISTERS = "registers"
    SHARED = "shared memory"
    TENSOR = "tensor memory"


@dataclass(frozen=True)
class Operand:
    dtype: str
    layout: FragmentLayout | None = None  # in registers; for tensor memory, once it is read into them
    widened_to: str = ""  # what it becomes on its way from memory to registers, if not `dtype`
    memory: Memory = Memory.REGISTERS
    packed: bool = False  # FP6 or FP4 lies with no gaps, and not a value a byte
    # In shared memory:
    swizzles: tuple[int, ...] = ()  # the bytes that a row of its tile may have
    transposable: bool = False  # it may be MN-major as well as K-major

    @classmethod
    def in_shared_memory(cls, dtype: str) -> "Operand":
        """Read through a matrix descriptor, which can transpose only 16-bit values."""
        return cls(dtype, memory=Memory.SHARED, swizzles=(128, 64, 32), transposable=bits(dtype) == 16)

    @property
    def short_name(self) -> str:
        return short_name(self.dtype)

    @property
    def register_dtype(self) -> str:
        return self.widened_to or self.dtype


@dataclass(frozen=True)
class MatrixInstruction:
    """One tensor-core instruction: D[m,n] += A[m,k] @ B[n,k].T."""

    family: str
    shape: Shape
    a: Operand
    b: Operand
    d: Operand
    needs: Feature
    modifier: str = ""
    blocks: int = 1  # of a cluster, that run it together. The shape is one block's share
    truncates: bool = False  # it keeps fewer bits of a sum than `d` has, so precise sums are promoted
    scales: tuple[Operand, ...] = ()  # of A and of B, as [rows, blocks of k], if it applies them
    scale_block: int = 0  # the extent of k that shares a scale, where those lie in tensor memory

    def __post_init__(self) -> None:
        m, n, k = self.shape
        for operand, shape in ((self.a, (m, k)), (self.b, (n, k)), (self.d, (m, n))):
            if operand.layout and operand.layout.shape != shape:
                raise ValueError(f"{self.name}: a layout of {operand.layout.shape} for an operand of {shape}")

    @property
    def block(self) -> int:
        """The extent of k that shares a scale: all of it, if it takes none."""
        layout = self.scales[0].layout if self.scales else None
        return self.shape.k // layout.shape[1] if layout else self.scale_block or self.shape.k

    @property
    def name(self) -> str:
        """As in "wgmma_m64n128k32_e4m3_e5m2". Stored traces hold it, so it never changes."""
        shape = "m{}n{}k{}".format(*self.shape)
        return "_".join(
            filter(None, (self.family, shape, self.a.short_name, self.b.short_name, self.modifier))
        )
