"""Lets a matrix that the epilogue reads follow the K tiles through their ring, so that it takes no memory.

Each piece of the matrix is one more turn of the ring, and lands where an operand's K tile would. Pieces are
not multicast, so a block may release one while a neighbour still counts the stage's previous turn. That is
safe: the block could fill the stage only once every reader in the cluster had finished with that turn.
"""

from dataclasses import replace
from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, bits, like, seq, statements, when
from . import marks, ops
from .kernel import COMPUTE, LOAD, WARP, Kernel, in_role, role_of, shared, with_body
from .ring import Ring
from .step import touched, written
from .verify import require


def lend_stages(kernel: Kernel, ring: Ring, arrivals: dict[str, int]) -> Kernel:
    """`arrivals` are those of each producer at a stage's barrier."""
    for matrix in [x for x in kernel.buffers if kernel.storage_of(x).borrows]:
        kernel = _lend(kernel, ring, arrivals, matrix)
    return kernel


def _lend(kernel: Kernel, ring: Ring, arrivals: dict[str, int], matrix: Buffer) -> Kernel:
    pieces, *shape = map(int, matrix.shape)
    in_turn = kernel.home.issuer == COMPUTE and not kernel.ping_pong and not kernel.split_k
    rule = (
        f'"{marks.BORROW}" needs wgmma, more than {pieces} stages, and one product '
        "with neither ping-pong nor split-K; drop it"
    )
    alone = len(ops.Wait.within(kernel.k_loop)) == len(arrivals) + 1
    require(in_turn and alone and pieces < ring.stages, (kernel.k_loop,), rule)
    staged = shared(matrix.name, [ring.stages, *shape], matrix.dtype)

    def stage_of(piece: Expr) -> Expr:
        """Once the cursor has passed them all."""
        behind = ring.stage + like(ring.stage, piece) - pieces
        return tirx.Select(behind < 0, behind + ring.stages, behind)

    def fill(loads: list[ops.LoadTile]) -> list[Stmt]:
        size = sum(x.rows * x.columns for x in loads) * bits(matrix.dtype) // 8
        copies = [replace(x, to=staged[(ring.stage, *x.to.indices[1:])], barrier=ring.filled) for x in loads]
        work: dict[str, list[Any]] = {x: [ops.Arrive(ring.filled)] * (n // WARP) for x, n in arrivals.items()}
        work[LOAD] = [ops.Expect(ring.filled, size), *copies]
        return [in_role(role, ring.wait_empty(), *steps, ring.advance()) for role, steps in work.items()]

    def around(before: list[Stmt], loop: Any, after: list[Stmt]) -> list[Any]:
        (copy,) = (x for x in before + after if role_of(x) == LOAD and matrix in set(written(x)))
        before, after = ([x for x in steps if not x.same_as(copy)] for steps in (before, after))
        loads, analyzer = ops.LoadTile.within(copy), kernel.analyzer()
        numbers = [int(analyzer.simplify(x.to.indices[0])) for x in loads]
        turns = [fill([x for x, n in zip(loads, numbers, strict=True) if n == at]) for at in range(pieces)]
        reading = [at for at, step in enumerate(after) if matrix in touched(step)]
        first, last = reading[0], reading[-1] + 1
        # What threads have read, the copy engine may overwrite only after a fence.
        releases = [ops.Release(ring.empty[stage_of(at)], ring.blocks) for at in range(pieces)]
        after[first:last] = [
            *[seq(ring.wait_full(), ring.advance())] * pieces,
            *after[first:last],
            seq(ops.FenceProxy(), *releases),
        ]
        return [*before, _prefetching(loop, loads), *(x for turn in turns for x in turn), *after]

    kernel = kernel.around_k_loop(around)
    return kernel.moved({matrix: staged}, lambda _, at: [stage_of(at[0]), *at[1:]])


def _prefetching(k_loop: Any, loads: list[ops.LoadTile]) -> Stmt:
    """All blocks want their matrices at once, which would hold up the operands. L2 gets them gradually."""
    early = [
        when(
            k_loop.loop_var == k_loop.extent * at // len(loads),
            ops.PrefetchTile(x.source, x.rows, x.columns, 1, False, 0),
        )
        for at, x in enumerate(loads)
    ]
    return with_body(k_loop, seq(*statements(k_loop.body), in_role(LOAD, *early)))
