"""Lowering route 1: TVM's `s_tir` pipeline, with our narrow-float passes in place of its own."""

from collections.abc import Mapping
from typing import Any

from tvm import IRModule, s_tir, tirx
from tvm.ir.transform import Pass, PassContext, Sequential, module_pass

from . import cpu, dependent_launch, division, guards, narrow, warp


def lower() -> Pass:
    """Takes a module whose functions are bound to a target, up to its split into host and device code.

        x[i] = T.tvm_warp_shuffle(...)
    ->
        def shuffle(self_handle: T.handle, args: T.handle, ...) -> T.int32:
        def shuffle_kernel(x_ptr: T.handle("uint8", "global")):
    """

    def run(mod: IRModule, context: PassContext) -> IRModule:
        stages = (_lower_blocks, _lower_loops, _lower_threads)
        passes = [step for stage in stages for step in stage(context.config) if step is not None]
        return Sequential(passes)(mod)

    return module_pass(run, opt_level=0, name="fp8.LowerSynchronous")


def _lower_blocks(config: Mapping[str, Any]) -> list[Pass | None]:
    """From blocks to plain loops over flat buffers."""
    return [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerCrossThreadReduction(),  # it must see the reduction as it was written
        cpu.keep_decoded,
        narrow.arithmetic(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        s_tir.transform.ManifestSharedMemoryLocalStage(),
        guards.compact_buffers(),
        s_tir.transform.LowerAutoCopy(),
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.StmtSimplify(),
        s_tir.transform.InjectPermutedLayout(),
        s_tir.transform.AnnotateIrregularLoop(),
        s_tir.transform.InjectSoftwarePipeline(),
        s_tir.transform.TransformMmaBufferLayout(),
        s_tir.transform.LowerOpaqueBlock(),
        cpu.lower_tiles,
        warp.lower_warp_tiles,
        guards.flatten_buffers(),
    ]


def _lower_loops(config: Mapping[str, Any]) -> list[Pass | None]:
    """Vectorises, unrolls and plans memory."""
    return [
        narrow.bfloat16(),
        tirx.transform.NarrowDataType(32),
        s_tir.transform.LoopPartition(),
        narrow.tails(),
        tirx.transform.VectorizeLoop(not config.get("tirx.disable_vectorize")),
        division.share_divisions,
        narrow.packing(),
        s_tir.transform.InjectVirtualThread(),
        s_tir.transform.InjectDoubleBuffer(),
        None if config.get("tirx.disable_storage_rewrite") else tirx.transform.StorageRewrite(),
        s_tir.transform.LowerAsyncDMA() if config.get("tirx.use_async_copy") else None,
        s_tir.transform.HoistIfThenElse(),
        tirx.transform.UnrollLoop(),
        s_tir.transform.RenormalizeSplitPattern(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        s_tir.transform.RewriteUnsafeSelect(),
        s_tir.transform.InstrumentBoundCheckers() if config.get("tirx.instrument_bound_checkers") else None,
        s_tir.transform.InjectPTXLDG32(True) if config.get("tirx.s_tir.ldg32") else None,
        None if config.get("tirx.disable_cse_tir") else tirx.transform.CommonSubexprElim(),
        s_tir.transform.InstrumentProfileIntrinsics() if config.get("tirx.instrument_lwp") else None,
    ]


def _lower_threads(config: Mapping[str, Any]) -> list[Pass | None]:
    """Adds barriers, cuts out the kernels and gives the host its calling convention."""
    return [
        tirx.transform.VerifyMemory(),
        tirx.transform.AnnotateEntryFunc(),
        *map(s_tir.transform.ThreadSync, ("shared", "shared.dyn", "warp")),
        s_tir.transform.InferFragment(),
        s_tir.transform.LowerThreadAllreduce(),
        s_tir.transform.InjectPTXAsyncCopy() if config.get("tirx.use_async_copy") else None,
        s_tir.transform.InjectPTXLDG32() if config.get("tirx.s_tir.ldg32") else None,
        s_tir.transform.MergeSharedMemoryAllocations(),
        warp.join_ramps,
        warp.complete_barriers,
        warp.settle_grids,
        dependent_launch.wait_for_predecessor,
        tirx.transform.SplitHostDevice(),
        dependent_launch.keep_loads_in_order,
        tirx.transform.MakePackedAPI(),
        narrow.storage(),
    ]
