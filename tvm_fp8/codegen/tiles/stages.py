"""Pipelines each group of a loop's copies through a ring of stages in shared memory."""

from dataclasses import replace
from math import prod
from typing import Any

from tvm import tirx

from ...ir import Buffer, Expr, Stmt, bits, cast, ceil_div, find, itemsize, rewrite, seq, statements, when
from . import budget, marks, ops
from .borrowing import lend_stages
from .copies import TMA_DESTINATION_ALIGNMENT
from .kernel import COMPUTE, FETCH, PRODUCERS, RELAY, WARP, Kernel, in_role, role_of, shared, with_body
from .ring import PREVIOUS, STAGE, Ring
from .step import touched, written


def pipeline_stages(kernel: Kernel) -> Kernel:
    """Readers wait for a stage before their first read, and release it once their last has ended.

    a: [128, 128], swizzle 128        a: [4, 128, 128], swizzle 128
    load:; load_tile(a)          ->   load:; wait(k_empty); expect(k_full); load_tile(a, k_full)
    mma(sum, a, b)                    wait(k_full); mma(sum, a, b)
    mma_wait(1)                       mma_wait(1); release(k_empty)
    """
    k_loop, tile_loop = kernel.k_loop, kernel.loops(marks.TILE)[-1]
    borrowed = {buffer for buffer, x in kernel.storage.items() if x.borrows}
    for name, reader, buffers in _groups(k_loop):  # each one's copies go before those of the one before
        kernel = _pipeline(kernel, k_loop.loop_var, name, marks.value(k_loop, marks.STAGES), reader, buffers)
    copies = [step for step in statements(tile_loop.body) if role_of(step) in PRODUCERS]
    copies = [step for step in copies if borrowed.isdisjoint(written(step))]
    for role in dict.fromkeys(map(role_of, copies)):
        buffers = _filled([step for step in copies if role_of(step) == role])
        in_k_loop = not touched(k_loop).isdisjoint(buffers)
        stages = budget.tile_stages(kernel.instruction, kernel.ping_pong, in_k_loop)
        kernel = _pipeline(kernel, tile_loop.loop_var, "tile", stages, COMPUTE, buffers)
    return kernel


def _groups(k_loop: Any) -> list[tuple[str, str, list[Buffer]]]:
    """(a name, the role that reads, the buffers). Operands that one run of MMAs needs first stay together."""
    steps, runs = statements(k_loop.body), 0
    groups: dict[tuple[str, int], list[Buffer]] = {}
    left = _filled([step for step in steps if role_of(step) in PRODUCERS])
    for step in (step for step in steps if role_of(step) not in PRODUCERS):
        read = touched(step)
        for buffer in (x for x in left if x in read):
            groups.setdefault((role_of(step), runs if ops.Mma.matches(step) else 0), []).append(buffer)
        left = [x for x in left if x not in read]
        runs += ops.MmaCommit.matches(step)
    named = [
        ("k" if role == COMPUTE else "operands", role, found) for (role, _), found in [*groups.items()][::-1]
    ]
    return sorted(named, key=lambda group: group[1] == COMPUTE)


def _pipeline(kernel: Kernel, var: Any, name: str, stages: int, reader: str, filled: list[Buffer]) -> Kernel:
    """Gives a ring to those of the loop's copies that fill these buffers."""
    (loop,) = find(kernel.body, tirx.For, lambda x: x.loop_var.same_as(var))
    binds = [s for s in statements(loop.body) if isinstance(s, tirx.Bind)]  # which copies may use
    steps = [s for s in statements(loop.body) if not isinstance(s, tirx.Bind)]
    copies = [s for s in steps if role_of(s) in PRODUCERS and set(filled).intersection(written(s))]
    others = [s for s in steps if not any(s.same_as(copy) for copy in copies)]
    ring = Ring(name, stages, max((load.blocks for load in ops.LoadTile.within(copies)), default=1))
    producers, counts = [], {}
    for role in (x for x in PRODUCERS if x in map(role_of, copies)):
        body, counts[role] = _produce(
            kernel, ring, seq(*[s.body for s in copies if role_of(s) == role]), reader
        )
        producers.append(in_role(role, ring.wait_empty(), body, ring.advance()))
    arrivals = sum(counts.values())
    if reader != COMPUTE and kernel.instruction.blocks > 1 and FETCH in map(role_of, copies):
        # A warp's copies can complete only a barrier of their own block, and tensor copies count elsewhere.
        relay = ring.wait_full(), ops.FenceProxy(), ops.ArriveAtIssuer(ring.filled), ring.advance()
        producers.append(in_role(RELAY, *relay))
        arrivals = tirx.Select(kernel.rank == 0, arrivals + 1, arrivals - 1)
    ends: list[Stmt]
    if reader == COMPUTE:
        readers, after = _read(ring, loop, others, set(filled))
        warps = kernel.warps if kernel.ping_pong else kernel.warpgroups * kernel.warps
        start, consumers, ends = ring.start(), warps * ring.blocks, []
    else:
        readers, ends = _issue(ring, others, reader, kernel.instruction.blocks)
        start, consumers, after = in_role(reader, ring.start()), ring.blocks, []

    def on_loop(x: Any) -> Stmt:
        parts = statements(x.body)
        at = next((at for at, part in enumerate(parts) if part.same_as(loop)), None)
        if at is None:
            return x
        # A tile that stays in flight is released after the wait that follows the loop.
        parts[at : at + 1 + len(after)] = [pipelined, *parts[at + 1 : at + 1 + len(after)], *after]
        return with_body(x, seq(*parts))

    pipelined = with_body(loop, seq(*binds, *producers, *readers))
    starts = [start, *[in_role(role_of(x), ring.start()) for x in producers]]
    body = seq(ring.init(arrivals, consumers), *starts, rewrite(kernel.body, tirx.For, on_loop), *ends)
    staged = {buffer: _staged(buffer, stages) for buffer in _filled(copies)}
    kernel = replace(kernel, body=body).moved(staged, lambda _, indices: [ring.stage, *indices])
    kernel = kernel.changed(kernel.body, ring.buffers)
    return lend_stages(kernel, ring, counts) if marks.has(loop, marks.STAGES) else kernel


