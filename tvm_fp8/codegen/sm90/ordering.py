"""Orders wgmma against the threads that own its registers: fences, commits and waits."""

from itertools import groupby
from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Load, Stmt, find, is_zero, rewrite, seq, statements, static
from ...tensor_intrin.asynchronous import SHARED
from ..tiles import marks, ops
from ..tiles.kernel import COMPUTE, Kernel, accesses, role_of, unrolled, with_body


def order_mmas(kernel: Kernel) -> Kernel:
    if kernel.has_tensor_memory:
        return kernel
    (k_loop,) = kernel.loops(marks.STAGES)

    def on_loop(loop: Any) -> Stmt:
        steps = statements(loop.body)
        if not any(step.same_as(k_loop) for step in steps):
            return loop
        at = next(at for at, step in enumerate(steps) if step.same_as(k_loop))
        return with_body(loop, seq(*_ordered(steps[:at], k_loop), *steps[at + 1 :]))

    return kernel.changed(rewrite(kernel.body, tirx.For, on_loop))


def _ordered(before: list[Stmt], loop: Any) -> list[Stmt]:
    steps = statements(loop.body)
    mmas = [step for step in steps if ops.MMA.matches(step)]
    pieces = list(dict.fromkeys(map(accumulator_of, mmas)))
    others = [step for step in steps if not ops.MMA.matches(step)]
    if is_drained(steps):
        return [*before, with_body(loop, seq(*_drained(steps)))]

    # Nothing else touches the accumulators, so one K tile stays in flight while the next is started.
    if static(loop.extent):
        before, mmas = fold_zeroing(before, mmas, loop.loop_var > 0)
    body = seq(*others, ops.MMA_BEGIN(), *mmas, ops.MMA_COMMIT(), ops.MMA_WAIT(1))
    pins = [pin(piece) for piece in pieces]
    return [*before, *pins, with_body(loop, body), tirx.Evaluate(ops.MMA_WAIT(0)), *pins]


def is_drained(steps: list[Stmt]) -> bool:
    """Whether the threads touch an accumulator inside the K loop."""
    pieces = {accumulator_of(step) for step in steps if ops.MMA.matches(step)}
    others = [step for step in steps if not ops.MMA.matches(step) and role_of(step) == COMPUTE]
    return any(buffer in pieces for buffer, _ in accesses(others))


def _drained(steps: list[Stmt]) -> list[Stmt]:
    """Each run of MMAs ends before the next statement begins."""
    done: list[Stmt] = []
    for is_mma, run in groupby(steps, ops.MMA.matches):
        if not is_mma:
            done += run
            continue
        done, mmas = fold_zeroing(done, list(run), False)
        # Loads of scales go behind the MMAs, where nothing waits for them.
        loads = [step for step in done if _only_loads(step)] if not any(map(ops.MMA.matches, done)) else []
        done = [step for step in done if step not in loads]
        pins = [pin(piece) for piece in dict.fromkeys(map(accumulator_of, mmas))]
        done += statements(
            seq(*pins, ops.MMA_BEGIN(), *mmas, ops.MMA_COMMIT(), *loads, ops.MMA_WAIT(0), *pins)
        )
    return done


def fold_zeroing(before: list[Stmt], mmas: list[Stmt], accumulate: Expr) -> tuple[list[Stmt], list[Stmt]]:
    """The first MMA into registers that were just zeroed overwrites them instead."""
    before, mmas = list(before), list(mmas)
    for piece in dict.fromkeys(map(accumulator_of, mmas)):
        touching = [at for at, step in enumerate(before) if any(piece.same_as(b) for b, _ in accesses(step))]
        stores = find(before[touching[-1]], tirx.BufferStore) if touching else []
        if len(stores) == 1 and stores[0].buffer.same_as(piece) and is_zero(stores[0].value):
            del before[touching[-1]]
            first = next(at for at, mma in enumerate(mmas) if accumulator_of(mma).same_as(piece))
            mmas[first] = tirx.Evaluate(ops.MMA(*mmas[first].value.args[:-1], accumulate))
    return before, mmas


def _only_loads(step: Stmt) -> bool:
    stores = find(step, tirx.BufferStore)
    from_shared = all(isinstance(x.value, Load) and x.value.source.scope() == SHARED for x in stores)
    return role_of(step) == COMPUTE and bool(stores) and from_shared


def accumulator_of(mma: Stmt) -> Buffer:
    return ops.target_of(mma.value.args[1]).source


def pin(piece: Buffer) -> Stmt:
    return unrolled("v", int(piece.shape[0]), lambda v: ops.PIN(ops.address(piece, v)))
