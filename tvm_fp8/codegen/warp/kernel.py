"""One kernel as the passes of this package see it, and the two forms of tile code in it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, NamedTuple, Protocol

import tvm
from tvm import tirx

from ... import ir
from ...errors import Error
from ...hardware.targets import Architecture
from ...ir import Buffer, Expr, Stmt
from ...tensor_intrin.instruction import MatrixInstruction, Operand
from ...tensor_intrin.ops import MMA_SYNC
from ...tensor_intrin.synchronous import LANES, synchronous_instruction

THREAD_TAGS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
WORD = 4  # bytes in a register


class Place(NamedTuple):
    """An element of a buffer; mostly the first of a tile."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @staticmethod
    def of(access: Any) -> "Place":
        buffer = access.buffer if isinstance(access, tirx.BufferStore) else access.source
        return Place(buffer, tuple(access.indices))

    def moved(self, rows: Expr, columns: Expr) -> "Place":
        *lead, row, column = self.indices
        return Place(self.buffer, (*lead, row + rows, column + columns))

    def load(self, lanes: int = 1) -> Expr:
        return self.buffer[self._vector(lanes)]

    def store(self, value: Expr, lanes: int = 1) -> Stmt:
        return tirx.BufferStore(self.buffer, value, self._vector(lanes))

    def address(self) -> Expr:
        return tirx.op.address_of(self.load())

    def _vector(self, lanes: int) -> tuple[Expr, ...]:
        *lead, last = self.indices
        last = tirx.const(last, "int32") if isinstance(last, int) else last
        return (*lead, tirx.Ramp(last, ir.like(last, 1), lanes) if lanes > 1 else last)


class Run(NamedTuple):
    """Neighbours along k that one lane loads together."""

    row: int  # where lane 0's run starts, from the corner of the tile that is being loaded
    column: int
    registers: list[Place]  # where they go, in order
    transposed: bool = False  # the tile lies in shared memory as [k, rows]


class Vendor(Protocol):
    """The instructions that differ between NVIDIA and AMD."""

    copies_asynchronously: ClassVar[bool]
    loads_transposed: ClassVar[bool]  # 16-bit operands whose rows lie across a tile in shared memory
    shared_scope: ClassVar[str]  # the one that can hold all of a block's shared memory
    most_threads: ClassVar[int]

    def load(self, operand: Operand, tile: Place, runs: list[Run], lane: Expr) -> Stmt:
        """Shared memory to registers."""

    def pack(self, operand: Operand, values: list[Expr], analyzer: Any) -> list[Expr]:
        """The registers that hold one lane's values of a tile."""

    def multiply(
        self, row: MatrixInstruction, d: list[Place], a: list[Place], b: list[Place], *scales: Place
    ) -> Stmt:
        """One MMA on registers. An operand that stays in shared memory is the corner of its tile."""


@dataclass(frozen=True)
class Mma:
    """A call of `MMA_SYNC`."""

    row: MatrixInstruction
    d: Place
    a: Place
    b: Place
    scales: tuple[Place, ...]

    @staticmethod
    def of(stmt: Stmt) -> "Mma":
        name, *addresses = stmt.value.args
        d, a, b, *scales = (Place.of(x.args[0]) for x in addresses)
        return Mma(synchronous_instruction(str(name.value)), d, a, b, tuple(scales))

    @property
    def inputs(self) -> list[tuple[Place, Operand]]:
        return [
            *zip((self.a, self.b, *self.scales), (self.row.a, self.row.b, *self.row.scales), strict=False)
        ]


