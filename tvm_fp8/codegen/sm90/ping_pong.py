"""Lets two warpgroups take a block's tiles in turn, so that one's epilogue runs beside the other's MMAs.

Both walk every tile. On the other's tiles, a warpgroup only moves its cursors through the rings.
"""

from typing import Any

from tvm import tirx

from ...ir import Buffer, Load, Stmt, find, seq, statements
from ..tiles import marks, ops
from ..tiles.kernel import (
    COMPUTE,
    SETUP,
    Kernel,
    in_role,
    registers,
    rewrite_loops,
    role_of,
    shared,
    with_body,
)
from ..tiles.verify import require


def alternate_tiles(kernel: Kernel) -> Kernel:
    """A warpgroup hands the tensor cores over as soon as it has started its last MMAs.

    for k:; mma(sum, a, b)         if:; wait(turns, walked); for k:; mma(sum, a, b)
    mma_wait(0)               ->     release(turns); mma_wait(0)
    store_panel(words, out)          store_panel(words, out)
                                   else:; for k:
    """
    if not kernel.ping_pong:
        return kernel
    rule = f'"{marks.PING_PONG}" cannot go with split-K, whose blocks have one tile each; drop either'
    require(not kernel.split_k, tuple(kernel.loops(marks.STAGES)), rule)
    turns, walked = shared("turns", [2], "uint64"), registers("walked", 1, "int32")

    def on_tiles(loop: Any) -> Stmt:
        *binds, inner = steps = statements(loop.body)
        if marks.has(inner, marks.TILE):
            return with_body(loop, seq(*binds, on_tiles(inner)))
        # The K loops keep their order. That also keeps a warpgroup from mistaking a stage's earlier phase,
        # which was the other's, for its own.
        at = next(at for at, step in enumerate(steps) if marks.has(step, marks.STAGES))
        wait = ops.Wait(turns[kernel.warpgroup], (walked[0] + 3) >> 1 & 1)  # the first passes
        hand_over = ops.Release(turns[1 - kernel.warpgroup])
        own = seq(wait, *steps[: at + 1], hand_over, *steps[at + 1 :])
        cursors = {x.source for step in ops.Wait.within(loop) for x in find(step.parity, Load)}
        turn = tirx.IfThenElse(walked[0] & 1 == kernel.warpgroup, own, _passed_over(loop.body, cursors))
        return with_body(loop, seq(turn, tirx.BufferStore(walked, walked[0] + 1, [0])))

    def on_role(role: Any) -> Stmt:
        if role_of(role) == SETUP:
            return in_role(SETUP, role.body, *[ops.BarrierInit(turns[x], kernel.warps) for x in (0, 1)])
        if role_of(role) == COMPUTE:
            return in_role(
                COMPUTE, tirx.BufferStore(walked, 0, [0]), rewrite_loops(role.body, marks.TILE, on_tiles)
            )
        return role

    return kernel.changed(seq(*map(on_role, statements(kernel.body))), [turns, walked])


def _passed_over(body: Stmt, cursors: set[Buffer]) -> Stmt:
    kept = []
    for step in statements(body):
        if marks.has(step, marks.STAGES):
            kept.append(with_body(step, _passed_over(step.body, cursors)))
        elif isinstance(step, tirx.BufferStore) and step.buffer in cursors:
            kept.append(step)
    return seq(*kept)
