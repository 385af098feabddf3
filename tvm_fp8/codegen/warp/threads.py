"""Shares loops out among all the threads of a block."""

from tvm import tirx

from ... import ir
from ...ir import Buffer, Stmt
from ...tensor_intrin.synchronous import THREADS
from .kernel import Kernel, annotated, loop, map_children, refusal


def share_loops(kernel: Kernel) -> Stmt:
    """The threads take the iterations in turn.

        for ax0 in T.serial(T.int64(16), annotations={"fp8.threads": 1}):
    ->
        for turn in range(T.int64(1)):
            if turn * T.int64(64) + ... < T.int64(16):

    A schedule could bind such a loop itself, but TVM would size its buffers for the idle threads too.
    """
    shared = ir.find(kernel.body, tirx.For, lambda x: annotated(x, THREADS))
    if not shared:
        return kernel.body

    def visit(stmt: Stmt) -> Stmt:
        if not annotated(stmt, THREADS):
            return map_children(stmt, visit)
        if (extent := ir.static(stmt.extent)) is None or ir.uses(stmt, *kernel.thread_vars):
            raise refusal(
                stmt, f"a loop annotated {THREADS} needs a constant extent, and no thread of its own"
            )
        turns = ir.ceil_div(extent, kernel.threads)
        turn = kernel.variable("turn", turns, stmt.loop_var)
        at = turn * kernel.threads + kernel.thread
        parts = ir.statements(ir.substitute(stmt.body, {stmt.loop_var: stmt.min + at}))
        if extent % kernel.threads:  # each under its own guard, as ThreadSync may put a barrier between two
            parts = [x if isinstance(x, tirx.AllocBuffer) else ir.when(at < extent, x) for x in parts]
        return loop(turn, turns, *parts, kind=tirx.ForKind.SERIAL)

    allocated = [x.buffer for x in ir.find(kernel.body, tirx.AllocBuffer) if ir.uses(shared, x.buffer)]
    fixed = {buffer: _at_its_largest(kernel, buffer) for buffer in allocated}
    return ir.rewrite(visit(kernel.body), ir.Var, lambda var: fixed.get(var, var))


def _at_its_largest(kernel: Kernel, buffer: Buffer) -> Buffer:
    """TVM cuts a tile down to its matrix, which may leave `min(m, 64)`, and keeps the matrix's layout."""
    shape = [int(kernel.analyzer.const_int_bound(extent).max_value) for extent in buffer.shape]
    strides = [*map(int, buffer.strides)]
    return tirx.decl_buffer(
        shape, buffer.dtype, buffer.name, strides=strides, scope=buffer.scope(), layout=None
    )
