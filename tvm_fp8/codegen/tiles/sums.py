"""What the passes for both homes of the sums, registers and tensor memory, do with accumulators."""

from dataclasses import replace

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, find, is_zero
from . import ops
from .kernel import COMPUTE, role_of, unrolled
from .step import touched


def accumulators(steps: list[Stmt]) -> list[Buffer]:
    """Those that the MMAs among the steps write, in order."""
    return list(dict.fromkeys(ops.Mma.of(step).d.source for step in steps if ops.Mma.matches(step)))


def used_by_threads(steps: list[Stmt]) -> set[Buffer]:
    """The accumulators that other steps than MMAs touch, as promotion does."""
    others = [step for step in steps if not ops.Mma.matches(step) and role_of(step) == COMPUTE]
    return touched(others).intersection(accumulators(steps))


def fold_zeroing(before: list[Stmt], steps: list[Stmt], accumulate: Expr) -> tuple[list[Stmt], list[Stmt]]:
    """The first MMA into registers that were just zeroed overwrites them instead, unless `accumulate`."""
    before, steps = list(before), list(steps)
    for piece in accumulators(steps):
        touching = [at for at, step in enumerate(before) if piece in touched(step)]
        stores = find(before[touching[-1]], tirx.BufferStore) if touching else []
        if len(stores) == 1 and stores[0].buffer.same_as(piece) and is_zero(stores[0].value):
            del before[touching[-1]]
            first = next(at for at, step in enumerate(steps) if piece in set(accumulators([step])))
            steps[first] = replace(ops.Mma.of(steps[first]), accumulate=accumulate).stmt()
    return before, steps


def pin(piece: Buffer) -> Stmt:
    return unrolled("v", int(piece.shape[0]), lambda v: ops.Pin(piece[v]))