@dataclass(frozen=True)
class Nest:
    """`for outer: for inner: [if guard:] store`, under an annotation."""

    outer: Any
    inner: Any
    guard: Expr | None
    store: Any

    @staticmethod
    def of(loop: Any) -> "Nest":
        inner = loop.body
        if not isinstance(inner, tirx.For):  # TVM has removed a loop of one iteration
            var = tirx.Var("unit", ir.dtype_of(loop.loop_var))
            inner = tirx.For(var, ir.like(var, 0), ir.like(var, 1), tirx.ForKind.SERIAL, inner)
        body, guards = inner.body, []
        while isinstance(body, tirx.IfThenElse) and body.else_case is None:
            guards.append(body.condition)
            body = body.then_case
        plain = all(ir.static(f.min) == 0 and ir.static(f.extent) is not None for f in (loop, inner))
        if not plain or not isinstance(body, tirx.BufferStore):
            raise refusal(loop, "a tile must be two loops of constant extent around one store")
        return Nest(loop, inner, ir.all_of(guards), body)

    def with_value(self, value: Expr) -> Stmt:
        store = ir.when(self.guard, Place.of(self.store).store(value))
        return map_children(self.outer, lambda _: map_children(self.inner, lambda _: store))

    @property
    def accesses(self) -> list[Place]:
        return [Place.of(x) for x in (self.store, *ir.find(self.store.value, ir.Load))]

    @property
    def transposes(self) -> bool:
        """Of a copy: whether its outer loop walks the source's last axis."""
        return ir.uses(self.store.value.indices[-1], self.outer.loop_var)


