"""Pipelines a loop's copies from global to shared memory through a ring of stages."""

from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from ... import ir
from ...hardware.formats import SUB_BYTE
from ...ir import Buffer, Expr, Stmt
from ...legalize.values import REINTERPRET, reinterpret, vector
from ...tensor_intrin.ops import MMA_SYNC
from ...tensor_intrin.synchronous import BLOCK_COPY, RING
from . import nvidia
from .kernel import (
    WORD,
    Kernel,
    Nest,
    Place,
    annotated,
    barrier,
    is_shared,
    loop,
    map_children,
    new_buffer,
    refusal,
    width,
)
from .verify import collectives, shared_operands

PIECES = (16, 8, 4)  # the bytes that one thread can move at once


@dataclass
class Copy:
    """A thread's share of a copy. It may compute between `start` and `finish`."""

    start: Stmt
    finish: Stmt = field(default_factory=ir.seq)
    registers: tuple[Buffer, ...] = ()


def pipeline_copies(kernel: Kernel) -> Stmt:
    """Gives each copy's buffer an axis of stages, and starts the copy that many iterations, less one, ahead.

        for k_0 in T.serial(4, annotations={"fp8.ring": 3}):
            for ax0 in T.serial(16, annotations={"fp8.block_copy": 1}):
                a_shared_dyn[ax0, ax1] = a[ax0, k_0 * 64 + ax1]
            a_shared_dyn_local[ax0, ax1] = a_shared_dyn[ax0, ...]
    ->
        for stage in range(2):
            T.ptx.cp(...a_shared_dyn[stage % 3, ...)
        for k_0 in T.serial(4, unroll=False):
            T.ptx.cp(1, "async", "wait_group", "")
            T.tvm_storage_sync("shared")
            T.ptx.cp(...a_shared_dyn[(k_0 + 2) % 3, ...)
            a_shared_dyn_local[ax0, ax1] = a_shared_dyn[k_0 % 3, ax0, ...]
    """

    def visit(stmt: Stmt) -> Stmt:
        if annotated(stmt, RING):
            return _ring(kernel, stmt)
        if annotated(stmt, BLOCK_COPY):
            raise refusal(stmt, f"a {BLOCK_COPY} must stand at the start of a loop annotated {RING}")
        return map_children(stmt, visit)

    return visit(kernel.body)


def _ring(kernel: Kernel, main: Any) -> Stmt:
    """Iteration k waits for its stage, starts filling the stage that k - 1 has left, and computes."""
    stages, k = int(main.annotations[RING]), main.loop_var
    nests, compute = _split(main)
    rings = {
        nest.store.buffer: new_buffer((stages, *old.shape), str(old.dtype), old.name, old.scope())
        for nest in nests
        for old in [nest.store.buffer]
    }

    def in_stage(root: Any, iteration: Expr) -> Any:
        def move(load: Any) -> Expr:
            ring = rings.get(load.source)
            return load if ring is None else ring[(iteration % stages, *load.indices)]

        return ir.rewrite(root, ir.Load, move)

    def fill(iteration: Expr) -> tuple[Stmt, Stmt]:
        copies = [_copy(kernel, nest, rings[nest.store.buffer], {k: iteration}, stages) for nest in nests]
        wanted = iteration < main.extent
        start = ir.seq(
            *[tirx.AllocBuffer(buffer) for copy in copies for buffer in copy.registers],
            ir.when(wanted, *[copy.start for copy in copies]),
            *([nvidia.commit_copies()] if kernel.vendor.copies_asynchronously else []),
        )
        return start, ir.when(wanted, *[copy.finish for copy in copies])

    first = kernel.variable("stage", stages - 1, k)
    start, finish = fill(k + (stages - 1))
    ready = [nvidia.wait_for_copies(stages - 2)] if kernel.vendor.copies_asynchronously else []
    if any(MMA_SYNC.matches(x) and shared_operands(x) for x, _, _ in collectives(compute)):
        ready.append(nvidia.proxy_fence())
    body = ir.seq(*ready, barrier(), start, in_stage(compute, k), finish)
    return ir.seq(
        *map(tirx.AllocBuffer, rings.values()),
        barrier(),
        loop(first, stages - 1, *fill(first), kind=tirx.ForKind.SERIAL),
        tirx.For(k, main.min, main.extent, tirx.ForKind.SERIAL, body, annotations={"disable_unroll": True}),
    )


