"""The PTX of Hopper's tensor-core steps."""

from collections.abc import Callable
from typing import Any

from ...ir import Expr
from ...tensor_intrin.table import INSTRUCTIONS
from ..tiles import ops
from ..tiles.kernel import SWIZZLE_BYTES, SWIZZLE_ROWS
from ..tiles.ptx import DESCRIPTOR_UNIT, Emitter, ptx

_SWIZZLE_128 = 1 << 62
_HIGH_WORD = _SWIZZLE_128 | (SWIZZLE_ROWS * SWIZZLE_BYTES // DESCRIPTOR_UNIT) << 32


def rules(emitter: Emitter) -> dict[Any, Callable[..., Any]]:
    def mma(name: Any, d: Any, a: Any, b: Any, accumulate: Expr) -> Expr:
        row, piece = INSTRUCTIONS[name.value], ops.target_of(d).source
        text = "wgmma.mma_async.sync.aligned.m{}n{}k{}".format(*row.shape)
        text += f".{row.d.short_name}.{row.a.short_name}.{row.b.short_name}"
        values = [piece[at] for at in range(int(piece.shape[0]))]
        return ptx(text, *values, *(emitter.descriptor(x, _HIGH_WORD) for x in (a, b)), accumulate, 1, 1)

    return {
        ops.MMA: mma,
        ops.MMA_BEGIN: lambda: ptx("wgmma.fence.sync.aligned"),
        ops.MMA_COMMIT: lambda: ptx("wgmma.commit_group.sync.aligned"),
        ops.MMA_WAIT: lambda in_flight: ptx("wgmma.wait_group.sync.aligned", int(in_flight)),
    }
