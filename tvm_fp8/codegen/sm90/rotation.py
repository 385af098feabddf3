"""Rotates a K loop that promotes, so that it turns round while its MMAs run.

From the end of a warpgroup's MMAs to the start of its next ones, the tensor cores may be idle. After this
pass only the promotion lies there: no branch, no wait for the next stage, and no release of the last.
A loop that decodes an operand turns round likewise, so that its first decode lies under the last MMAs.
"""

from typing import Any

from tvm import tirx

from ...ir import Load, Stmt, find, like, rewrite, seq, statements, static, substitute, uses
from ...tensor_intrin.instruction import Memory
from ..tiles import marks, ops
from ..tiles.kernel import Kernel, rewrite_loops, with_body
from ..tiles.ring import PREVIOUS, STAGE
from ..tiles.step import touched, written
from ..tiles.sums import pin

_FEWEST_STAGES_AHEAD = 4  # decoding ahead holds two stages, which a shorter ring cannot spare


def rotate_k_loop(kernel: Kernel) -> Kernel:
    """The loop now turns round between the start of the MMAs and the wait for them.

    for k:                                 wait(k_full); mma_commit()
      wait(k_full); mma_commit()      ->   for k:
      mma_wait(0); release(k_empty)          wait(k_full); mma_wait(0); sum = f(sum, partial)
      sum = f(sum, partial)                  mma_commit(); release(k_empty)
    """

    def on_loop(loop: Any) -> Stmt:
        if kernel.instruction.a.memory == Memory.REGISTERS:
            return _decoding_ahead(loop)
        return _rotated(loop) if _gains(kernel, loop) else loop

    return kernel.changed(rewrite_loops(kernel.body, marks.STAGES, on_loop))


def _gains(kernel: Kernel, loop: Any) -> bool:
    """As measured. Several warpgroups of one fragment each lose, because they hold a stage for longer.

    So does a loop whose scales depend on the block's rank, which ptxas would read again between the MMAs.
    """
    waits = [wait.in_flight for wait in ops.MmaWait.within(loop)]
    drains = 0 if any(waits) or len(ops.Wait.within(loop)) > 1 else len(waits)
    # Where unrolling leaves no loop, ptxas may serialise the rotated MMAs.
    if not drains or (static(loop.extent) or 0) <= 2 * marks.value(loop, marks.UNROLL):
        return False
    return kernel.warpgroups == 1 or (drains > 1 and not uses(loop, kernel.rank))


def _rotated(loop: Any) -> Stmt:
    """`for k: start(k); finish(k)` becomes `start(0); for k: (finish(k); start(k + 1)); finish(last)`."""
    k, last = loop.loop_var, int(loop.extent) - 1
    wait, start, finish, advance = _parts(loop)
    commit = next(at for at, step in enumerate(start) if ops.MmaCommit.matches(step))
    releases = [*filter(ops.Release.matches, finish)]
    restart = substitute(seq(*start[: commit + 1], *releases, *start[commit + 1 :]), {k: k + 1})
    return seq(
        wait,
        substitute(seq(*start), {k: like(k, 0)}),
        with_body(loop, seq(*advance, wait, *[x for x in finish if x not in releases], restart), last),
        *advance,
        substitute(seq(*finish), {k: like(k, last)}),
    )


def _decoding_ahead(loop: Any) -> Stmt:
    """`for k: decode(k); start(k); finish(k)` becomes `for k: start(k); decode(k + 1); finish(k)`."""
    if not ops.Mma.within(loop) or len(ops.Wait.within(loop)) != 1:
        return loop
    is_short = (static(loop.extent) or 0) <= 2 * marks.value(loop, marks.UNROLL)
    if is_short or marks.value(loop, marks.STAGES) < _FEWEST_STAGES_AHEAD:
        return loop
    k, last = loop.loop_var, int(loop.extent) - 1
    wait, start, finish, advance = _parts(loop)
    first = next(at for at, step in enumerate(start) if ops.Pin.within(step) or ops.MmaBegin.matches(step))
    decode, start = start[:first], start[first:]
    made = set(written(decode))
    reader = max(at for at, step in enumerate(start) if made & ops.operands_of(step))
    later = sum(map(ops.MmaCommit.matches, start[reader:])) - 1  # the groups that can stay in flight
    if not later or made & touched(finish):
        return loop
    pins = [pin(x) for x in written(decode) if x in ops.operands_of(seq(*start))]  # or the decode would sink
    ahead = substitute(seq(ops.MmaWait(later), *decode, *pins), {k: k + 1})
    fence = wait  # ptxas would lift the last wait above the decode, but not above a branch
    return seq(
        wait,
        substitute(seq(*decode), {k: like(k, 0)}),
        with_body(loop, seq(*start, *advance, wait, ahead, fence, *finish), last),
        substitute(seq(*start, *advance, *finish), {k: like(k, last)}),
    )


def _parts(loop: Any) -> tuple[Stmt, list[Stmt], list[Stmt], list[Stmt]]:
    """(the wait for a stage, the steps before the last wait for MMAs, the rest, the ring's advance)

    The rest is rewritten to follow the advance.
    """
    steps = statements(loop.body)
    (wait,) = filter(ops.Wait.matches, steps)
    (cursor,) = {load.source for load in find(ops.Wait.of(wait).parity, Load)}
    advance = [x for x in steps if isinstance(x, tirx.BufferStore) and x.buffer.same_as(cursor)]
    steps = [x for x in steps if x not in (wait, *advance)]
    drain = max(at for at, step in enumerate(steps) if ops.MmaWait.matches(step))

    def one_back(load: Any) -> Any:
        return cursor[PREVIOUS] if load.source.same_as(cursor) and int(load.indices[0]) == STAGE else load

    return wait, steps[:drain], [rewrite(x, Load, one_back) for x in steps[drain:]], advance