def _split(main: Any) -> tuple[list[Nest], Stmt]:
    """The loop's copies, and the rest of its body."""
    parts = ir.statements(main.body)
    nests = [Nest.of(part) for part in parts if annotated(part, BLOCK_COPY)]
    filled = [nest.store.buffer for nest in nests]
    declarations = [
        part
        for part in parts
        if isinstance(part, tirx.AllocBuffer | tirx.DeclBuffer) and any(map(part.buffer.same_as, filled))
    ]
    compute = ir.seq(
        *[x for x in parts if not annotated(x, BLOCK_COPY) and not any(map(x.same_as, declarations))]
    )
    stores = ir.find(compute, tirx.BufferStore)
    rules = (
        (int(main.annotations[RING]) >= 2, "a ring has at least two stages"),
        (ir.static(main.min) == 0, "it must start at zero"),
        (nests and all(map(is_shared, filled)), f"it needs {BLOCK_COPY} nests that fill shared memory"),
        (all(any(b.same_as(x.buffer) for x in declarations) for b in filled), "compute the copies at it"),
        (all(x.buffer.scope() == "local" for x in stores), "only its copies may write outside registers"),
        (
            all(p.buffer.scope() == "global" for nest in nests for p in nest.accesses[1:]),
            "its copies run ahead, so they may read global memory only",
        ),
    )
    for holds, rule in rules:
        if not holds:
            raise refusal(main, rule)
    return nests, compute


def _copy(kernel: Kernel, nest: Nest, ring: Buffer, iteration: dict[Any, Expr], stages: int) -> Copy:
    """By the widest pieces that the source's alignment allows; else an element at a time."""
    (k,) = iteration
    sink = Place(ring, (k % stages, *nest.store.indices))
    column, columns = nest.inner.loop_var, int(nest.inner.extent)
    value, conditions = ir.zero_filled(nest.store.value)
    if ir.op_name(value) == REINTERPRET:  # a copy moves bits
        value = value.args[0]
    valid, source = ir.all_of(conditions), Place.of(value) if isinstance(value, ir.Load) else None
    if source is not None and nest.guard is None and ir.bits(source.buffer.dtype) == ir.bits(ring.dtype):
        for size in (x for x in PIECES if x >= width(ring)):
            ends = (source, valid), (Place.of(nest.store), None)
            if all(kernel.vectorizable(*end, column, size // width(ring), columns) for end in ends):
                return _copy_pieces(kernel, nest, sink, source, valid, size, iteration)
    # Neighbouring threads take neighbouring elements of the source, which may be stored transposed.
    transposed = source is not None and not ir.uses(source.indices[-1], column)
    loops = (nest.inner, nest.outer) if transposed else (nest.outer, nest.inner)
    deal = _Deal(kernel, *loops, 1, iteration)
    return Copy(deal.each(ir.when(nest.guard, sink.store(nest.store.value)), tirx.ForKind.SERIAL))


def _copy_pieces(
    kernel: Kernel,
    nest: Nest,
    sink: Place,
    source: Place,
    valid: Expr | None,
    size: int,
    iteration: dict[Any, Expr],
) -> Copy:
    lanes, words = size // width(sink.buffer), size // WORD
    deal = _Deal(kernel, nest.outer, nest.inner, lanes, iteration)
    if str(sink.buffer.dtype) in SUB_BYTE:  # it is unpacked on the way, which takes the threads
        zeros = tirx.Broadcast(tirx.const(0, str(sink.buffer.dtype)), lanes)
        piece = source.load(lanes) if valid is None else tirx.if_then_else(valid, source.load(lanes), zeros)
        return Copy(deal.each(sink.store(piece, lanes)))
    if kernel.vendor.copies_asynchronously:
        return Copy(deal.each(nvidia.copy_async(sink, source, size, valid)))
    held = new_buffer((deal.turns, words), "uint32", f"{sink.buffer.name}_held", "local")
    slot, packed = Place(held, (deal.turn, 0)), vector("uint32", words)
    zero = tirx.const(0, "uint32")
    fetch = ir.seq(
        slot.store(tirx.Broadcast(zero, words) if words > 1 else zero, words),
        ir.when(valid, slot.store(reinterpret(packed, source.load(lanes)), words)),
    )
    put = sink.store(reinterpret(vector(str(sink.buffer.dtype), lanes), slot.load(words)), lanes)
    return Copy(deal.each(fetch), deal.each(put), (held,))


class _Deal:
    """Deals the pieces of a tile out to a block's threads, in turns."""

    def __init__(self, kernel: Kernel, slow: Any, fast: Any, lanes: int, iteration: dict[Any, Expr]) -> None:
        across = int(fast.extent) // lanes
        pieces = int(slow.extent) * across
        self.kernel, self.turns = kernel, ir.ceil_div(pieces, kernel.threads)
        self.turn = kernel.variable("turn", self.turns, fast.loop_var)
        piece = self.turn * kernel.threads + kernel.thread
        self.guard = piece < pieces if pieces % kernel.threads else None
        self.values = {slow.loop_var: piece // across, fast.loop_var: piece % across * lanes, **iteration}

    def each(self, stmt: Stmt, kind: int = tirx.ForKind.UNROLLED) -> Stmt:
        turn = self.kernel.variable("turn", self.turns, self.turn)
        body = ir.when(self.guard, ir.substitute(stmt, self.values))
        return loop(turn, self.turns, ir.substitute(body, {self.turn: turn}), kind=kind)
