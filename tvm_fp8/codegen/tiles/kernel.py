"""A tile kernel as the passes see it: one thread's program, under loops that stand for its threads."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from ...hardware.targets import Architecture, architecture, multiprocessors
from ...ir import Buffer, Expr, Load, Stmt, conjuncts, find, itemsize, like, rewrite, seq, statements
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.instruction import MatrixInstruction, Memory
from ...tensor_intrin.layout import FragmentLayout
from ...tensor_intrin.table import INSTRUCTIONS
from ..layouts.shared import SharedLayout
from . import marks
from .step import touched

WARP = 32
ALL_LANES = 0xFFFFFFFF
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARPGROUP_WARPS * WARP
MOST_CLUSTER = 8  # what every GPU with clusters allows
COLUMN_GROUP = 8  # a thread holds `GROUP_VALUES` of each group of this many columns
GROUP_VALUES = 4

# Roles: which warps run a statement. Unmarked statements belong to the warpgroups that compute.
SETUP = "setup"  # one thread, before the others start
PREFETCH = "prefetch"  # the thread that loads, meanwhile
LOAD = "load"  # one thread: tensor copies
FETCH = "fetch"  # one warp: small copies
PRELOAD = "preload"  # one thread: tensor copies of the matrices that the epilogue reads
ISSUE = "issue"  # one thread: MMAs into tensor memory
RELAY = (
    "relay"  # the same thread in the second block of a pair: tells the first what its own block has fetched
)
COMPUTE = "compute"
PRODUCERS = (LOAD, FETCH, PRELOAD)  # the roles that fill shared memory


class Home(NamedTuple):
    """What follows from where an instruction keeps its sums."""

    issuer: str  # the role that starts the MMAs
    most_warpgroups: int
    exclusive: bool  # a block may take all that its multiprocessor has of it


HOMES = {Memory.REGISTERS: Home(COMPUTE, 3, False), Memory.TENSOR: Home(ISSUE, 1, True)}


class Storage(NamedTuple):
    """How a buffer lies in shared memory."""

    layout: SharedLayout | None = None  # of its last two axes; None is row-major
    offset: int | None = None  # in the arena, in bytes
    overlaid: bool = False  # it is used only after the last K tile, and lies where the operands do
    borrows: bool = False  # it takes turns with K tiles, in the stages of the operand that has its size

    def annotation(self) -> str:
        return json.dumps([self.layout and astuple(self.layout), *self[1:]])

    @classmethod
    def parse(cls, text: str) -> "Storage":
        layout, *rest = json.loads(text)
        return cls(layout and SharedLayout(*layout), *rest)


@dataclass(frozen=True)
class Kernel:
    """`for rank: for warpgroup: for thread: (allocations; body)`

    A "warpgroup" is the threads that share a fragment: with tcgen05, two of the hardware's.
    """

    rank: Any
    warpgroup: Any
    thread: Any
    cluster: int
    warpgroups: int
    buffers: tuple[Buffer, ...]
    body: Stmt
    target: tvm.target.Target
    instruction: MatrixInstruction
    ping_pong: bool = False  # each warpgroup has tiles of its own
    split_k: bool = False  # the blocks of the cluster share one tile, and exchange their sums
    storage: Mapping[Buffer, Storage] = field(default_factory=dict)

    @staticmethod
    def parse(loop: Any, target: tvm.target.Target) -> "Kernel":
        groups, threads = loop.body, loop.body.body
        parts = statements(threads.body)
        allocations = [s for s in parts if isinstance(s, tirx.AllocBuffer)]
        facts = json.loads(str(threads.annotations[marks.FACTS]))
        notes = {s.buffer: s.annotations.get(marks.STORAGE) for s in allocations}
        return Kernel(
            rank=loop.loop_var,
            warpgroup=groups.loop_var,
            thread=threads.loop_var,
            cluster=int(loop.extent),
            warpgroups=int(groups.extent),
            buffers=tuple(notes),
            body=seq(*parts[len(allocations) :]),
            target=target,
            instruction=INSTRUCTIONS[facts.pop("instruction")],
            storage={buffer: Storage.parse(str(note)) for buffer, note in notes.items() if note},
            **facts,
        )

    @staticmethod
    def matches(loop: Any) -> bool:
        return marks.has(loop, marks.CLUSTER) and marks.has(getattr(loop.body, "body", None), marks.THREAD)

    def stmt(self) -> Stmt:
        notes = {buffer: {marks.STORAGE: x.annotation()} for buffer, x in self.storage.items()}
        body = seq(*[tirx.AllocBuffer(x, annotations=notes.get(x)) for x in self.buffers], self.body)
        facts = {"instruction": self.instruction.name, "ping_pong": self.ping_pong, "split_k": self.split_k}
        body = serial(self.thread, self.threads, body, {marks.THREAD: 1, marks.FACTS: json.dumps(facts)})
        body = serial(self.warpgroup, self.warpgroups, body, {marks.WARPGROUP: 1})
        return serial(self.rank, self.cluster, body, {marks.CLUSTER: 1})

    def changed(self, body: Stmt, added: Sequence[Buffer] = ()) -> "Kernel":
        """With another body. Buffers that it no longer touches are dropped."""
        used = touched(body)
        return replace(self, body=body, buffers=tuple(b for b in (*self.buffers, *added) if b in used))

    def moved(
        self, new: Mapping[Buffer, Buffer], place: Callable[[Buffer, list[Expr]], list[Expr]]
    ) -> "Kernel":
        """With other buffers in place of these, which keep their layouts. `place` gives the new indices."""
        body = redirect(
            self.body, lambda old, indices: (new[old], place(old, indices)) if old in new else None
        )
        storage = {new.get(buffer, buffer): x for buffer, x in self.storage.items()}
        return replace(self, storage=storage).changed(body, [*new.values()])

    def stored(self, buffer: Buffer, **facts: Any) -> "Kernel":
        """With these fields of the buffer's `Storage` set."""
        return replace(self, storage={**self.storage, buffer: self.storage_of(buffer)._replace(**facts)})

    def storage_of(self, buffer: Buffer) -> Storage:
        return self.storage.get(buffer, Storage())

    def around_k_loop(self, rule: Callable[[list[Stmt], Any, list[Stmt]], list[Any]]) -> "Kernel":
        """Replaces the statements of a tile by `rule(those before its K loop, the loop, those after it)`."""

        def on_loop(loop: Any) -> Stmt:
            steps = statements(loop.body)
            at = next((at for at, step in enumerate(steps) if marks.has(step, marks.STAGES)), None)
            return loop if at is None else with_body(loop, seq(*rule(steps[:at], steps[at], steps[at + 1 :])))

        return replace(self, body=rewrite(self.body, tirx.For, on_loop))

    @property
    def k_loop(self) -> Any:
        return self.loops(marks.STAGES)[0]

    @property
    def resident(self) -> int:
        """The blocks that are meant to share a multiprocessor."""
        return marks.value(self.k_loop, marks.RESIDENT)

    @property
    def home(self) -> Home:
        return HOMES[self.instruction.d.memory]

    @property
    def is_synchronous(self) -> bool:
        """Whether mma.sync stands in for its instruction, which the target lacks."""
        return not self.architecture.has(self.instruction.needs)

    @property
    def copies_densely(self) -> bool:
        """Whether FP4 stays packed in shared memory. Most MMAs that read it there want it padded."""
        return all(itemsize(x.dtype) or x.packed for x in (self.instruction.a, self.instruction.b))

    @property
    def architecture(self) -> Architecture:
        return architecture(self.target)

    @property
    def multiprocessors(self) -> int:
        return multiprocessors(self.target)

    @property
    def warp(self) -> Expr:
        """Within the warpgroup."""
        return self.thread // WARP

    @property
    def layout(self) -> FragmentLayout:
        assert self.instruction.d.layout is not None
        return self.instruction.d.layout

    @property
    def threads(self) -> int:
        """Of a warpgroup."""
        return self.layout.threads

    @property
    def warps(self) -> int:
        return self.threads // WARP

    def first_row(self, warp: Expr) -> Expr:
        """Of those that a warp holds of a fragment."""
        (digit, *rest) = self.layout.thread_digits[2:]
        if not rest:
            return warp * digit.stride
        return warp % digit.extent * digit.stride + warp // digit.extent * rest[0].stride

    def loops(self, mark: str) -> list[Any]:
        """Outermost first."""
        return find(self.body, tirx.For, lambda loop: mark in loop.annotations)[::-1]

    def analyzer(self) -> Any:
        return analyzer_for(self.stmt())


