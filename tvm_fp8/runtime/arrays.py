"""Arrays as an operation sees them while it plans a call: everything but their contents and address."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import tvm_ffi

from ..errors import Error
from ..hardware.formats import FORMATS, SUB_BYTE

ALIGNMENT = 16  # bytes: what TMA, vector loads and NumPy's allocator agree on

Shape = tuple[int, ...]


class Device(NamedTuple):
    kind: str  # "cpu" or "cuda"
    number: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.number}"


CPU = Device("cpu")


def row_major(shape: Shape) -> Shape:
    """The strides of a compact array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Array:
    """An argument of a call, an array that the call allocates, or a view of either."""

    name: str  # for messages
    dtype: str
    shape: Shape
    strides: Shape  # in elements
    device: Device = CPU
    aligned: bool = True  # to ALIGNMENT
    writable: bool = True
    slot: int = -1  # which of the call's addresses is this array's
    bytewise: bool = False  # FP6 and FP4 take a byte a value, as in NumPy. Other libraries pack them
    low_first: bool = (
        False  # the first FP4 value of a byte is its low half, as in torch. In TVM it is the high
    )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return int(tvm_ffi.dtype(self.dtype).itemsize)

    @property
    def T(self) -> "Array":
        """A view with the last two axes exchanged."""
        (*batch, rows, columns), (*outer, down, across) = self.shape, self.strides
        return self.view((*batch, columns, rows), (*outer, across, down))

    @property
    def packed(self) -> bool:
        """Whether a kernel can take it as it is: compact, row-major and aligned."""
        return self.aligned and self.has_strides(row_major(self.shape))

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that hold it, as a half-open range relative to its first element."""
        if self.size == 0:
            return 0, 0
        if self.dtype in SUB_BYTE and not self.bytewise and self.packed:
            return 0, (self.size * FORMATS[self.dtype].bits + 7) // 8
        reach = [(n - 1) * step * self.itemsize for n, step in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + self.itemsize

    @property
    def overlaps_itself(self) -> bool:
        """True if two indices may name one element, as in a broadcast array."""
        covered = 0
        for step, n in sorted((abs(step), n) for n, step in zip(self.shape, self.strides, strict=True)):
            if n > 1 and step <= covered:
                return self.size > 0
            covered += (n - 1) * step
        return False

    def has_strides(self, strides: Shape) -> bool:
        """Equal where it matters: an axis of one element has no stride to speak of."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        return self.size == 0 or all(n == 1 or mine == theirs for n, mine, theirs in axes)

    def view(self, shape: Shape, strides: Shape | None = None, dtype: str | None = None) -> "Array":
        """The same memory seen otherwise; compact if no strides are given."""
        strides = row_major(shape) if strides is None else tuple(strides)
        return replace(self, shape=tuple(shape), strides=strides, dtype=dtype or self.dtype)

    def broadcast(self, shape: Shape) -> "Array":
        """A view of that shape, by NumPy's rules."""
        steps = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, (0,) * (len(shape) - self.ndim) + tuple(steps))

    def require_dtype(self, *dtypes: str) -> None:
        if self.dtype not in dtypes:
            raise Error(f"`{self.name}` is {self.dtype}: convert it to {' or '.join(dtypes)}")

    def require_shape(self, *shapes: Shape) -> None:
        if self.shape not in shapes:
            wanted = " or ".join(map(str, dict.fromkeys(shapes)))
            raise Error(f"`{self.name}` has shape {self.shape}, but must have shape {wanted}")


def dtype_name(dtype: object) -> str:
    """TVM's name for a string, or for a NumPy, ml_dtypes, torch or TVM dtype."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
