"""The PTX of Hopper's tensor-core steps."""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T

from ..._ir import Expr, cast
from ...tensor_intrin.table import INSTRUCTIONS
from . import ops
from .kernel import SWIZZLE_BYTES, SWIZZLE_ROWS
from .ptx import Emitter, ptx, u32

# A matrix descriptor counts in units of 16 bytes. Its low word is the address and the unused leading offset.
_UNIT = 16
_ADDRESS_MASK = 0x3FFFF
_LEADING_OFFSET = 1 << 16
_SWIZZLE_128 = 1 << 62
_HIGH_WORD = _SWIZZLE_128 | (SWIZZLE_ROWS * SWIZZLE_BYTES // _UNIT) << 32

# TVM bug: T.cuda.wgmma.noop_barrier takes its register by value, so it pins a copy.
_PIN = '__device__ __forceinline__ void fp8_pin(float* r) { asm volatile("" : "+f"(*r) :: "memory"); }\n'


def rules(emitter: Emitter) -> dict[Any, Callable[..., Any]]:
    def descriptor(tile: Any) -> Expr:
        low = ((emitter.base & u32(_ADDRESS_MASK)) >> u32(4)) + u32(
            emitter.offset(tile, _UNIT) + _LEADING_OFFSET
        )
        return T.uint64(_HIGH_WORD) | cast("uint64", low)

    def mma(name: Any, d: Any, a: Any, b: Any, accumulate: Expr) -> Expr:
        row, piece = INSTRUCTIONS[name.value], ops.target_of(d).source
        text = "wgmma.mma_async.sync.aligned.m{}n{}k{}".format(*row.shape)
        text += f".{row.d.short_name}.{row.a.short_name}.{row.b.short_name}"
        values = [piece[at] for at in range(int(piece.shape[0]))]
        return ptx(text, *values, descriptor(a), descriptor(b), accumulate, 1, 1)

    return {
        ops.MMA: mma,
        ops.MMA_BEGIN: lambda: ptx("wgmma.fence.sync.aligned"),
        ops.MMA_COMMIT: lambda: ptx("wgmma.commit_group.sync.aligned"),
        ops.MMA_WAIT: lambda in_flight: ptx("wgmma.wait_group.sync.aligned", int(in_flight)),
        ops.PIN: lambda register: T.cuda.func_call("fp8_pin", register, source_code=_PIN),
    }
