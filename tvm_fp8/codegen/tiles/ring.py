"""A ring of stages, which producers fill and readers empty in the same order.

Each stage has a `full` barrier, which the copies complete, and an `empty` one, at which its readers arrive.
Every role walks the ring with a cursor of its own.
"""

from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, seq
from . import ops
from .kernel import LOAD, SETUP, in_role, registers, shared, unrolled

STAGE, PARITY, PREVIOUS = range(3)  # the cursor


class Ring:
    def __init__(self, name: str, stages: int, blocks: int) -> None:
        self.stages, self.blocks = stages, blocks
        self.full, self.empty = (shared(f"{name}_{kind}", [stages], "uint64") for kind in ("full", "empty"))
        self.cursor = registers(f"{name}_cursor", 3, "int32")

    @property
    def buffers(self) -> list[Buffer]:
        return [self.full, self.empty, self.cursor]

    @property
    def stage(self) -> Expr:
        return self.cursor[STAGE]

    @property
    def filled(self) -> Any:
        return self.full[self.stage]

    def wait_empty(self) -> ops.Wait:
        return ops.Wait(self.empty[self.stage], self.cursor[PARITY] ^ 1)

    def wait_full(self) -> ops.Wait:
        return ops.Wait(self.filled, self.cursor[PARITY])

    def release(self, which: int) -> ops.Release:
        return ops.Release(self.empty[self.cursor[which]], self.blocks)

    def advance(self) -> Stmt:
        stage, parity = self.cursor[STAGE], self.cursor[PARITY]
        wraps = self.cursor[PREVIOUS] == self.stages - 1
        return seq(
            tirx.BufferStore(self.cursor, stage, [PREVIOUS]),
            tirx.BufferStore(self.cursor, tirx.Select(wraps, 0, stage + 1), [STAGE]),
            tirx.BufferStore(self.cursor, tirx.Select(wraps, parity ^ 1, parity), [PARITY]),
        )

    def start(self) -> Stmt:
        return seq(*[tirx.BufferStore(self.cursor, 0, [at]) for at in range(3)])

    def drain(self) -> Stmt:
        """The producer waits until every stage has been released."""
        return in_role(LOAD, unrolled("stage", self.stages, lambda _: seq(self.wait_empty(), self.advance())))

    def init(self, producers: Expr, consumers: int) -> Stmt:
        def one(stage: Expr) -> Stmt:
            counts = (self.full, producers), (self.empty, consumers)
            return seq(*[ops.BarrierInit(barrier[stage], count) for barrier, count in counts])

        return in_role(SETUP, unrolled("stage", self.stages, one))
