"""A tile kernel as the passes see it: one thread's program, under loops that stand for its threads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from ...hardware.targets import Architecture, architecture, multiprocessors
from ...ir import Buffer, Expr, Load, Stmt, conjuncts, find, like, rewrite, seq, statements
from ...tensor_intrin import tcgen05
from ...tensor_intrin.asynchronous import SHARED
from ...tensor_intrin.instruction import MatrixInstruction
from ...tensor_intrin.layout import FragmentLayout
from ...tensor_intrin.table import INSTRUCTIONS
from . import marks

WARP = 32
ALL_LANES = 0xFFFFFFFF
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARPGROUP_WARPS * WARP
MOST_CLUSTER = 8  # what every GPU with clusters allows
SWIZZLE_BYTES = 128  # a row of an operand tile
SWIZZLE_ROWS = 8  # the rows over which the swizzle pattern repeats
COLUMN_GROUP = 8  # a thread holds `GROUP_VALUES` of each group of this many columns
GROUP_VALUES = 4

# Roles: which warps run a statement. Unmarked statements belong to the warpgroups that compute.
SETUP = "setup"  # one thread, before the others start
LOAD = "load"  # one thread: tensor copies
FETCH = "fetch"  # one warp: small copies
ISSUE = "issue"  # one thread: MMAs into tensor memory
COMPUTE = "compute"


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

    @staticmethod
    def parse(loop: Any, target: tvm.target.Target) -> "Kernel":
        groups, threads = loop.body, loop.body.body
        parts = statements(threads.body)
        buffers = tuple(s.buffer for s in parts if isinstance(s, tirx.AllocBuffer))
        variables = (x.loop_var for x in (loop, groups, threads))
        body = seq(*parts[len(buffers) :])
        row = INSTRUCTIONS[str(threads.annotations[marks.INSTRUCTION])]
        return Kernel(*variables, int(loop.extent), int(groups.extent), buffers, body, target, row)  # type: ignore[call-arg]

    @staticmethod
    def matches(loop: Any) -> bool:
        return marks.has(loop, marks.CLUSTER) and marks.has(getattr(loop.body, "body", None), marks.THREAD)

    def stmt(self) -> Stmt:
        body = seq(*map(tirx.AllocBuffer, self.buffers), self.body)
        body = serial(
            self.thread, self.threads, body, {marks.THREAD: 1, marks.INSTRUCTION: self.instruction.name}
        )
        body = serial(self.warpgroup, self.warpgroups, body, {marks.WARPGROUP: 1})
        return serial(self.rank, self.cluster, body, {marks.CLUSTER: 1})

    def changed(self, body: Stmt, added: Sequence[Buffer] = ()) -> "Kernel":
        """With another body. Buffers that it no longer touches are dropped."""
        used = {x.source for x in find(body, Load)} | {x.buffer for x in find(body, tirx.BufferStore)}
        return replace(self, body=body, buffers=tuple(b for b in (*self.buffers, *added) if b in used))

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

    @property
    def has_tensor_memory(self) -> bool:
        return self.instruction.family == tcgen05.FAMILY

    @property
    def ping_pong(self) -> bool:
        """Whether each warpgroup has tiles of its own."""
        return any(marks.value(loop, marks.PING_PONG, 0) for loop in self.loops(marks.STAGES))

    @property
    def issued_for(self) -> int:
        """The blocks that one MMA serves."""
        return 2 if self.instruction.modifier == tcgen05.PAIR else 1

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


def kernel_pass(transform: Callable[[Kernel], Kernel]) -> Any:
    """A function on kernels as a TVM pass, named after it."""

    def run(func: Any, _mod: Any, _context: Any) -> Any:
        def on_loop(loop: Any) -> Any:
            return (
                transform(Kernel.parse(loop, func.attrs["target"])).stmt() if Kernel.matches(loop) else loop
            )

        return func.with_body(rewrite(func.body, tirx.For, on_loop))

    return tirx.transform.prim_func_pass(run, 0, "fp8." + transform.__name__.title().replace("_", ""))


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


def calls(root: Any, op: Any) -> list[Any]:
    return find(root, tvm.ir.Call, op.matches)


def rewrite_calls(root: Stmt, op: Any, rule: Callable[..., Any]) -> Stmt:
    """Replaces each statement that calls `op` by `rule(*arguments)`."""
    return rewrite(root, tirx.Evaluate, lambda s: seq(rule(*s.value.args)) if op.matches(s) else s)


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
