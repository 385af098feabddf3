"""Pipelines the copies of a loop through a ring of stages in shared memory.

Each stage has a `full` barrier, which the copies complete, and an `empty` one, at which its readers arrive.
Every role walks the ring with a cursor of its own.
"""

from math import prod
from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, bits, ceil_div, find, itemsize, rewrite, seq, statements, when
from . import marks, ops
from .copies import TMA_DESTINATION_ALIGNMENT
from .kernel import (
    COMPUTE,
    FETCH,
    ISSUE,
    LOAD,
    SETUP,
    WARP,
    Kernel,
    accesses,
    calls,
    in_role,
    redirect,
    registers,
    rewrite_calls,
    role_of,
    shared,
    unrolled,
    with_body,
)

STAGE, PARITY, PREVIOUS = range(3)  # the cursor


def pipeline_stages(kernel: Kernel) -> Kernel:
    (k_loop,), (*_, tile_loop) = kernel.loops(marks.STAGES), kernel.loops(marks.TILE)
    for name, reader in (("operands", ISSUE), ("k", COMPUTE)):
        kernel = _pipeline(kernel, k_loop.loop_var, name, marks.value(k_loop, marks.STAGES), reader)
    # What only the epilogue reads has a whole K loop to arrive. What that loop reads is fetched a tile ahead.
    fetched = {
        x.buffer for s in statements(tile_loop.body) if role_of(s) == FETCH for x in find(s, tirx.BufferStore)
    }
    ahead = any(buffer in fetched for buffer, _ in accesses(k_loop))
    ahead |= kernel.has_tensor_memory  # its K loop runs beside the previous tile's epilogue
    return _pipeline(kernel, tile_loop.loop_var, "tile", (1 + ahead) * (1 + kernel.ping_pong), COMPUTE)


class Ring:
    def __init__(self, name: str, stages: int, blocks: int) -> None:
        self.stages, self.blocks = stages, blocks
        self.full, self.empty = (shared(f"{name}_{kind}", [stages], "uint64") for kind in ("full", "empty"))
        self.cursor = registers(f"{name}_cursor", 3, "int32")

    @property
    def stage(self) -> Expr:
        return self.cursor[STAGE]

    @property
    def filled(self) -> Expr:
        return ops.address(self.full, self.cursor[STAGE])

    def wait_empty(self) -> Expr:
        return ops.WAIT(ops.address(self.empty, self.cursor[STAGE]), self.cursor[PARITY] ^ 1)

    def wait_full(self) -> Expr:
        return ops.WAIT(self.filled, self.cursor[PARITY])

    def release(self, which: int) -> Expr:
        return ops.RELEASE(ops.address(self.empty, self.cursor[which]), self.blocks)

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

    def init(self, producers: int, consumers: int) -> Stmt:
        def one(stage: Expr) -> Stmt:
            counts = (self.full, producers), (self.empty, consumers)
            return seq(*[ops.BARRIER_INIT(ops.address(barrier, stage), n) for barrier, n in counts])

        return in_role(SETUP, unrolled("stage", self.stages, one))


def _pipeline(kernel: Kernel, var: Any, name: str, stages: int, reader: str) -> Kernel:
    """Gives a ring to those of the loop's copies that this role reads."""
    (loop,) = find(kernel.body, tirx.For, lambda x: x.loop_var.same_as(var))
    steps = statements(loop.body)
    read = {buffer for buffer, _ in accesses([s for s in steps if role_of(s) == reader])}
    copies = [s for s in steps if role_of(s) in (LOAD, FETCH) and read.intersection(_filled(s))]
    loads, fetches = (seq(*[s.body for s in copies if role_of(s) == role]) for role in (LOAD, FETCH))
    tiles, words = calls(loads, ops.LOAD_TILE), calls(fetches, ops.COPY_WORD)
    stores = find(fetches, tirx.BufferStore)
    filled = _filled(seq(loads, fetches))
    if not filled:
        return kernel
    ring = Ring(name, stages, max((int(call.args[4]) for call in tiles), default=1))
    sharers = kernel.issued_for if reader == ISSUE else 1  # the blocks whose copies one barrier counts

    producers, arrivals = [], 0
    if tiles:
        expect = when(
            kernel.rank == 0 if sharers > 1 else None,
            ops.EXPECT(ring.filled, sharers * sum(map(_transferred, tiles))),
        )
        loads = rewrite_calls(loads, ops.LOAD_TILE, lambda *args: ops.LOAD_TILE(*args[:-1], ring.filled))
        # Threads read scales, and the copy engine overwrites them.
        by_threads = kernel.has_tensor_memory or any(int(call.args[2]) == 1 for call in tiles)
        fence = [ops.FENCE_PROXY()] if reader == COMPUTE and by_threads else []
        producers.append(in_role(LOAD, ring.wait_empty(), *fence, expect, loads, ring.advance()))
        arrivals += 1
    if signals := [
        op(ring.filled) for op, used in ((ops.ARRIVE, stores), (ops.ARRIVE_COPIED, words)) if used
    ]:
        producers.append(in_role(FETCH, ring.wait_empty(), fetches, *signals, ring.advance()))
        arrivals += WARP * len(signals)
    others = [s for s in steps if not any(s.same_as(copy) for copy in copies)]
    if reader == ISSUE:
        readers, after, ends = _issue(ring, others, sharers)
        start, consumers = in_role(ISSUE, ring.start()), ring.blocks
    else:
        readers, after = _read(ring, loop, others, set(filled))
        warps = kernel.warps if kernel.ping_pong else kernel.warpgroups * kernel.warps
        start, consumers, ends = ring.start(), warps * ring.blocks, []

    def on_loop(x: Any) -> Stmt:
        parts = statements(x.body)
        at = next((at for at, part in enumerate(parts) if part.same_as(loop)), None)
        if at is None:
            return x
        # A tile that stays in flight is released after the wait that follows the loop.
        parts[at : at + 1 + len(after)] = [pipelined, *parts[at + 1 : at + 1 + len(after)], *after]
        return with_body(x, seq(*parts))

    pipelined = with_body(loop, seq(*producers, *readers))
    staged = {buffer: _staged(buffer, stages) for buffer in filled}
    body = redirect(
        rewrite(kernel.body, tirx.For, on_loop),
        lambda buffer, indices: (
            (staged[buffer], [ring.cursor[STAGE], *indices]) if buffer in staged else None
        ),
    )
    starts = [start, *[in_role(role_of(x), ring.start()) for x in producers]]
    body = seq(ring.init(arrivals, consumers), *starts, body, *ends)
    return kernel.changed(body, [*staged.values(), ring.full, ring.empty, ring.cursor])


