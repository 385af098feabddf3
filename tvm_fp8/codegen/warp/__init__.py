"""The lowering of synchronous tensor-core kernels: mma.sync, WMMA, MFMA and drained wgmma."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from ... import ir
from ...errors import Error
from ...hardware.targets import Architecture, architecture
from ...legalize.compute import legalize_compute
from .amd import Amd, complete_barriers
from .barriers import place_barriers
from .fragments import distribute_fragments
from .grids import settle_grids
from .kernel import Kernel, Vendor, children, is_collective, is_launch, map_children
from .nvidia import Nvidia
from .ramps import join_ramps
from .ring import pipeline_copies
from .scales import fold_scales
from .staging import stage_inputs
from .swizzle import mark_operands, swizzle_operands
from .threads import share_loops
from .verify import check_architecture, computed_operands, launch_lanes, verify

__all__ = ["complete_barriers", "join_ramps", "lower_warp_tiles", "settle_grids", "vendor"]

_VENDORS: dict[str, Callable[[Architecture], Vendor]] = {"cuda": Nvidia, "rocm": Amd}
_STEPS = (
    share_loops,
    fold_scales,
    stage_inputs,
    verify,
    place_barriers,
    pipeline_copies,
    mark_operands,
    distribute_fragments,
    swizzle_operands,
)


def vendor(arch: Architecture) -> Vendor:
    return _VENDORS[arch.kind](arch)


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.LowerWarpTiles")
def lower_warp_tiles(func: tirx.PrimFunc, _mod: Any, _ctx: Any) -> tirx.PrimFunc:
    """Turns whole-tile loops and MMA calls into what each thread does. Runs after LowerOpaqueBlock.

        for ax0 in T.serial(16, annotations={"fp8.lanes": "mma_m16n8k32_s8_s8"}):
        T.fp8.mma_sync("mma_m16n8k32_s8_s8", ...)
    ->
        T.ptx.ldmatrix(...)
        T.ptx.mma(...)
    """
    if not ir.find(func.body, (tirx.For, tirx.Evaluate), is_collective):
        return func
    func = func.with_body(ir.rewrite(func.body, (tirx.For, tirx.IfThenElse), _unless_empty))
    arch = architecture(func.attrs["target"])
    check_architecture(func, arch)

    def lower(stmt: ir.Stmt) -> ir.Stmt:
        if not ir.find(stmt, (tirx.For, tirx.Evaluate), is_collective):
            return stmt
        if is_launch(stmt):
            kernel = Kernel(launch_lanes(stmt), arch, vendor(arch))
            for step in _STEPS:
                kernel = kernel.with_body(step(kernel))
            return kernel.body
        if is_collective(stmt):
            raise Error(
                "a tensor-core intrinsic stands outside every kernel: bind a loop around it to blockIdx.x"
            )
        return map_children(stmt, lower)

    lowered = func.with_body(lower(func.body))
    return legalize_compute(lowered) if computed_operands(func.body) else lowered  # packing makes new casts


def _unless_empty(stmt: ir.Stmt) -> ir.Stmt:
    """Where a store's guard is never true, TVM's simplifier takes the store out and leaves its loops."""
    return stmt if any(map(ir.statements, children(stmt))) else ir.seq()
