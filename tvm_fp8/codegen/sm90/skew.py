"""Skews a K loop of two products, so that the work between them runs beside the previous turn's MMAs."""

from typing import Any

from tvm import tirx

from ...ir import Buffer, Load, Stmt, find, like, seq, statements, substitute, when
from ..tiles import marks, ops
from ..tiles.kernel import Kernel, redirect, registers, rewrite_loops, unrolled, with_body
from ..tiles.step import touched, written
from ..tiles.sums import accumulators
from ..tiles.verify import require


def skew_k_loop(kernel: Kernel) -> Kernel:
    """A turn's second product starts behind the next turn's first.

    for k:                                   for k:
      mma(s, q, k); mma_wait(0)                mma(s, q, k); mma(part, p, v)
      most = f(most, terms)             ->     mma_wait(1); most = f(most, terms)
      e = f(s, rate, most); p = f(e)           mma_wait(0); sums = f(sums, shrink_kept, part)
      mma(part, p, v); mma_wait(0)             e = f(s, rate, most); p = f(e)
      sums = f(sums, shrink, part)             shrink_kept = f(shrink)
    """
    added: list[Buffer] = []

    def on_loop(loop: Any) -> Stmt:
        wanted = marks.value(loop, marks.SKEW, 0) and ops.Mma.within(loop)
        return _skewed(loop, added) if wanted else loop

    body = rewrite_loops(kernel.body, marks.STAGES, on_loop)
    return kernel.changed(body, added)


def _skewed(loop: Any, added: list[Buffer]) -> Stmt:
    first, between, operands, second, after = _parts(loop)
    front, k = seq(*first, *between, *operands), loop.loop_var
    # What the end of a turn reads of its start, the next start overwrites.
    late = [x for x in written(seq(*first, *between)) if x in touched(after)]
    kept = {x: registers(x.name + "_kept", int(x.shape[0]), str(x.dtype)) for x in late}
    added += kept.values()
    keep = seq(*[_copy(old, new) for old, new in kept.items()])
    end = redirect(seq(*after), lambda x, indices: (kept[x], indices) if x in kept else None)
    rule = f'with "{marks.SKEW}", nothing before the second product may touch what it or its sequel writes'
    require(touched(front).isdisjoint(written(seq(*second, *after))), (loop,), rule)

    def ahead(*steps: Stmt) -> Stmt:
        return substitute(seq(*steps), {k: k + 1})

    beside = ops.MmaWait.rewrite(seq(*between), lambda wait: ops.MmaWait(wait.in_flight + 1))
    # ptxas would lift the last wait above all that work, but not above a branch, such as a barrier's test.
    fence = [step for step in second if ops.Wait.matches(step)]
    turn = seq(ahead(*first), *second, ahead(beside), *fence, end, ahead(*operands), keep)
    return when(
        loop.extent > 0,
        substitute(front, {k: like(k, 0)}),
        keep,
        with_body(loop, turn, loop.extent - 1),
        substitute(seq(*second, end), {k: like(k, loop.extent - 1)}),
    )


def _parts(loop: Any) -> tuple[list[Stmt], ...]:
    """(the first run of MMAs, what follows it, the making of the second's operands, the second, the rest)"""
    steps = statements(loop.body)
    commits = [at + 1 for at, step in enumerate(steps) if ops.MmaCommit.matches(step)]
    made = {x for x in ops.operands_of(seq(*steps[commits[0] :])) if x.scope() == "local"}
    making = [at for at, step in enumerate(steps) if made.intersection(written(step))]
    rule = f'"{marks.SKEW}" needs two products, of which the second takes an operand made of the first'
    require(len(commits) == 2 and making and making[0] >= commits[0], (loop,), rule)
    # The last use of the first product's sums makes other values, which need the second's registers.
    sums = set(accumulators(steps[: commits[0]]))
    last_use = max(at for at, step in enumerate(steps) if sums & touched(step))
    start, stop = max(min(making[0], last_use), commits[0]), making[-1] + 1
    # A ring's cursor moves on with the half of the turn that waits on that ring.
    cursors = {x.source for wait in ops.Wait.within(steps[:stop]) for x in find(wait.parity, Load)}
    moves = [step for step in steps[commits[1] :] if cursors.intersection(written(step))]
    after = [step for step in steps[commits[1] :] if step not in moves]
    operands = steps[start:stop] + moves
    return steps[: commits[0]], steps[commits[0] : start], operands, steps[stop : commits[1]], after


def _copy(source: Buffer, to: Buffer) -> Stmt:
    return unrolled("v", int(to.shape[0]), lambda v: tirx.BufferStore(to, source[v], [v]))
