"""Spreads fused steps over a GPU's threads.

    sums[i] += x[i, k] * x[i, k]           for i in blockIdx.x, thread in threadIdx.x:
    y[i, j] = x[i, j] / sums[i]      ->        held[0:32] = x[i, the thread's vectors]
                                               sums = sum of held * held, then over the threads
                                               y[i, the thread's vectors] = held / sums

Threads take a row a chunk at a time. A row of one chunk is read once, and stays in registers. A longer one is
read again for each reduction that depends on an earlier one. No order depends on timing, so results repeat.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    Var,
    all_of,
    bits,
    cast,
    ceil_div,
    dtype_of,
    find,
    like,
    rewrite,
    seq,
    static,
    substitute,
    uses,
    when,
    zero_filled,
)
from ..legalize.values import formats_in
from ..match.indices import as_int64
from .fusion import Fusion, Level, Member
from .steps import INDEX, coordinates, shape_of

ACCESS_BITS = 128  # the widest load of a GPU thread
WARP = 32  # AMD's wavefronts of 64 shuffle as two of these
_ALL_LANES = 0xFFFF_FFFF
_MOST_READS = 8  # of warps' totals by one thread: more cost registers

Guards = Sequence[Expr | None]  # each may read memory only if those before it hold


@dataclass(frozen=True)
class RowConfig:
    """How threads share a chunk of a row, which has `threads * steps * vector` elements."""

    vector: int  # neighbours that one thread moves at once
    threads: int  # a power of two, or whole warps
    steps: int
    blocks: int  # rows that one block of threads takes
    team: int | None = None  # threads that share a group: a power of two, in one warp
    axis: int | None = None  # the only one of the rows' axes in which those of a block differ

    @property
    def size(self) -> int:
        return self.steps * self.threads * self.vector


def kernel(fusion: Fusion, config: RowConfig, stored: Collection[Buffer]) -> Stmt:
    """Of the members' outputs, only the `stored` ones reach memory."""
    return _Kernel(fusion, config, stored).build()


def is_run(index: Expr, lane: Any, count: int, analyzer: Any) -> bool:
    """Whether the index is the lane plus a multiple of `count`."""
    base = analyzer.simplify(index - lane, 4)
    known = analyzer.modular_set(base)
    return not uses(base, lane) and known.coeff % count == 0 and known.base % count == 0


def by_vectors(root: Any, lane: Any, count: int, analyzer: Any) -> Any:
    """Takes the lane out of the bounds and the divisions that fall between vectors.

    (8 * i + lane) // 128, (8 * i + lane) % 128     ->     8 * i // 128, 8 * i % 128 + lane
    """

    def runs(index: Expr) -> bool:
        return is_run(index, lane, count, analyzer)

    def rule(node: Any) -> Expr:
        if "int" not in dtype_of(node.a) or not uses(node.a, lane) or uses(node.b, lane) or find(node, Load):
            return node
        if not (runs(node.a) and runs(node.b + lane)):
            return node
        first = substitute(node, {lane: 0})
        return first + like(first, lane) if isinstance(node, tirx.FloorMod) else first

    return rewrite(root, (tirx.LT, tirx.GE, tirx.FloorDiv, tirx.FloorMod), rule)


def moves_vectors(buffer: Buffer, indices: Sequence[Expr], lane: Any, count: int, analyzer: Any) -> bool:
    """Whether the lanes are neighbours in the buffer, aligned, and all inside it or all outside."""
    ty = buffer.ty
    if count == 1 or not indices or find(indices, Load) or str(buffer.dtype) == "bool":
        return False
    if ty.data_alignment * 8 < min(count * bits(buffer.dtype), ACCESS_BITS):
        return False
    *outer, last = (analyzer.simplify(index, 4) for index in by_vectors(indices, lane, count, analyzer))
    if uses(outer, lane) or (ty.strides and static(ty.strides[-1]) != 1):
        return False
    pitches = map(as_int64, [ty.shape[-1], ty.elem_offset, *ty.strides[:-1]])
    return all(is_run(x, lane, count, analyzer) for x in (last, *(pitch + lane for pitch in pitches)))


def _index(value: Expr) -> Expr:
    return cast(INDEX, value)


def _under(guards: Guards, body: Stmt) -> Stmt:
    for guard in reversed(guards):
        body = when(guard, body)
    return body


