"""Split-K: the blocks of a cluster send each other slices of their partial sums.

A local buffer that is written at `[rank]` and read at other ranks is exchanged. Block `t` finishes slice
`t` of the tile's columns, and reads every block's part of it from its own shared memory, in rank order.
"""

from dataclasses import replace
from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Load, Stmt, find, rewrite, seq, statements, static, when
from ...tensor_intrin.instruction import Memory
from . import budget, marks, ops
from .kernel import GROUP_VALUES, SETUP, Kernel, in_role, shared, unrolled, with_body


class Exchange:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.rank_axis = {
            store.buffer: at
            for store in find(kernel.body, tirx.BufferStore, lambda s: s.buffer.scope() == "local")
            for at, index in enumerate(store.indices)
            if _is(index, kernel.rank)
        }
        self.inboxes: dict[Buffer, Buffer] = {}  # by the registers that fill them
        self.barrier, self.ready = shared("received", [1], "uint64"), shared("ready", [1], "uint64")

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.inboxes.values(), self.barrier, self.ready]

    @property
    def size(self) -> int:
        return sum(map(budget.size, self.inboxes.values()))

    @property
    def is_overlaid(self) -> bool:
        return budget.is_overlaid(self.size)

    def is_remote(self, load: Any) -> bool:
        return load.source in self.rank_axis and static(load.indices[self.rank_axis[load.source]]) is not None

    def own_indices(self, load: Any) -> list[Expr]:
        return [
            self.kernel.rank if at == self.rank_axis[load.source] else x for at, x in enumerate(load.indices)
        ]

    def read(self, load: Any, own: Buffer, values: int, v: Expr) -> Expr:
        k = self.kernel
        shape = [k.cluster, k.warpgroups, values // GROUP_VALUES, k.threads, GROUP_VALUES]
        self.inboxes.setdefault(own, shared(own.name + "_inbox", shape, own.dtype))
        sender = static(load.indices[self.rank_axis[load.source]])
        return self.inboxes[own][sender, k.warpgroup, v // GROUP_VALUES, k.thread, v % GROUP_VALUES]

    def connect(self, body: Stmt) -> Stmt:
        """Puts the sending and the waiting before the first read."""
        if not self.inboxes:
            return body
        *_, tile = self.kernel.changed(body).loops(marks.TILE)
        steps = statements(tile.body)
        first = next(
            at for at, s in enumerate(steps) if find(s, Load, lambda x: x.source in self.inboxes.values())
        )
        steps.insert(first, self._send_and_wait())
        k = self.kernel
        ready = (
            [ops.BarrierInit(self.ready[0], k.cluster * k.warpgroups * k.warps)] if self.is_overlaid else []
        )
        init = in_role(SETUP, ops.BarrierInit(self.barrier[0], 1), *ready)
        inner = tile.loop_var
        return seq(
            init,
            rewrite(body, tirx.For, lambda x: with_body(x, seq(*steps)) if x.loop_var.same_as(inner) else x),
        )

    def _send_and_wait(self) -> Stmt:
        k, barrier = self.kernel, self.barrier[0]
        sends: list[Any] = []
        if self.is_overlaid:  # no block's MMAs may still read where the parts go
            if k.instruction.d.memory == Memory.TENSOR:  # only the end of a wgmma implies this fence
                sends.append(ops.FenceProxy())
            sends += [ops.Release(self.ready[0], k.cluster), ops.Wait(self.ready[0], 0)]
        owners = 0
        for own, inbox in self.inboxes.items():
            owners = int(own.shape[0]) // (int(inbox.shape[2]) * GROUP_VALUES)
            sends += [self._send(own, inbox, owner) for owner in range(owners)]
        announce = when(
            tirx.all(k.warpgroup == 0, k.thread == 0),
            ops.Expect(barrier, self.size // k.cluster * (k.cluster - 1)),
        )
        return seq(*sends, when(k.rank < owners, announce, ops.Wait(barrier, 0)))

    def _send(self, own: Buffer, inbox: Buffer, owner: int) -> Stmt:
        """The network between blocks is slow, so a thread stores its own block's slice directly."""
        k, groups = self.kernel, int(inbox.shape[2])

        def send(group: Expr) -> ops.Send:
            slot = inbox[k.rank, k.warpgroup, group, k.thread, 0]
            return ops.Send(slot, owner, self.barrier[0], own[(owner * groups + group) * GROUP_VALUES])

        kept = unrolled("group", groups, lambda group: replace(send(group), rank=None, barrier=None))
        return tirx.IfThenElse(k.rank == owner, kept, unrolled("group", groups, send))


def _is(index: Expr, var: Any) -> bool:
    return bool((index.value if isinstance(index, tirx.Cast) else index).same_as(var))
