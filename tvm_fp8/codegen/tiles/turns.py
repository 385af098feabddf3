"""Lets a warpgroup sit out a tile: its partner's in ping-pong, or one where its group has no rows for it.

Every warpgroup still walks every tile, so that its cursors keep their places in the rings.
"""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx

from ..._ir import Load, Stmt, all_of, find, seq, statements, static
from . import marks, ops
from .kernel import (
    COMPUTE,
    SETUP,
    Kernel,
    calls,
    in_role,
    registers,
    rewrite_loops,
    role_of,
    shared,
    with_body,
)


def alternate_tiles(kernel: Kernel) -> Kernel:
    """One warpgroup's epilogue runs beside the other's MMAs."""
    if not kernel.ping_pong:
        return kernel
    turns, walked = shared("turns", [2], "uint64"), registers("walked", 1, "int32")

    def on_tile(body: Stmt) -> Stmt:
        # The K loops keep their order. That also keeps a warpgroup from mistaking a stage's earlier phase,
        # which was the other's, for its own.
        steps = statements(body)
        end = next(at for at, step in enumerate(steps) if marks.has(step, marks.STAGES)) + 1
        wait = ops.WAIT(ops.address(turns, kernel.warpgroup), (walked[0] + 3) >> 1 & 1)  # the first passes
        hand_over = ops.RELEASE(ops.address(turns, 1 - kernel.warpgroup), 1)
        own = seq(wait, *steps[:end], hand_over, *steps[end:])
        turn = tirx.IfThenElse(walked[0] & 1 == kernel.warpgroup, own, _sat_out(body))
        return seq(turn, tirx.BufferStore(walked, walked[0] + 1, [0]))

    starts = {
        SETUP: [ops.BARRIER_INIT(ops.address(turns, at), kernel.warps) for at in range(2)],
        COMPUTE: [tirx.BufferStore(walked, 0, [0])],
    }
    roles = statements(_rewrite_tile(kernel, on_tile))
    body = seq(*[in_role(role_of(x), *starts.get(role_of(x), ()), x.body) for x in roles])
    return kernel.changed(body, [turns, walked])


def skip_idle_warpgroups(kernel: Kernel) -> Kernel:
    """A group's last tile is partly empty. A warpgroup that would store nothing only frees its stages."""
    if kernel.warpgroups == 1 or kernel.ping_pong or calls(kernel.body, ops.SEND):
        return kernel

    def on_tile(body: Stmt) -> Stmt:
        valid = {tvm_ffi.structural_hash(x.args[3]): x.args[3] for x in calls(body, ops.STORE_PANEL)}
        others = find(body, tirx.BufferStore, lambda x: x.buffer.scope() == "global")
        if others or not valid or any(static(rows) == ops.UNSET for rows in valid.values()):
            return body
        idle = all_of(rows == 0 for rows in valid.values())
        return tirx.IfThenElse(idle, _sat_out(body, ops.WAIT, ops.RELEASE), body)

    return kernel.changed(_rewrite_tile(kernel, on_tile))


def _rewrite_tile(kernel: Kernel, rule: Callable[[Stmt], Stmt]) -> Stmt:
    """Replaces what the warpgroups do for one tile."""

    def on_loop(loop: Any) -> Stmt:
        *binds, last = statements(loop.body)
        return with_body(loop, seq(*binds, on_loop(last)) if marks.has(last, marks.TILE) else rule(loop.body))

    roles = statements(kernel.body)
    return seq(*[rewrite_loops(x, marks.TILE, on_loop) if role_of(x) == COMPUTE else x for x in roles])


def _sat_out(body: Stmt, *kept: Any) -> Stmt:
    """Only the moves of the cursors, and the steps that call those ops."""
    cursors = {load.source for wait in calls(body, ops.WAIT) for load in find(wait.args[1], Load)}

    def on_step(step: Any) -> Stmt:
        if marks.has(step, marks.STAGES):
            return with_body(step, seq(*map(on_step, statements(step.body))))
        moves = isinstance(step, tirx.BufferStore) and step.buffer in cursors
        return step if moves or any(calls(step, op) for op in kept) else seq()

    return seq(*map(on_step, statements(body)))