def _produce(kernel: Kernel, ring: Ring, copies: Stmt, reader: str) -> tuple[Stmt, int]:
    """One role's copies, with what completes the stage's barrier. Also returns how often it arrives."""
    if tiles := ops.LoadTile.within(copies):
        sharers = 1 if reader == COMPUTE else kernel.instruction.blocks  # whose copies one barrier counts
        expect = ops.Expect(ring.filled, sharers * sum(map(_transferred, tiles)))
        loads = ops.LoadTile.rewrite(copies, lambda load: replace(load, barrier=ring.filled))
        # What threads have read, the copy engine may overwrite only after a fence.
        by_threads = kernel.is_synchronous or not ops.operands_of(kernel.body).issuperset(written(copies))
        fence = [ops.FenceProxy()] if by_threads else []
        return seq(*fence, when(kernel.rank == 0 if sharers > 1 else None, expect), loads), 1
    kinds = (ops.Arrive, find(copies, tirx.BufferStore)), (ops.ArriveCopied, ops.CopyWord.within(copies))
    signals = [signal(ring.filled) for signal, used in kinds if used]
    return seq(copies, *signals), WARP * len(signals)


def _filled(copies: list[Stmt]) -> list[Buffer]:
    return [buffer for buffer in written(copies) if buffer.scope() != "local"]


def _transferred(load: ops.LoadTile) -> Expr:
    """Bytes as they lie in global memory: the padding of FP6 and FP4 does not count."""
    tensor, rows = load.source.source, load.rows
    if load.clipped:
        rows = tirx.max(tirx.min(cast("int32", tensor.shape[-2] - load.source.indices[-2]), rows), 0)
        if load.blocks > 1:  # and a row for each empty share
            rows += (load.rows - rows) // (load.rows // load.blocks)
    return rows * (load.columns * bits(tensor.dtype) // 8)


def _issue(ring: Ring, steps: list[Stmt], issuer: str, sharers: int) -> tuple[list[Stmt], list[Stmt]]:
    """The MMAs release their stage themselves. Also returns what must end the kernel."""
    issuing = [at for at, step in enumerate(steps) if role_of(step) == issuer]
    first, last, blocks = issuing[0], issuing[-1] + 1, max(ring.blocks, sharers)
    release = in_role(issuer, ops.Commit(ring.empty[ring.stage], blocks), ring.advance())
    body = [*steps[:first], in_role(issuer, ring.wait_full()), *steps[first:last], release, *steps[last:]]
    # No thread sees another block's arrivals land but by waiting for them, and a block must outlive them.
    return body, [ring.drain()] if blocks > 1 else []


def _read(ring: Ring, loop: Any, steps: list[Stmt], filled: set[Buffer]) -> tuple[list[Any], list[Stmt]]:
    """Waits before the first read and releases after the last. Also returns what must follow the loop."""
    reading = [at for at, step in enumerate(steps) if not filled.isdisjoint(touched(step))]
    first, last = reading[0], reading[-1]
    if ops.Mma.matches(steps[first]):  # ptxas wants no branch between wgmma and its fence
        first = max(at for at in range(first) if ops.MmaBegin.matches(steps[at]))
    if ops.Mma.within(steps[last]) and any(map(ops.MmaWait.matches, steps[last + 1 : last + 2])):
        last += marks.has(steps[last], marks.STAGES) and not filled.isdisjoint(ops.operands_of(steps[last]))
    release, after = seq(ring.release(STAGE)), []
    if mmas := [at for at in reading if ops.Mma.matches(steps[at])]:  # they read until they are waited for
        ended = _end_of(steps, mmas[-1])
        last = len(steps) - 1 if ended is None else max(last, ended)
        if ended is None:
            release = when(loop.loop_var > 0, ring.release(PREVIOUS))
            after = [when(loop.extent > 0, ring.release(PREVIOUS))]
    inside = [ring.wait_full(), *steps[first : last + 1], release]
    return [*steps[:first], *inside, *steps[last + 1 :], ring.advance()], after


def _end_of(steps: list[Stmt], mma: int) -> int | None:
    """The position of the wait by which that MMA has ended; None if it is in flight until the next turn."""
    groups = 0
    for at in range(mma, len(steps)):
        groups += ops.MmaCommit.matches(steps[at])
        if ops.MmaWait.matches(steps[at]) and ops.MmaWait.of(steps[at]).in_flight < groups:
            return at
    return None


def _staged(buffer: Buffer, stages: int) -> Buffer:
    """A tensor copy can write to the start of any stage."""
    *outer, row = map(int, buffer.shape)
    unit = TMA_DESTINATION_ALIGNMENT // itemsize(buffer.dtype)
    row = row if prod(outer) > 1 else ceil_div(row, unit) * unit
    return shared(buffer.name, [stages, *outer, row], buffer.dtype)