def named_pass(transform: Callable[[Any], Any], name: str = "") -> Any:
    """A function on PrimFuncs as a TVM pass, named after it."""
    name = "fp8." + (name or transform.__name__).title().replace("_", "")
    return tirx.transform.prim_func_pass(lambda func, _mod, _context: transform(func), 0, name)


def kernel_pass(transform: Callable[[Kernel], Kernel], only: Memory | None = None) -> Any:
    """A function on kernels as a TVM pass, named after it. It may be `only` for one home of the sums."""

    def run(func: Any) -> Any:
        def on_loop(loop: Any) -> Any:
            if not Kernel.matches(loop):
                return loop
            kernel = Kernel.parse(loop, func.attrs["target"])
            return transform(kernel).stmt() if only in (None, kernel.instruction.d.memory) else loop

        return func.with_body(rewrite(func.body, tirx.For, on_loop))

    return named_pass(run, transform.__name__)


@dataclass(frozen=True)
class Nest:
    """`for ...: [if guards:] buffer[indices] = value`, all its loops under one mark."""

    loops: tuple[Any, ...]
    guards: tuple[Expr, ...]
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    @staticmethod
    def parse(stmt: Stmt, mark: str) -> "Nest | None":
        loops, guards = [], []
        while marks.has(stmt, mark):
            loops.append(stmt)
            stmt = stmt.body
        while isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None:
            guards += conjuncts(stmt.condition)
            stmt = stmt.then_case
        if not loops or not isinstance(stmt, tirx.BufferStore):
            return None
        return Nest(tuple(loops), tuple(guards), stmt.buffer, tuple(stmt.indices), stmt.value)

    @property
    def variables(self) -> list[Any]:
        return [loop.loop_var for loop in self.loops]

    @property
    def extents(self) -> list[int]:
        return [int(loop.extent) for loop in self.loops]