def _filled(copies: Stmt) -> list[Buffer]:
    started = calls(copies, ops.LOAD_TILE) + calls(copies, ops.COPY_WORD)
    stored = find(copies, tirx.BufferStore, lambda s: s.buffer.scope() != "local")
    return [ops.target_of(call.args[0]).source for call in started] + [s.buffer for s in stored]


def _transferred(load: Any) -> int:
    """Bytes as they lie in global memory: the padding of FP6 and FP4 does not count."""
    return int(load.args[2]) * int(load.args[3]) * bits(ops.target_of(load.args[1]).source.dtype) // 8


def _issue(ring: Ring, steps: list[Stmt], sharers: int) -> tuple[list[Stmt], list[Expr], list[Stmt]]:
    """The MMAs release their stage themselves. Returns what `_read` does, and what must end the kernel."""
    issuing = [at for at, step in enumerate(steps) if role_of(step) == ISSUE]
    first, last, blocks = issuing[0], issuing[-1] + 1, max(ring.blocks, sharers)
    release = in_role(ISSUE, ops.COMMIT(ops.address(ring.empty, ring.stage), blocks), ring.advance())
    # No thread sees another block's arrivals land but by waiting for them, and a block must outlive them.
    drain = in_role(LOAD, unrolled("stage", ring.stages, lambda _: seq(ring.wait_empty(), ring.advance())))
    body = [*steps[:first], in_role(ISSUE, ring.wait_full()), *steps[first:last], release, *steps[last:]]
    return body, [], ([drain] if blocks > 1 else [])


def _read(ring: Ring, loop: Any, steps: list[Stmt], filled: set[Buffer]) -> tuple[list[Stmt], list[Expr]]:
    """Waits before the first read and releases after the last. Also returns what must follow the loop."""
    reading = [at for at, step in enumerate(steps) if any(buffer in filled for buffer, _ in accesses(step))]
    first, last = reading[0], reading[-1]
    if ops.MMA.matches(steps[first]):  # ptxas wants no branch between wgmma and its fence
        first = max(at for at in range(first) if ops.MMA_BEGIN.matches(steps[at]))
    release, after = seq(ring.release(STAGE)), []
    if mmas := [at for at in reading if ops.MMA.matches(steps[at])]:  # they read until they are waited for
        wait = next(at for at in range(mmas[-1], len(steps)) if ops.MMA_WAIT.matches(steps[at]))
        last = max(last, wait)
        if int(steps[wait].value.args[0]):
            release = when(loop.loop_var > 0, ring.release(PREVIOUS))
            after = [when(loop.extent > 0, ring.release(PREVIOUS))]
    return [
        *steps[:first],
        seq(ring.wait_full()),
        *steps[first : last + 1],
        release,
        *steps[last + 1 :],
        ring.advance(),
    ], after


def _staged(buffer: Buffer, stages: int) -> Buffer:
    """A tensor copy can write to the start of any stage."""
    *outer, row = map(int, buffer.shape)
    unit = TMA_DESTINATION_ALIGNMENT // itemsize(buffer.dtype)
    return shared(
        buffer.name, [stages, *outer, row if prod(outer) > 1 else ceil_div(row, unit) * unit], buffer.dtype
    )
