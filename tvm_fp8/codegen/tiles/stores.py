"""Overlaps the epilogue's stores with the next tile's main loop.

All blocks finish their tiles together, so their stores queue up. Panels go through as many slots of shared
memory as are spare. Those that find no slot wait in registers, and leave during the next tile's K loop.
"""

from dataclasses import replace
from typing import Any

from tvm import tirx

from ...ir import Call, Stmt, cast, find, rewrite, seq, statements, static, substitute, uses, when
from ..layouts.shared import LINE
from . import budget, marks, ops
from .kernel import COMPUTE, Kernel, in_role, registers, rewrite_loops, role_of, shared, with_body
from .panels import SLOT_BYTES, WARP_ROWS

_MOST_K_TILES_APART = 3


def overlap_epilogue(kernel: Kernel) -> Kernel:
    """Here the last panels find no slot.

    for k:; mma_commit()           for k:; mma_commit(); if:; store_panel(words, out, panels)
    store_panel(words, out)   ->   store_panel(words, out, panels); waiting = 1
                                   drain_stores()
    """
    stores = find(kernel.body, Call, ops.StorePanel.matches)
    if not stores:
        return kernel
    warps = kernel.warpgroups * kernel.warps
    slots = max(1, min(len(stores), budget.spare_shared_memory(kernel) // (warps * SLOT_BYTES)))
    staging = shared("panels", [slots, warps, WARP_ROWS, LINE], "uint8")

    def assigned(at: int) -> Stmt:
        # The slot's last user is `slots` stores back, or belongs to the previous tile.
        previous = at - slots if at >= slots else max(range(at, len(stores), slots)) - len(stores)
        slot = staging[at % slots, kernel.warpgroup * kernel.warps + kernel.warp, 0, 0]
        return replace(ops.StorePanel.of(stores[at]), slot=slot, in_flight=at - previous - 1).stmt()

    held = stores[slots:] if _can_hold(kernel, stores[slots:]) else []
    position = {store: at for at, store in enumerate(stores)}
    tiles = kernel.loops(marks.TILE)
    variables = [x.loop_var for x in tiles] + [bind.var for bind in find(kernel.body, tirx.Bind)]
    saved = {x: registers("last_" + x.name, 1, "int32") for x in variables if uses(held, x)}
    waiting = registers("waiting", 1, "int32")
    late = [substitute(assigned(position[x]), {var: cell[0] for var, cell in saved.items()}) for x in held]

    def on_store(stmt: Any) -> Stmt:
        if stmt.value not in position:
            return stmt
        if not held or position[stmt.value] < slots:
            return assigned(position[stmt.value])
        if position[stmt.value] < len(stores) - 1:
            return seq()
        return seq(
            *[tirx.BufferStore(cell, cast("int32", var), [0]) for var, cell in saved.items()],
            tirx.BufferStore(waiting, 1, [0]),
        )

    def on_k_loop(loop: Any) -> Stmt:
        steps = statements(loop.body)
        at = next(at for at, step in enumerate(steps) if ops.MmaCommit.matches(step)) + 1
        apart = min(_MOST_K_TILES_APART, int(loop.extent) // (len(late) + 1))
        turns = [when(loop.loop_var == apart * (n + 1), store) for n, store in enumerate(late)]
        due = tirx.all(waiting[0] == 1, loop.loop_var <= apart * len(late))
        return with_body(loop, seq(*steps[:at], when(due, *turns), *steps[at:]))

    roles = {role_of(x): x for x in statements(kernel.body)}
    body = rewrite(roles.pop(COMPUTE).body, tirx.Evaluate, on_store)
    if held:
        body = rewrite_loops(body, marks.STAGES, on_k_loop)
        body = seq(tirx.BufferStore(waiting, 0, [0]), body, when(waiting[0] == 1, *late))
    body = seq(*roles.values(), in_role(COMPUTE, body, ops.DrainStores()))
    return kernel.changed(body, [staging, waiting, *saved.values()])


def _can_hold(kernel: Kernel, stores: list[Any]) -> bool:
    if (
        kernel.home.issuer != COMPUTE or kernel.ping_pong
    ):  # the next tile's MMAs do not wait for these threads
        return False
    words = sum(int(ops.StorePanel.of(store).words.source.shape[0]) for store in stores)
    long_enough = (static(kernel.k_loop.extent) or 0) > len(stores)
    return not kernel.split_k and long_enough and words <= budget.spare_registers(kernel)
