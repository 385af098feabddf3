"""The last pass: steps become instructions, roles become branches, and the outer loops become the launch."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ...hardware.targets import Feature
from ...ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    cast,
    itemsize,
    rewrite,
    seq,
    statements,
    static,
    substitute,
    when,
)
from ...tensor_intrin.asynchronous import SHARED
from ..layouts.shared import ALIGNMENT
from . import activations, budget, marks, ops
from .kernel import (
    ALL_LANES,
    COMPUTE,
    FETCH,
    ISSUE,
    LOAD,
    PREFETCH,
    PRELOAD,
    RELAY,
    SETUP,
    WARP,
    Kernel,
    redirect,
    role_of,
    serial,
)
from .ptx import Emitter, Rules, TensorCores, block_sync, elected, ptx, u32
from .step import step_of


def emit_instructions(tensor_cores: Callable[[Kernel], type[TensorCores]]) -> Any:
    """`tensor_cores` chooses the instructions for a kernel.

    load:; load_tile(a, k_full)        tensormap_encode_tiled(); thread_extent:
    compute:; mma(sum, a, b)      ->   if:; cp_async_bulk_tensor_g2s_cluster()
                                       else:; wgmma_fp8_ss(sum)
    """

    def run(func: Any, _mod: Any, _context: Any) -> Any:
        def on_loop(loop: Any) -> Stmt:
            if not Kernel.matches(loop):
                return loop
            kernel = Kernel.parse(loop, func.attrs["target"])
            return _emit(kernel, tensor_cores(kernel))

        return func.with_body(rewrite(func.body, tirx.For, on_loop))

    return tirx.transform.prim_func_pass(run, 0, "fp8.EmitInstructions")


def _in_arena(kernel: Kernel) -> tuple[Kernel, Buffer, list[Stmt]]:
    """The kernel on views of one arena, the arena, and the declarations of the views."""
    shape = (budget.layout(kernel)[1],)
    arena = tirx.decl_buffer(shape, "uint8", "arena", scope=SHARED, data_alignment=ALIGNMENT, layout=None)
    offsets = {
        x: (kernel.storage[x].offset or 0) // itemsize(x.dtype) for x in kernel.buffers if x.scope() == SHARED
    }
    views = {
        x: tirx.decl_buffer(x.shape, x.dtype, x.name, elem_offset=at, scope=SHARED, layout=None)
        for x, at in offsets.items()
    }
    declarations = [tirx.DeclBuffer(view, data=arena.data) for view in views.values()]
    return kernel.moved(views, lambda _, indices: indices), arena, declarations


def _emit(kernel: Kernel, family: type[TensorCores]) -> Stmt:
    kernel, arena, views = _in_arena(kernel)
    grid, launch = kernel.body, budget.launch(kernel, int(arena.shape[0]))
    block, thread, warp = (tirx.Var(name, "int32") for name in ("block", "thread_in_block", "warp"))
    emitter = Emitter(kernel, warp % kernel.warps)
    cores = family(kernel, emitter)
    rules = emitter.rules() | cores.rules()
    roles = {role_of(stmt): _instructions(stmt.body, rules, emitter) for stmt in statements(grid.body)}

    loader = kernel.warpgroups * kernel.warps  # the producers' warps follow those that compute
    # A fence waits for its thread's prefetches, so another thread starts those.
    prefetch = [*(ptx("prefetch.tensormap", x) for x in emitter.maps.addresses()), roles.get(PREFETCH, seq())]
    setup = [roles[SETUP], ptx("fence.mbarrier_init.release.cluster"), ptx("fence.proxy.async.shared::cta")]
    has_tma = kernel.architecture.has(Feature.TMA)  # and with it clusters, those fences, and `elected`
    start_up = [when(warp == 0, when(elected(), *setup)), when(warp == loader, when(elected(), *prefetch))]
    fetch = when(warp == loader + 1, roles[FETCH], ptx("cp.async.wait_all")) if FETCH in roles else None
    producers = tirx.IfThenElse(warp == loader, when(elected(), roles[LOAD]), fetch) if has_tma else fetch
    if PRELOAD in roles:
        producers = tirx.IfThenElse(warp == loader + 3, when(elected(), roles[PRELOAD]), producers)
    if ISSUE in roles:
        issues, relays = (when(elected(), roles[x]) if x in roles else None for x in (ISSUE, RELAY))
        if kernel.instruction.blocks > 1:
            issues = tirx.IfThenElse(kernel.rank == 0, issues, relays)
        producers = tirx.IfThenElse(warp == loader + 2, issues, producers)
    sync = block_sync(kernel, publishes=False)
    # No block may end while others arrive at its barriers. In split-K, each has waited for all of those.
    multicast = not kernel.split_k and any(step.blocks > 1 for step in ops.Release.within(grid))
    start, end = cores.around(warp == loader + 2, sync, sync if multicast else [])
    consumers = roles[COMPUTE]
    if launch.rebalanced:
        consumers = seq(ptx("setmaxnreg.inc.sync.aligned.u32", launch.rebalanced[0]), consumers)
        producers = seq(ptx("setmaxnreg.dec.sync.aligned.u32", launch.rebalanced[1]), producers)
    body = seq(
        *map(tirx.AllocBuffer, (arena, *(x for x in kernel.buffers if x.scope() != SHARED), emitter.remote)),
        *views,
        tirx.DeclBuffer(emitter.words, data=arena.data),
        tirx.Bind(emitter.base, T.cuda.cvta_generic_to_shared(T.address_of(arena[0]))),
        # Through a shuffle, ptxas knows that it is uniform, and keeps descriptors in uniform registers.
        tirx.Bind(warp, getattr(T.cuda, "__shfl_sync")(u32(ALL_LANES), thread // WARP, 0, WARP)),
        # Where a thread issues for the one warpgroup, it works on that one's behalf.
        tirx.Bind(kernel.warpgroup, cast("int32", 0) if ISSUE in roles else warp >> 2),
        tirx.Bind(kernel.thread, thread % kernel.threads),
        tirx.Bind(grid.loop_var, block // kernel.cluster),
        *(start_up if has_tma else [when(thread == 0, roles[SETUP])]),
        *start,
        tirx.IfThenElse(warp >= loader, producers, consumers),
        *end,
    )
    # TVM reads a block's rank by volatile assembly, so that nothing which depends on it is computed once.
    body = substitute(body, {kernel.rank: block % kernel.cluster})
    body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", launch.blocks_per_multiprocessor, body)
    for var, tag, extent in (
        (thread, "threadIdx.x", launch.threads),
        (block, "blockIdx.x", grid.extent * kernel.cluster),
        *[(kernel.rank, "clusterCtaIdx.x", kernel.cluster)] * has_tma,
    ):
        axis = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    return when(None if static(grid.extent) else grid.extent > 0, emitter.maps.encode(), body)


def _instructions(body: Stmt, rules: Rules, emitter: Emitter) -> Stmt:
    def on_step(stmt: Any) -> Stmt:
        step = step_of(stmt)
        return seq(rules[type(step)](step)) if step else stmt

    def on_loop(loop: Any) -> Stmt:
        if not marks.has(loop, marks.STAGES):
            return loop
        k = tirx.Var(loop.loop_var.name, "int32")
        body = substitute(loop.body, {loop.loop_var: k})
        return serial(k, loop.extent, body, {"pragma_unroll": marks.value(loop, marks.UNROLL)})

    def widened(buffer: Buffer, indices: list[Expr]) -> Any:
        """A tensor may have more than 2^31 elements, whatever the type of its extents."""
        return buffer, [cast("int64" if buffer.scope() == "global" else "int32", index) for index in indices]

    body = activations.approximated(body)
    body = rewrite(rewrite(body, tirx.Evaluate, on_step), tirx.For, on_loop)
    return redirect(rewrite(body, Load, emitter.load), widened)