def analyzer_for(stmt: Stmt) -> Any:
    """Knows the range of every loop in `stmt`."""
    analyzer = tvm.sym.Analyzer()
    for loop in {loop.loop_var: loop for loop in find(stmt, tirx.For)}.values():
        analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent))
    return analyzer


def serial(var: Any, extent: Expr, body: Stmt, annotations: dict[str, Any] | None = None) -> Stmt:
    return tirx.For(var, like(var, 0), like(var, extent), tirx.ForKind.SERIAL, body, None, annotations)


def unrolled(name: str, extent: int, body: Callable[[Any], Stmt]) -> Stmt:
    """A loop that the CUDA compiler unrolls, so that what it indexes stays in registers."""
    var = tirx.Var(name, "int32")
    return serial(var, extent, seq(body(var)), {"pragma_unroll": extent})


def with_body(loop: Any, body: Stmt, extent: Expr | None = None) -> Stmt:
    return serial(loop.loop_var, loop.extent if extent is None else extent, body, dict(loop.annotations))


def rewrite_loops(root: Stmt, mark: str, rule: Callable[[Any], Stmt]) -> Stmt:
    """Replaces each outermost loop that has the mark."""
    loops = find(root, tirx.For, lambda loop: mark in loop.annotations)
    inner = {x for loop in loops for x in find(loop.body, tirx.For)}
    outer = {loop.loop_var for loop in loops if loop not in inner}
    return rewrite(root, tirx.For, lambda x: rule(x) if x.loop_var in outer and mark in x.annotations else x)


def registers(name: str, count: int, dtype: str) -> Buffer:
    return tirx.decl_buffer((count,), dtype, name, scope="local", layout=None)


def shared(name: str, shape: Sequence[int], dtype: Any) -> Buffer:
    return tirx.decl_buffer(tuple(shape), str(dtype), name, scope=SHARED, layout=None)


def in_role(role: str, *body: Any) -> Stmt:
    return tirx.AttrStmt(0, marks.ROLE, tvm.ir.StringImm(role), seq(*body))


def role_of(stmt: Stmt) -> str:
    marked = isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == marks.ROLE
    return str(stmt.value.value) if marked else COMPUTE


def accesses(root: Any) -> Iterator[tuple[Buffer, Sequence[Expr]]]:
    yield from ((load.source, load.indices) for load in find(root, Load))
    yield from ((store.buffer, store.indices) for store in find(root, tirx.BufferStore))


def redirect(root: Any, rule: Callable[[Buffer, list[Expr]], tuple[Buffer, Sequence[Expr]] | None]) -> Any:
    """Sends each load and store to `rule(buffer, indices)`, unless that is None."""

    def on_load(load: Any) -> Any:
        place = rule(load.source, list(load.indices))
        return load if place is None else place[0][tuple(place[1])]

    def on_store(store: Any) -> Any:
        place = rule(store.buffer, list(store.indices))
        return store if place is None else tirx.BufferStore(place[0], store.value, list(place[1]))

    return rewrite(rewrite(root, Load, on_load), tirx.BufferStore, on_store)
