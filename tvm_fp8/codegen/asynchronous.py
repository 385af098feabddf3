"""The passes of route 2, in order."""

from typing import Any

import tvm
from tvm import tirx

from ..ir import find
from . import narrow
from .sm90.ordering import order_mmas
from .sm90.ping_pong import alternate_tiles
from .sm90.rotation import rotate_k_loop
from .sm100.microscaling import fold_scales, join_blocks
from .sm100.nibbles import order_nibbles
from .sm100.tensor_memory import use_tensor_memory
from .tiles.arena import plan_arena
from .tiles.bind import bind_threads
from .tiles.block_lowering import lower_blocks
from .tiles.copies import lower_copies
from .tiles.emit import emit_instructions
from .tiles.epilogue import overlap_epilogue
from .tiles.fragments import distribute_fragments
from .tiles.kernel import kernel_pass
from .tiles.persistent import make_persistent
from .tiles.roles import specialise_warps
from .tiles.stages import pipeline_stages
from .tiles.tidy import tidy_tiles
from .tiles.verify import verify_tiles

_DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"  # TVM's spelling


def tile_passes() -> list[Any]:
    """From a scheduled function that is bound to a target, to one kernel of PTX instructions a matmul."""
    on_kernels = (
        fold_scales,
        lower_copies,
        distribute_fragments,
        order_mmas,
        use_tensor_memory,
        pipeline_stages,
        specialise_warps,
        alternate_tiles,
        overlap_epilogue,  # it takes the shared memory that is left
        rotate_k_loop,
        make_persistent,
        plan_arena,
    )
    return [
        lower_blocks(),
        join_blocks,
        tidy_tiles,
        verify_tiles,
        order_nibbles,
        bind_threads,
        *map(kernel_pass, on_kernels),
        emit_instructions,
    ]


def lower() -> Any:
    """Those, then what tile kernels need of TVM's `tirx` pipeline."""
    t = tirx.transform
    return tvm.transform.Sequential(
        [
            *tile_passes(),
            _allow_dependent_launch,
            narrow.arithmetic(),
            t.ConvertSSA(),
            t.FlattenBuffer(),
            narrow.bfloat16(),
            t.VectorizeLoop(),
            narrow.packing(),
            t.UnrollLoop(),
            t.StmtSimplify(),
            t.VerifyMemory(),
            t.AnnotateEntryFunc(),
            t.SplitHostDevice(),
            _keep_loads_in_order,
            t.MakePackedAPI(),
            narrow.storage(),
        ],
        name="fp8.LowerTiles",
    )


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.AllowDependentLaunch")
def _allow_dependent_launch(func: Any, _mod: Any, _context: Any) -> Any:
    """TVM sets it for all of a function's kernels, and only tile kernels wait for their predecessor."""
    launches = find(func.body, tirx.AttrStmt, lambda x: x.attr_key == "thread_extent")
    blocks = [x for x in launches if x.node.thread_tag == "blockIdx.x"]
    clusters = [x for x in launches if x.node.thread_tag == "clusterCtaIdx.x"]
    if len(blocks) != len(clusters):
        return func
    return func.with_attr("tirx.kernel_launch_params", [_DEPENDENT_LAUNCH])


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.KeepLoadsInOrder")
def _keep_loads_in_order(func: Any, _mod: Any, _context: Any) -> Any:
    """A load through a `__restrict__` pointer may be moved above the wait for the previous kernel."""
    waits = _DEPENDENT_LAUNCH in map(str, func.attrs.get("tirx.kernel_launch_params", ()))
    return func.with_attr("tirx.noalias", False) if waits else func
