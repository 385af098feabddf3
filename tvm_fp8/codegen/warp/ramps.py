"""Keeps vector accesses to dynamic shared memory whole."""

from typing import Any

from tvm import tirx

from ... import ir
from ...ir import Expr
from .kernel import Place


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.JoinRamps")
def join_ramps(func: tirx.PrimFunc, _mod: Any, _ctx: Any) -> tirx.PrimFunc:
    """Moves a buffer's offset into the ramps that index it. Runs after MergeSharedMemoryAllocations.

        _shared_dyn[T.Ramp(..., 4) + T.Broadcast(..., 4)]
    ->
        _shared_dyn[T.Ramp(... + T.int64(...), T.int64(1), 4)]

    TVM bug: that pass adds the offset to the whole ramp, which code generation then takes for a gather.
    """

    def joined(index: Any) -> Expr:
        if (
            isinstance(index, tirx.Add)
            and isinstance(index.a, tirx.Ramp)
            and isinstance(index.b, tirx.Broadcast)
        ):
            ramp, offset = index.a, ir.static(index.b.value)
            if offset is not None and offset % int(ramp.lanes) == 0:
                return tirx.Ramp(ramp.base + offset, ramp.stride, ramp.lanes)
        return index

    def rule(access: Any) -> Any:
        buffer, indices = Place.of(access)
        if buffer.scope() != "shared.dyn":
            return access
        if isinstance(access, tirx.BufferStore):
            return tirx.BufferStore(buffer, access.value, [*map(joined, indices)])
        return tirx.BufferLoad(buffer, [*map(joined, indices)])

    if not ir.find(func.body, tirx.Broadcast):
        return func
    return func.with_body(ir.rewrite(func.body, (ir.Load, tirx.BufferStore), rule))
