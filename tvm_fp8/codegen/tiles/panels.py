"""Plans the store of a fragment as panels: strips of columns that leave through shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, cast, dtype_of, itemsize, only_clips, overshoot, uses
from ..layouts.shared import LINE, SWIZZLES
from . import marks, ops
from .copies import TMA_ALIGNMENT, Box, swept_box
from .kernel import Nest, unrolled

# What two neighbouring values are packed into, by the instruction that does it.
PACKED = {
    "bfloat16": ("uint32", "cvt.rn.bf16x2.f32"),
    "float16": ("uint32", "cvt.rn.f16x2.f32"),
    "float8_e4m3fn": ("uint16", "cvt.rn.satfinite.e4m3x2.f32"),
    "float8_e5m2": ("uint16", "cvt.rn.satfinite.e5m2x2.f32"),
}
WARP_ROWS = 16  # of a fragment
SLOT_BYTES = WARP_ROWS * LINE  # what one warp needs to store a panel


@dataclass(frozen=True)
class Plan:
    box: Box
    widths: list[int]  # of the panels, in columns
    valid_rows: Expr  # where data decides that, else None

    def stores(
        self, value: Callable[[Expr], Expr], allocate: Callable[[str, int, str], Buffer]
    ) -> list[Stmt]:
        dtype, stores, done = str(self.box.buffer.dtype), [], 0
        for width in self.widths:
            first, values = done // 2, width // 2  # a thread has half as many values as there are columns
            if dtype in PACKED:
                words = allocate("words", values // 2, PACKED[dtype][0])

                def fill(at: Expr, words: Buffer = words, first: int = first) -> Any:
                    pair = (_unrounded(value(first + 2 * at + x)) for x in (0, 1))
                    return ops.Pack(words[at], dtype, *pair)
            else:
                words = allocate("words", values, dtype)

                def fill(at: Expr, words: Buffer = words, first: int = first) -> Any:
                    return tirx.BufferStore(words, value(first + at), [at])

            *leading, top, left = self.box.corner
            place = (top + done, left) if self.box.transposed else (top, left + done)
            corner = self.box.buffer[(*leading, *place)]
            store = ops.StorePanel(words[0], corner, width, self.box.transposed, self.valid_rows)
            stores += [unrolled("w", int(words.shape[0]), fill), store.stmt()]
            done += width
        return stores


def plan(nest: Nest, analyzer: Any) -> Plan | None:
    """None if TMA cannot store it: unaligned, transposed unasked, or under a guard of another kind."""
    dtype, (row, column) = str(nest.buffer.dtype), nest.variables
    box = swept_box(nest.buffer, nest.indices, nest.variables, analyzer)
    size, left = itemsize(dtype), nest.extents[1] * itemsize(dtype)
    if (
        box is None
        or not box.aligned(analyzer)
        or dtype not in (*PACKED, "float32", "int32")
        or left % TMA_ALIGNMENT
    ):
        return None
    if isinstance(nest.value, tirx.Cast) and dtype_of(nest.value.value) == "float64":  # it would round twice
        return None
    limits = []
    for guard in nest.guards:
        if not only_clips(guard, nest.buffer, nest.indices, analyzer):
            excess = overshoot(guard)
            if excess is None or uses(limit := analyzer.simplify(row - excess), row, column):
                return None
            limits.append(cast("int32", limit))
    # stmatrix transposes only 16-bit values.
    if box.transposed and (size != 2 or limits or not marks.value(nest.loops[0], marks.TRANSPOSE, 0)):
        return None
    valid_rows = tirx.max(reduce(tirx.min, limits), 0) if limits else None
    widths = []
    while left:
        widths.append(next(width for width in SWIZZLES if width <= left) // size)
        left -= widths[-1] * size
    return Plan(box, widths, valid_rows)


def _unrounded(value: Expr) -> Expr:
    """As float32. Packing rounds it, so a last cast from float32 is left out."""
    if isinstance(value, tirx.Cast) and dtype_of(value.value) == "float32":
        return value.value
    return cast("float32", value)
