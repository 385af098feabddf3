"""Moves tcgen05's accumulators to tensor memory, and its MMAs to a thread of their own.

Tensor memory is a ring of slots. The issuing thread fills a slot while the warps that compute read an
earlier one into their registers, so from there on a fragment is what it is on Hopper.
"""

from dataclasses import replace
from itertools import groupby

from ...errors import Error
from ...ir import Buffer, Expr, Stmt, ceil_div, seq, statements, static, when
from ...tensor_intrin.tcgen05 import TENSOR_MEMORY_COLUMNS
from ..tiles import ops
from ..tiles.kernel import ISSUE, SETUP, Kernel, in_role, shared, with_body
from ..tiles.ring import Ring
from ..tiles.sums import accumulators, fold_zeroing, pin, used_by_threads
from .ops import AfterSync, Allocate, BeforeSync, CopyScales, ReadSums, ReleaseSums, WaitForSums

_SLOTS_A_TILE = 2  # the epilogue reads one while the next tile fills the other
_SLOTS_A_K_TILE = 4
_FEWEST_COLUMNS = 32  # an allocation is a power of two, from this


def use_tensor_memory(kernel: Kernel) -> Kernel:
    """Where the threads promote, a slot holds one K tile's sums instead of a whole tile's.

    sum = 0                        issue:; wait(sums_empty)
    for k:; mma(sum, a, b)    ->   for k:; issue:; mma(a, b)
    store_panel(words, out)        issue:; commit(sums_full)
                                   wait(sums_full); read_sums(sum); release_sums(sums_empty)
                                   store_panel(words, out)
    """
    return _Planner(kernel).run()


class _Planner:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.width = kernel, kernel.instruction.shape.n
        self.k_loop = kernel.k_loop
        self.steps = statements(self.k_loop.body)
        self.drained = bool(used_by_threads(self.steps))
        runs = [list(run) for is_mma, run in groupby(self.steps, _is_issued) if is_mma]
        runs = runs if self.drained else [self.steps]
        self.slot_columns = self.width * max(len(accumulators(run)) for run in runs)
        # Scales come first, and are overwritten in place: their copies and the MMAs run in order.
        scales = sum(step.columns for step in CopyScales.within(self.k_loop))
        self.first = ceil_div(scales, _FEWEST_COLUMNS) * _FEWEST_COLUMNS
        room = (TENSOR_MEMORY_COLUMNS - self.first) // self.slot_columns
        if not room:
            raise Error(
                f"loop {self.k_loop.loop_var.name}: its accumulators need {self.first + self.slot_columns} "
                f"columns of tensor memory, and there are {TENSOR_MEMORY_COLUMNS}: use a smaller tile"
            )
        self.ring = Ring("sums", min(room, _SLOTS_A_K_TILE if self.drained else _SLOTS_A_TILE), 1)

    def run(self) -> Kernel:
        kernel, ring = self.kernel, self.ring

        def around(before: list[Stmt], _: Stmt, after: list[Stmt]) -> list[Stmt]:
            return [*(self.each_k_tile(before) if self.drained else self.each_tile(before)), *after]

        used = self.first + ring.stages * self.slot_columns
        home = shared("tensor_memory", [1], "uint32")
        body = seq(
            in_role(SETUP, Allocate(home[0], max(1 << (used - 1).bit_length(), _FEWEST_COLUMNS))),
            ring.init(1, kernel.warpgroups * kernel.warps * kernel.instruction.blocks),
            ring.start(),
            in_role(ISSUE, ring.start()),
            kernel.around_k_loop(around).body,
        )
        return kernel.changed(body, [home, *ring.buffers])

    def each_tile(self, before: list[Stmt]) -> list[Stmt]:
        """The whole sum stays in tensor memory. If there may be no K tile, the registers keep their zeros."""
        loop, issued = self.k_loop, [step for step in self.steps if _is_issued(step)]
        unzeroed, issued = self.overwriting(before, issued, loop.loop_var > 0)
        runs = None if static(loop.extent) else loop.extent > 0
        others = [step for step in self.steps if not _is_issued(step)]
        return [
            *(unzeroed if runs is None else before),
            in_role(ISSUE, when(runs, *self.acquire())),
            with_body(loop, seq(*others, in_role(ISSUE, *self.placed(issued)))),
            in_role(ISSUE, when(runs, *self.publish())),
            when(runs, *self.read(accumulators(issued))),
        ]

    def each_k_tile(self, before: list[Stmt]) -> list[Stmt]:
        """Each run of MMAs has a slot of its own."""
        done: list[Stmt] = []
        for is_mma, run in groupby(self.steps, _is_issued):
            if not is_mma:
                done += run
                continue
            done, issued = self.overwriting(done, list(run), False)
            done.append(in_role(ISSUE, *self.acquire(), *self.placed(issued), *self.publish()))
            done += self.read(accumulators(issued))
        return [*before, with_body(self.k_loop, seq(*done))]

    def overwriting(
        self, before: list[Stmt], issued: list[Stmt], accumulate: Expr
    ) -> tuple[list[Stmt], list[Stmt]]:
        copies = [step for step in issued if not ops.Mma.matches(step)]
        unzeroed, mmas = fold_zeroing(before, [x for x in issued if ops.Mma.matches(x)], accumulate)
        if len(before) - len(unzeroed) < len(accumulators(mmas)):
            raise Error(
                f"cannot lower loop {self.k_loop.loop_var.name}: sums in tensor memory start from zero; "
                "add their first value in the epilogue"
            )
        return unzeroed, [*copies, *mmas]

    def column(self, piece: int) -> Expr:
        return self.first + self.ring.stage * self.slot_columns + piece * self.width

    def placed(self, issued: list[Stmt]) -> list[Expr]:
        pieces = accumulators(issued)

        def place(mma: ops.Mma) -> ops.Mma:
            at = next(at for at, piece in enumerate(pieces) if piece.same_as(mma.d.source))
            return replace(mma, d=None, column=self.column(at))

        return [AfterSync(), *[ops.Mma.rewrite(step, place) for step in issued]]

    def acquire(self) -> list[Expr]:
        return [self.ring.wait_empty()]

    def publish(self) -> list[Expr]:
        return [ops.Commit(self.ring.filled, self.kernel.instruction.blocks), self.ring.advance()]

    def read(self, pieces: list[Buffer]) -> list[Stmt]:
        ring = self.ring
        return statements(
            seq(
                ring.wait_full(),
                AfterSync(),
                *[ReadSums(piece[0], self.column(at)) for at, piece in enumerate(pieces)],
                WaitForSums(),
                *map(pin, pieces),
                BeforeSync(),
                ReleaseSums(ring.empty[ring.stage]),
                ring.advance(),
            )
        )


def _is_issued(step: Stmt) -> bool:
    return any(op.matches(step) for op in (ops.Mma, CopyScales, ops.FenceProxy))