@dataclass(frozen=True)
class Kernel:
    """The outermost launch of a kernel, with all that is under it."""

    body: Stmt
    arch: Architecture
    vendor: Vendor

    def with_body(self, body: Stmt) -> "Kernel":
        return replace(self, body=body)

    @functools.cached_property
    def launches(self) -> dict[str, tuple[Any, Expr]]:
        return launches(self.body)

    @property
    def lane(self) -> Expr:
        return self.launches["threadIdx.x"][0]

    @property
    def thread_vars(self) -> list[Any]:
        return [self.launches[tag][0] for tag in THREAD_TAGS if tag in self.launches]

    @property
    def threads(self) -> int:
        return prod(int(self.launches[tag][1]) for tag in THREAD_TAGS if tag in self.launches)

    @property
    def thread(self) -> Expr:
        """This thread's number in its block."""
        number: Expr = 0
        for var, extent in (self.launches[tag] for tag in THREAD_TAGS[::-1] if tag in self.launches):
            number = number * extent + var
        return number

    @functools.cached_property
    def analyzer(self) -> tvm.sym.Analyzer:
        """Knows the range of every loop and thread variable."""
        analyzer = tvm.sym.Analyzer()
        ranges = {var: (0, extent) for var, extent in self.launches.values()}
        ranges |= {loop.loop_var: (loop.min, loop.extent) for loop in ir.find(self.body, tirx.For)}
        for var, (start, extent) in ranges.items():
            if ir.static(extent) != 0:
                analyzer.bind(var, tvm.ir.Range.from_min_extent(ir.like(var, start), ir.like(var, extent)))
        return analyzer

    def variable(self, name: str, extent: int, model: Expr) -> Any:
        """A new loop variable of `model`'s type, known to the analyzer."""
        var = tirx.Var(name, ir.dtype_of(model))
        self.analyzer.bind(var, tvm.ir.Range(ir.like(var, 0), ir.like(var, extent)))
        return var

    def divisible(self, value: Expr, divisor: int) -> bool:
        return bool(self.analyzer.can_prove(value % divisor == 0))

    def vectorizable(self, place: Place, guard: Expr | None, column: Any, lanes: int, extent: int) -> bool:
        """Whether each `lanes` steps of `column` reach one aligned piece of `place`, under one guard."""
        if extent % lanes or not place.indices:
            return False
        piece = self.variable("piece", max(extent // lanes, 2), column)
        step = self.variable("step", lanes, column)
        offset, strides = place.buffer.elem_offset, place.buffer.strides
        for axis, index in enumerate(place.indices):
            offset = offset + index * (
                strides[axis] if len(strides) else prod(place.buffer.shape[axis + 1 :])
            )
        start = self.analyzer.simplify(ir.substitute(offset, {column: piece * lanes + step}) - step)
        if ir.uses(start, step) or ir.uses(list(place.indices[:-1]), column):
            return False
        if guard is not None:
            guard = self.analyzer.simplify(ir.substitute(guard, {column: piece * lanes + step}), 3)
            if ir.uses(guard, step):
                return False
        return self.divisible(start, lanes) and place.buffer.data_alignment >= lanes * width(place.buffer)


def launches(stmt: Stmt) -> dict[str, tuple[Any, Expr]]:
    """The variable and the extent of each thread tag."""
    return {str(x.node.thread_tag): (x.node.var, x.value) for x in ir.find(stmt, tirx.AttrStmt, is_launch)}


def is_launch(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent"


def annotated(stmt: Stmt, key: str) -> bool:
    return isinstance(stmt, tirx.For) and key in stmt.annotations


def is_collective(stmt: Stmt) -> bool:
    """Whether all lanes run this statement together, on one tile."""
    return annotated(stmt, LANES) or MMA_SYNC.matches(stmt)


def instruction_of(stmt: Stmt) -> MatrixInstruction:
    """The instruction that a collective statement belongs to."""
    return (
        synchronous_instruction(str(stmt.annotations[LANES])) if annotated(stmt, LANES) else Mma.of(stmt).row
    )


def is_shared(buffer: Buffer) -> bool:
    return bool(buffer.scope().startswith("shared"))


def width(buffer: Buffer) -> int:
    """The bytes of an element."""
    return ir.unpacked_size(buffer.dtype)


def new_buffer(shape: Any, dtype: str, name: str, scope: str) -> Buffer:
    return tirx.decl_buffer(tuple(shape), dtype, name, scope=scope, layout=None)


def loop(
    var: Any, extent: Expr, *body: Any, kind: int = tirx.ForKind.UNROLLED, annotations: Any = None
) -> Stmt:
    return tirx.For(var, ir.like(var, 0), ir.like(var, extent), kind, ir.seq(*body), annotations=annotations)


def clamped(load: Any) -> Expr:
    """Safe to evaluate outside its guard."""
    pairs = zip(load.indices, load.source.shape, strict=True)
    return load.source[tuple(tirx.max(tirx.min(index, extent - 1), 0) for index, extent in pairs)]


def can_transpose(vendor: Vendor, row: MatrixInstruction) -> bool:
    """Whether this instruction's operands can be loaded from tiles that lie as [k, rows]."""
    return vendor.loads_transposed and ir.itemsize(row.a.dtype) == ir.itemsize(row.b.dtype) == 2


def load_runs(operand: Operand, tile: Place, runs: list[Run], lane: Expr) -> Stmt:
    """Each lane reads its runs with ordinary vector loads."""
    assert operand.layout
    (row, column), parts = operand.layout.coordinate(lane, 0), []
    for run in runs:
        count = len(run.registers)
        words = new_buffer((count,), "uint32", "run", "local")
        elements = tile.moved(run.row + row, run.column + column).load(count * WORD // width(tile.buffer))
        parts += [
            tirx.AllocBuffer(words),
            Place(words, (0,)).store(tirx.reinterpret(f"uint32x{count}", elements), count),
            *[register.store(words[at]) for at, register in enumerate(run.registers)],
        ]
    return ir.seq(*parts)


def barrier() -> Stmt:
    return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def refusal(where: Any, rule: str) -> Error:
    """`where` is the offending loop, or the innermost loop around the offence."""
    place = f"loop {where.loop_var.name}" if isinstance(where, tirx.For) else "the kernel's top level"
    return Error(f"cannot lower {place}: {rule}")


def children(stmt: Stmt) -> list[Stmt]:
    if isinstance(stmt, tirx.SeqStmt):
        return list(stmt.seq)
    if isinstance(stmt, tirx.IfThenElse):
        return [stmt.then_case] + ([stmt.else_case] if stmt.else_case is not None else [])
    return [stmt.body] if isinstance(stmt, tirx.For | tirx.While | tirx.AttrStmt) else []


def map_children(stmt: Stmt, rule: Callable[[Stmt], Stmt]) -> Stmt:
    """`stmt` with `rule` applied one level down: the step of a rewrite that goes from the top."""
    new = [rule(child) for child in children(stmt)]
    if isinstance(stmt, tirx.SeqStmt):
        return ir.seq(*new)
    if isinstance(stmt, tirx.IfThenElse):
        return tirx.IfThenElse(stmt.condition, new[0], new[1] if len(new) > 1 else None)
    if isinstance(stmt, tirx.For):
        extras = stmt.thread_binding, stmt.annotations, stmt.step
        return tirx.For(stmt.loop_var, stmt.min, stmt.extent, stmt.kind, new[0], *extras)
    if isinstance(stmt, tirx.While):
        return tirx.While(stmt.condition, new[0])
    if isinstance(stmt, tirx.AttrStmt):
        return tirx.AttrStmt(stmt.node, stmt.attr_key, stmt.value, new[0])
    return stmt