def _has_zero_vectors(buffer: Buffer) -> bool:
    """TVM bug: its CUDA cannot broadcast a small integer to a full access."""
    return "int" not in str(buffer.dtype) or bits(buffer.dtype) >= 32


def _cleared(guards: Guards, store: Any) -> list[Stmt]:
    """What goes before a guarded store, so that no register is ever undefined.

    ptxas 13.0 has dropped a guarded load in a loop, where the register had no value on the other path.
    """
    defines = store.buffer.scope() == "local" and not uses(store.value, store.buffer)
    if not defines or all(guard is None for guard in guards):
        return []
    return [tirx.BufferStore(store.buffer, tirx.const(0, dtype_of(store.value)), store.indices)]


class _Kernel:
    def __init__(self, fusion: Fusion, config: RowConfig, stored: Collection[Buffer]) -> None:
        self.fusion, self.config, self.stored = fusion, config, stored
        self.analyzer = tvm.sym.Analyzer()
        self.allocated: list[Buffer] = []
        self.body: list[Stmt] = []
        self.values: dict[Member, Buffer] = {}  # the registers of what has been computed
        self.fetched: list[tuple[Any, Buffer]] = []  # loads of the present chunk, and their registers

        self.step, self.lane = self._variable("step", config.steps), self._variable("lane", config.vector)
        self.slot = self.step * config.vector + self.lane
        self.length = config.threads // config.team * fusion.group if config.team else config.size  # type: ignore[operator]
        self.chunks = self._simple(ceil_div(fusion.width, self.length))
        # With no value for a whole row, each chunk is a task.
        self.streams = static(self.chunks) != 1 and any(x.level == Level.ROW for x in fusion.members)
        tasks = [_index(x) for x in fusion.rows] + ([] if self.streams else [self.chunks])
        self.row = [self._variable("row", extent) for extent in tasks]
        self.thread_in_block = self._variable("thread", config.blocks * config.threads)
        self.thread = self._simple(self.thread_in_block % config.threads)
        self.row_values = dict(zip(self.row, self._spread(tasks), strict=True))
        self.chunk = self._variable("chunk", self.chunks) if self.streams else self.row.pop()

        team = config.team or config.threads
        self.teammate = self.thread % team
        within = (self.step * team + self.teammate) * config.vector + self.lane
        self.group = self.chunk * (config.threads // team) + self.thread // team
        self.element = self.group * (fusion.group or config.size) + within
        self.in_group = within < (fusion.group or config.size)

    def _spread(self, tasks: list[Expr]) -> list[Expr]:
        """Chooses the grid, and gives the thread's task.

        Threads past the last task repeat it, so that every shuffle has its lanes, and store nothing.
        """
        blocks, axis = self.config.blocks, self.config.axis or 0
        extents = [math.prod(tasks, start=_index(1))] if self.config.axis is None else tasks
        counts = [self._simple(ceil_div(n, blocks) if at == axis else n) for at, n in enumerate(extents)]
        self.grid = self._simple(math.prod(counts))
        self.block = self._variable("block", self.grid)
        place = coordinates(self.block, counts)
        place[axis] = self._simple(place[axis] * blocks + self.thread_in_block // self.config.threads)
        self.present = self._condition([place[axis] < extents[axis]] if blocks > 1 else [])
        if self.present is not None:
            place[axis] = tirx.min(place[axis], extents[axis] - 1)
        return coordinates(place[0], tasks) if self.config.axis is None else place

    def build(self) -> Stmt:
        members, pending = self.fusion.members, list[Member]()
        for member in (x for x in members if x.level == Level.ROW):
            if any(x in pending for x in self._needs([member])):
                self._reduce_rows(pending)
                pending = []
            if member.step.reduced:
                pending.append(member)
            else:
                self._map(member)
        self._reduce_rows(pending)
        outputs = [x for x in members if x.step.output in self.stored]
        with self._over_chunks([x for x in outputs if x.level > Level.ROW]):
            self.body += [self._store(x) for x in outputs if x.level > Level.ROW]
        self.body += [self._store(x) for x in outputs if x.level == Level.ROW]
        return self._launched(substitute(seq(*self.body), self.row_values))

    def _launched(self, body: Stmt) -> Stmt:
        def regions(buffers: Sequence[Buffer]) -> list[Any]:
            outside = [x for x in dict.fromkeys(buffers) if x not in set(self.allocated)]
            return [tirx.BufferRegion(x, [tvm.ir.Range(like(n, 0), n) for n in x.shape]) for x in outside]

        reads = regions([load.source for load in find(body, Load)])
        writes = regions([store.buffer for store in find(body, tirx.BufferStore)])
        name = f"{self.fusion.members[-1].step.name}_rows"
        body = s_tir.SBlockRealize(
            [], True, s_tir.SBlock([], reads, writes, name, body, None, self.allocated)
        )
        threads = _index(self.config.blocks * self.config.threads)
        for var, extent, tag in (
            (self.thread_in_block, threads, "threadIdx.x"),
            (self.block, self.grid, "blockIdx.x"),
        ):
            binding = tirx.IterVar(None, Var(tag, INDEX), tirx.IterVar.ThreadIndex, tag)
            body = tirx.For(var, _index(0), extent, tirx.ForKind.THREAD_BINDING, body, binding)
        return body

    def _writer(self, reader: Member, load: Any) -> Member | None:
        earlier = self.fusion.members[: self.fusion.members.index(reader)]
        return next((x for x in earlier if x.step.output.same_as(load.source)), None)

    def _needs(self, members: Sequence[Member]) -> list[Member]:
        """These, and all that they depend on and that is not in registers."""
        needed = set(members) - self.values.keys()
        for member in reversed(self.fusion.members):
            if member in needed:
                writers = {self._writer(member, load) for load in member.step.loads}
                needed |= {x for x in writers if x and x not in self.values}
        return [member for member in self.fusion.members if member in needed]

    @contextlib.contextmanager
    def _over_chunks(self, members: Sequence[Member]) -> Iterator[None]:
        """Computes what these need within a chunk. What the caller adds is done for each chunk too."""
        outer, self.body = self.body, []
        known = dict(self.values)
        for member in self._needs(members):
            if member.level > Level.ROW and member.step.reduced:
                totals = self._started([member])
                self._accumulate(member, totals[member])
                self._exchange(totals, self.config.team or 1)
            elif member.level > Level.ROW:
                self._map(member)
        yield
        if self.streams:
            chunk = Var("chunk", INDEX)
            body = substitute(seq(*self.body), {self.chunk: chunk})
            self.body = [tirx.For(chunk, _index(0), self.chunks, tirx.ForKind.SERIAL, body)]
            self.values, self.fetched = known, []
        self.body = outer + self.body

    def _reduce_rows(self, members: Sequence[Member]) -> None:
        totals = self._started(members)
        with self._over_chunks(members):
            for member, total in totals.items():
                self._accumulate(member, total)
        self._exchange(totals, self.config.threads)

    def _started(self, members: Sequence[Member]) -> dict[Member, Buffer]:
        totals = {member: self._registers(member.step.output, 1) for member in members}
        for member, total in totals.items():
            start = self._lowered(member, member.step.start)
            inside = self._inside(member, member.level) if find(start, Load) else None
            store = tirx.BufferStore(total, start, [0])
            self.body += [*_cleared([inside], store), when(inside, store)]
        return totals

    def _accumulate(self, member: Member, total: Buffer) -> None:
        step = member.step
        term, guard = self._lowered(member, step.value), self._lowered(member, step.guard)
        update = tirx.BufferStore(total, step.combine(total[0], term), [0])
        self.body.append(self._over_elements([self._inside(member, Level.ELEMENT), guard], update))

    def _exchange(self, totals: dict[Member, Buffer], threads: int) -> None:
        """Leaves each of so many neighbouring threads with their total."""
        self.values |= totals
        self._shuffle(totals, min(threads, WARP))
        warps = threads // WARP
        if warps <= 1 or not totals:
            return
        staged = {member: self._registers(total, warps, "shared") for member, total in totals.items()}
        stores = [tirx.BufferStore(staged[x], total[0], [self.thread // WARP]) for x, total in totals.items()]
        barrier = tirx.Evaluate(tirx.op.tvm_storage_sync("shared"))
        self.body += [when((self.thread % WARP).equal(0), *stores), barrier]
        sharers = math.gcd(warps, WARP) if warps > _MOST_READS else 1  # each lane reads a part of them
        for member, total in totals.items():
            first, *rest = (staged[member][at + self.thread % sharers] for at in range(0, warps, sharers))
            self.body.append(tirx.BufferStore(total, first, [0]))
            self.body += [tirx.BufferStore(total, member.step.combine(total[0], x), [0]) for x in rest]
        self._shuffle(totals, sharers)

    def _shuffle(self, totals: dict[Member, Buffer], lanes: int) -> None:
        """A butterfly: both lanes of a pair combine the same two values."""
        lane, mask = cast("int32", self.thread_in_block % WARP), tirx.const(_ALL_LANES, "uint32")
        for member, total in totals.items():
            for distance in (1 << x for x in range(lanes.bit_length() - 1)):
                other = self._registers(total, 1)
                shuffled = tirx.op.tvm_warp_shuffle(mask, total[0], lane ^ distance, WARP, WARP)
                combined = member.step.combine(total[0], other[0])
                self.body += [tirx.BufferStore(other, shuffled, [0]), tirx.BufferStore(total, combined, [0])]

    def _map(self, member: Member) -> None:
        step, each = member.step, member.level == Level.ELEMENT
        copies = isinstance(zero_filled(step.value)[0], Load) and len(step.loads) == 1
        copies = copies and not self._writer(member, step.loads[0])  # it is a fetch itself
        value, guard = self._lowered(member, step.value, not copies), self._lowered(member, step.guard)
        result = self._registers(step.output, self.config.steps * self.config.vector if each else 1)
        store = tirx.BufferStore(result, value, [self.slot if each else 0])
        guards = [self._inside(member, member.level), guard]
        if not each:
            self.body += [*_cleared(guards, store), _under(guards, store)]
        elif copies:
            self.body.append(self._copy(guards, store))
        else:  # narrow floats convert in pairs. TVM's own vector code is not sound for all that a step holds
            self.body.append(
                self._over_elements(guards, store, self.config.vector if formats_in(store) else 1)
            )
        self.values[member] = result

    def _store(self, member: Member) -> Stmt:
        step, values = member.step, self.values[member]
        indices = [self._simple(self._lowered(member, index), index) for index in step.indices]
        guard = None if step.reduced else self._lowered(member, step.guard)
        guards = [self.present, self._inside(member, member.level), guard]
        if member.level == Level.ELEMENT:
            return self._copy(guards, tirx.BufferStore(step.output, values[self.slot], indices))
        first = (self.thread if member.level == Level.ROW else self.teammate).equal(0)
        return _under([first, *guards], tirx.BufferStore(step.output, values[0], indices))

    def _axes(self, member: Member) -> dict[Any, Expr]:
        step, inner = member.step, member.inner
        axes = dict(zip(member.rows, self.row, strict=True))

        def place(part: Sequence[Any], position: Expr) -> None:
            extents = [_index(step.extents[axis]) for axis in part]
            axes.update(zip(part, map(self._simple, coordinates(position, extents)), strict=True))

        if member.level == Level.GROUP:
            place(inner[: len(inner) - len(step.reduced)], self.group)
            place(step.reduced, self.element - self.group * self.fusion.group)
        else:
            place(inner, self.element)
        return axes

    def _lowered(self, member: Member, expr: Expr | None, fetch: bool = True) -> Expr | None:
        """In terms of the kernel's variables and registers. Adds the statements that fetch its vectors."""

        def load(node: Any) -> Expr:
            if writer := self._writer(member, node):
                return self.values[writer][self.slot if writer.level == Level.ELEMENT else 0]
            return self._fetched(node) if fetch and uses(node, self.lane) else node

        if expr is None:
            return None
        names = {let.var: Var(let.var.name, let.var.ty) for let in find(expr, tirx.Let)}
        expr = rewrite(substitute(expr, self._axes(member) | names), Load, load)
        return self._by_vectors(rewrite(expr, tirx.LT, self._settled))

    def _settled(self, bound: Any) -> Expr:
        holds = "int" in dtype_of(bound.a) and not find(bound, Load) and self.analyzer.can_prove(bound)
        return tirx.const(True) if holds else bound

    def _fetched(self, load: Any) -> Expr:
        """Fetches all of a thread's vectors before it uses any, so that they are in flight together."""
        buffer, config = load.source, self.config
        whole = moves_vectors(buffer, load.indices, self.lane, config.vector, self.analyzer)
        if find(load.indices, Load) or (config.vector > 1 and not whole):
            return load
        load = tirx.BufferLoad(buffer, [self._simple(index, index) for index in load.indices])
        held = next((held for other, held in self.fetched if tvm_ffi.structural_equal(other, load)), None)
        if held is None:
            held = self._registers(buffer, config.steps * config.vector)
            self.fetched.append((load, held))
            inside = self._condition(self._bounds(load.indices, shape_of(buffer)))
            self.body.append(self._copy([inside], tirx.BufferStore(held, load, [self.slot])))
        return held[self.slot]

    def _bounds(self, indices: Sequence[Expr], shape: list[Expr]) -> list[Expr]:
        """Of indices in a shape. Those that take one position apart are checked with no division."""
        pitches = [*shape, *(math.prod(shape[at:]) for at in range(1, len(shape) - 1))]
        equal, bounds = self.analyzer.can_prove_equal, []
        for index, extent in zip(indices, shape, strict=True):
            while isinstance(index, tirx.FloorDiv) and any(equal(index.b, pitch) for pitch in pitches):
                index, extent = index.a, extent * index.b
            if not (isinstance(index, tirx.FloorMod) and equal(index.b, extent)):
                bounds += [index >= 0, index < extent]
        return bounds

    def _copy(self, guards: Guards, store: Any) -> Stmt:
        """Between memory and registers."""
        load, bounds = zero_filled(store.value)
        vector, places = self.config.vector, [(store.buffer, store.indices), (load.source, load.indices)]
        whole = all(moves_vectors(*place, self.lane, vector, self.analyzer) for place in places)
        lanes = math.gcd(vector, ACCESS_BITS // max(bits(store.buffer.dtype), 8))
        pads = not bounds or (_has_zero_vectors(store.buffer) and not uses(bounds, self.lane))
        return self._over_elements(guards, store, lanes if whole and pads else 1)

    def _over_elements(self, guards: Guards, store: Any, lanes: int = 1) -> Stmt:
        ragged = next((at for at, guard in enumerate(guards) if uses([guard], self.lane)), len(guards))
        lanes = 1 if guards[ragged:] else lanes

        def over_lanes(body: Stmt, lanes: int) -> Stmt:
            def vector(first: Expr) -> Stmt:
                kind = tirx.ForKind.VECTORIZED
                return self._loop(lanes, kind, lambda x: substitute(body, {self.lane: first * lanes + x}))

            return self._loop(self.config.vector // lanes, tirx.ForKind.UNROLLED, vector)

        guarded = _under(guards[:ragged], over_lanes(_under(guards[ragged:], store), lanes))
        zeros = lanes if _has_zero_vectors(store.buffer) else 1
        # TVM bug: in one loop it would give the result its source's registers, and so clear those.
        parts = [*(over_lanes(x, zeros) for x in _cleared(guards, store)), guarded]
        return seq(*map(self._over_steps, parts))

    def _over_steps(self, body: Stmt) -> Stmt:
        return self._loop(
            self.config.steps, tirx.ForKind.UNROLLED, lambda x: substitute(body, {self.step: x})
        )

    def _loop(self, extent: int, kind: Any, body: Callable[[Expr], Stmt]) -> Stmt:
        if extent == 1:
            return body(_index(0))
        var = Var("i", INDEX)
        return tirx.For(var, _index(0), _index(extent), kind, body(var))

    def _inside(self, member: Member, level: Level) -> Expr | None:
        """Whether the thread's element, group or row exists for this member."""
        conditions = []
        if level == Level.ELEMENT:
            conditions += [self.in_group, self.element < _index(member.width)]
        elif level == Level.GROUP:
            groups = [axis for axis in member.inner if not uses(member.step.reduced, axis)]
            conditions.append(self.group < _index(member.step.size(groups)))
        return self._condition(conditions)

    def _condition(self, conditions: Sequence[Expr]) -> Expr | None:
        return all_of(self._by_vectors(x) for x in conditions if not self.analyzer.can_prove(x))

    def _by_vectors(self, expr: Expr) -> Expr:
        return by_vectors(expr, self.lane, self.config.vector, self.analyzer)

    def _registers(self, model: Buffer, size: int, scope: str = "local") -> Buffer:
        self.allocated.append(tirx.decl_buffer([size], model.dtype, model.name, scope=scope))
        return self.allocated[-1]

    def _variable(self, name: str, extent: Expr) -> Any:
        var = Var(name, INDEX)
        if static(extent) != 1 or name != "lane":  # the analyzer would replace it by zero
            self.analyzer.bind(var, tvm.ir.Range(_index(0), _index(extent)))
        return var

    def _simple(self, value: Expr, model: Expr | None = None) -> Expr:
        if model is not None and find(value, Load):
            return value
        return self.analyzer.simplify(_index(value) if model is None else value, 4)
