"""The last pass: steps become instructions, roles become branches, and the outer loops become the launch."""

from typing import Any

import tvm
from tvm import tirx
from tvm.script import tirx as T

from ...ir import (
    Buffer,
    Call,
    Expr,
    Stmt,
    cast,
    dtype_of,
    op_name,
    rewrite,
    seq,
    statements,
    static,
    substitute,
    when,
)
from ..sm90 import wgmma
from ..sm100 import tcgen05
from . import budget, marks, ops
from .kernel import (
    ALL_LANES,
    COMPUTE,
    FETCH,
    ISSUE,
    LOAD,
    SETUP,
    WARP,
    Kernel,
    calls,
    redirect,
    role_of,
    serial,
)
from .ptx import Emitter, elected, ptx, u32

_SIGMOID = """__device__ __forceinline__ float fp8_sigmoid(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1.0f + x));
  return x;
}
"""


@tirx.transform.prim_func_pass(opt_level=0, name="fp8.EmitInstructions")
def emit_instructions(func: Any, _mod: Any, _context: Any) -> Any:
    def on_loop(loop: Any) -> Stmt:
        return _emit(Kernel.parse(loop, func.attrs["target"])) if Kernel.matches(loop) else loop

    return func.with_body(rewrite(func.body, tirx.For, on_loop))


def _emit(kernel: Kernel) -> Stmt:
    *views, grid = statements(kernel.body)
    arena = kernel.buffers[0]
    launch = budget.launch(kernel, int(arena.shape[0]))
    block, thread, warp = (tirx.Var(name, "int32") for name in ("block", "thread_in_block", "warp"))
    emitter = Emitter(kernel, warp % kernel.warps)
    cores = tcgen05.TensorCores(kernel, emitter) if kernel.has_tensor_memory else None
    rules = emitter.rules() | (cores.rules() if cores else wgmma.rules(emitter))
    roles = {role_of(stmt): _instructions(stmt.body, rules) for stmt in statements(grid.body)}

    # The producers' warps follow those that compute.
    loader, sync = (
        kernel.warpgroups * kernel.warps,
        _cluster_sync(publishes=bool(cores)) if kernel.cluster > 1 else [T.cuda.cta_sync()],
    )
    setup = [
        *(ptx("prefetch.tensormap", address) for address in emitter.maps.addresses()),
        roles[SETUP],
        ptx("fence.mbarrier_init.release.cluster"),
        ptx("fence.proxy.async.shared::cta"),
    ]
    fetch = when(warp == loader + 1, roles[FETCH], ptx("cp.async.wait_all")) if FETCH in roles else None
    producers = tirx.IfThenElse(warp == loader, when(elected(), roles[LOAD]), fetch)
    multicast = any(int(call.args[1]) > 1 for call in calls(grid, ops.RELEASE))
    start, end = sync, sync if multicast else []  # no block may end while others arrive at its barriers
    if cores:
        issues = when(kernel.rank == 0 if kernel.issued_for > 1 else None, when(elected(), roles[ISSUE]))
        producers = tirx.IfThenElse(warp == loader + 2, issues, producers)
        start, end = cores.around(warp == loader + 2, sync)
    consumers = roles[COMPUTE]
    if launch.rebalanced:
        consumers = seq(ptx("setmaxnreg.inc.sync.aligned.u32", launch.rebalanced[0]), consumers)
        producers = seq(ptx("setmaxnreg.dec.sync.aligned.u32", launch.rebalanced[1]), producers)
    body = seq(
        *map(tirx.AllocBuffer, (*kernel.buffers, emitter.remote)),
        *views,
        tirx.Bind(emitter.base, T.cuda.cvta_generic_to_shared(ops.address(arena, 0))),
        # Through a shuffle, ptxas knows that it is uniform, and keeps descriptors in uniform registers.
        tirx.Bind(warp, getattr(T.cuda, "__shfl_sync")(u32(ALL_LANES), thread // WARP, 0, WARP)),
        # With tensor memory there is one, and the warps that issue and fetch work on its behalf.
        tirx.Bind(kernel.warpgroup, cast("int32", 0) if cores else warp >> 2),
        tirx.Bind(kernel.thread, thread % kernel.threads),
        tirx.Bind(grid.loop_var, block // kernel.cluster),
        when(warp == loader, when(elected(), *setup)),
        *start,
        tirx.IfThenElse(warp >= loader, producers, consumers),
        *end,
    )
    body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", launch.blocks_per_multiprocessor, body)
    for var, tag, extent in (
        (thread, "threadIdx.x", launch.threads),
        (block, "blockIdx.x", grid.extent * kernel.cluster),
        (kernel.rank, "clusterCtaIdx.x", kernel.cluster),
    ):
        axis = tirx.IterVar(tvm.ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    return when(None if static(grid.extent) else grid.extent > 0, emitter.maps.encode(), body)


def _instructions(body: Stmt, by_op: dict[Any, Any]) -> Stmt:
    rules = {op.full_name: rule for op, rule in by_op.items()}

    def on_step(step: Any) -> Stmt:
        rule = rules.get(op_name(step))
        return seq(rule(*step.value.args)) if rule else step

    def on_loop(loop: Any) -> Stmt:
        if not marks.has(loop, marks.STAGES):
            return loop
        k = tirx.Var(loop.loop_var.name, "int32")
        body = substitute(loop.body, {loop.loop_var: k})
        return serial(k, loop.extent, body, {"pragma_unroll": marks.value(loop, marks.UNROLL)})

    def widened(buffer: Buffer, indices: list[Expr]) -> Any:
        """A tensor may have more than 2^31 elements, whatever the type of its extents."""
        return buffer, [cast("int64" if buffer.scope() == "global" else "int32", index) for index in indices]

    body = rewrite(body, Call, _branch_free_sigmoid)
    return redirect(rewrite(rewrite(body, tirx.Evaluate, on_step), tirx.For, on_loop), widened)


def _branch_free_sigmoid(call: Any) -> Expr:
    """Its error is far inside the sum's own, at a fifth of the exact one's instructions."""
    if not op_name(call).endswith(".sigmoid") or dtype_of(call) != "float32":
        return call
    return T.cuda.func_call("fp8_sigmoid", call.args[0], source_code=_SIGMOID, return_type="float32")


def _cluster_sync(publishes: bool) -> list[Expr]:
    """Barriers have a fence of their own. Anything else that threads stored needs a release."""
    return [
        ptx("barrier.cluster.arrive" + (".relaxed" if not publishes else "")),
        ptx("barrier.cluster.wait"),
    ]
