"""The passes of route 2, in order."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from ..tensor_intrin.instruction import Memory
from . import dependent_launch, guards, narrow
from .sm80.copies import copy_by_lanes
from .sm80.mma_sync import MmaSync
from .sm90.decoding import decode_operands
from .sm90.ping_pong import alternate_tiles
from .sm90.rotation import rotate_k_loop
from .sm90.skew import skew_k_loop
from .sm90.waits import place_waits
from .sm90.wgmma import Wgmma
from .sm100.microscaling import fold_scales
from .sm100.nibbles import order_nibbles
from .sm100.tcgen05 import Tcgen05
from .sm100.tensor_memory import use_tensor_memory
from .tiles.arena import plan_arena
from .tiles.bind import bind_threads
from .tiles.block_lowering import lower_blocks
from .tiles.copies import lower_copies
from .tiles.emit import emit_instructions
from .tiles.fragments import distribute_fragments
from .tiles.joining import join_blocks
from .tiles.kernel import Kernel, kernel_pass, named_pass
from .tiles.products import select_instructions
from .tiles.ptx import TensorCores
from .tiles.roles import specialise_warps
from .tiles.scheduler import make_persistent
from .tiles.stages import pipeline_stages
from .tiles.stores import overlap_epilogue
from .tiles.tidy import tidy_tiles
from .tiles.verify import verify_tiles


def tile_passes() -> list[Any]:
    """From a scheduled function that is bound to a target, to one kernel of PTX instructions a matmul."""
    return [
        lower_blocks(),
        named_pass(select_instructions),
        named_pass(join_blocks),
        named_pass(tidy_tiles),
        verify_tiles,
        named_pass(order_nibbles),
        named_pass(bind_threads),
        kernel_pass(fold_scales, only=Memory.TENSOR),
        kernel_pass(lower_copies),
        kernel_pass(copy_by_lanes),
        kernel_pass(decode_operands, only=Memory.REGISTERS),
        kernel_pass(distribute_fragments),
        kernel_pass(place_waits, only=Memory.REGISTERS),
        kernel_pass(use_tensor_memory, only=Memory.TENSOR),
        kernel_pass(pipeline_stages),
        kernel_pass(specialise_warps),
        kernel_pass(alternate_tiles, only=Memory.REGISTERS),
        kernel_pass(overlap_epilogue),  # it takes the shared memory that is left
        kernel_pass(rotate_k_loop, only=Memory.REGISTERS),
        kernel_pass(skew_k_loop, only=Memory.REGISTERS),
        kernel_pass(make_persistent),
        kernel_pass(plan_arena),
        emit_instructions(_tensor_cores),
    ]


def _tensor_cores(kernel: Kernel) -> type[TensorCores]:
    if kernel.is_synchronous:
        return MmaSync
    return Tcgen05 if kernel.instruction.d.memory == Memory.TENSOR else Wgmma


def lower() -> Any:
    """Those, then what tile kernels need of TVM's `tirx` pipeline."""
    t = tirx.transform
    return tvm.transform.Sequential(
        [
            *tile_passes(),
            dependent_launch.allow_for_tiles,
            narrow.arithmetic(),
            t.ConvertSSA(),
            guards.flatten_buffers(),
            narrow.bfloat16(),
            t.VectorizeLoop(),
            narrow.packing(),
            t.UnrollLoop(),
            t.StmtSimplify(),
            t.VerifyMemory(),
            t.AnnotateEntryFunc(),
            s_tir.transform.ThreadSync("shared"),  # for the function's other kernels: tile kernels have none
            t.SplitHostDevice(),
            dependent_launch.keep_loads_in_order,
            t.MakePackedAPI(),
            narrow.storage(),
        ],
        name="fp8.LowerTiles",
    )
