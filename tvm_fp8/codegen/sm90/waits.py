"""Orders wgmma against the threads that own its registers: fences, commits and waits."""

from itertools import groupby

from tvm import tirx

from ...ir import Buffer, Expr, Load, Stmt, dtype_of, find, rewrite, seq, statements, static
from ...tensor_intrin.asynchronous import SHARED
from ..tiles import ops
from ..tiles.kernel import COMPUTE, Kernel, role_of, with_body
from ..tiles.step import touched, written
from ..tiles.sums import accumulators, fold_zeroing, pin, used_by_threads


def place_waits(kernel: Kernel) -> Kernel:
    """Waits for each group of MMAs just before the first use of what it writes, or change of what it reads.

    What the K loop never reads stays in flight into the next K tile, and is waited for after the loop.

        partial = 0                  mma_begin(); mma(partial, a, b); mma_commit()
        mma(partial, a, b)      ->   mma_wait(0)
        sum = f(sum, partial)        sum = f(sum, partial)
    """

    def around(before: list[Stmt], loop: Stmt, after: list[Stmt]) -> list[Stmt]:
        steps = statements(loop.body)
        used = used_by_threads(steps)
        carried = [piece for piece in accumulators(steps) if piece not in used]
        if not used and static(loop.extent):
            before, steps = fold_zeroing(before, steps, loop.loop_var > 0)
        body, flying = _ordered(_operands_first(steps), used)
        # This K tile's MMAs stay in flight while the next one's are started.
        waits = ([ops.MmaWait(flying)], [ops.MmaWait(0).stmt()]) if flying else ([], [])
        loop, pins = with_body(loop, seq(*body, *waits[0])), [*map(pin, carried)]
        return [*before, *pins, loop, *waits[1], *pins, *(_rounded_from_copies(x, carried) for x in after)]

    return kernel.around_k_loop(around)


def _operands_first(steps: list[Stmt]) -> list[Stmt]:
    """Between two runs of MMAs, what needs neither their sums nor anything that does goes first."""
    done: list[Stmt] = []
    for is_mma, run in groupby(steps, ops.Mma.matches):
        late, waiting = [], set(accumulators(done))
        for step in run:
            if is_mma or waiting.isdisjoint(touched(step)):
                done.append(step)
            else:
                late.append(step)
                waiting |= {buffer for buffer in touched(step) if buffer.scope() == "local"}
        done += late
    return done


def _ordered(steps: list[Stmt], used: set[Buffer]) -> tuple[list[Stmt], int]:
    """The steps of a K tile with their waits, and how many groups of MMAs are in flight at its end."""
    done: list[Stmt] = []
    flying: list[list[Buffer]] = []  # for each group, oldest first: its registers that the threads use

    def wait_for(buffers: set[Buffer]) -> None:
        ended = max((at + 1 for at, group in enumerate(flying) if buffers.intersection(group)), default=0)
        if ended:
            pieces = dict.fromkeys(piece for group in flying[:ended] for piece in group if piece in used)
            del flying[:ended]
            done.extend([ops.MmaWait(len(flying)).stmt(), *map(pin, pieces)])

    for is_mma, run in groupby(steps, ops.Mma.matches):
        if not is_mma:
            for step in run:
                wait_for(touched(step))
                done.append(step)
            continue
        done[:], mmas = fold_zeroing(done, list(run), False)
        # Loads of scales go behind the first MMAs, where nothing waits for them.
        loads = [] if any(map(ops.Mma.matches, done)) else [*filter(_only_loads, done)]
        needed = touched([step for step in done if step not in loads])
        loads = [step for step in loads if needed.isdisjoint(written(step))]
        done[:] = [step for step in done if step not in loads]
        operands = [x.rows.source for x in map(ops.Mma.of, mmas) if x.rows.source.scope() != SHARED]
        flying.append([*(piece for piece in accumulators(mmas) if piece in used), *operands])
        done.extend(statements(seq(*map(pin, flying[-1]), ops.MmaBegin(), *mmas, ops.MmaCommit(), *loads)))
    # The next K tile touches them. Its wait could come later, but with a branch between two groups of MMAs
    # that read registers, ptxas would then serialize them all (C7513).
    wait_for({piece for group in flying for piece in group})
    return done, len(flying)


def _rounded_from_copies(step: Stmt, sums: list[Buffer]) -> Stmt:
    """ptxas serializes the MMAs (C7514) if an accumulator is rounded to a float16 that is used again."""

    def from_copy(cast: tirx.Cast) -> Expr:
        value = cast.value
        is_sum = isinstance(value, Load) and value.source in set(sums)
        if not is_sum or (dtype_of(value), dtype_of(cast)) != ("float32", "float16"):
            return cast
        return tirx.Cast("float16", tirx.call_pure_extern("float32", "__fmul_rn", value, 1.0))

    return rewrite(step, tirx.Cast, from_copy)


def _only_loads(step: Stmt) -> bool:
    stores = find(step, tirx.BufferStore)
    from_shared = all(isinstance(x.value, Load) and x.value.source.scope() == SHARED for x in stores)
    return role_of(step) == COMPUTE and bool(stores) and from_shared
