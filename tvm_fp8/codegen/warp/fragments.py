"""Deals whole tiles out to the registers of their lanes.

A fragment buffer of [..., rows, columns] becomes, in each thread, [..., tiles down, tiles across, registers].
One rule maps any elementwise nest onto them: the filling, the promotion, the scales and the epilogue.
"""

from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from tvm import tirx

from ... import ir
from ...hardware.formats import FORMATS
from ...ir import Buffer, Expr, Stmt
from ...legalize.packing import HIGH_FIRST
from ...tensor_intrin.instruction import MatrixInstruction, Operand
from ...tensor_intrin.layout import COLUMN, FragmentLayout
from ...tensor_intrin.ops import MMA_SYNC
from ...tensor_intrin.synchronous import LANES
from .kernel import (
    WORD,
    Kernel,
    Mma,
    Nest,
    Place,
    Run,
    annotated,
    can_transpose,
    clamped,
    instruction_of,
    is_shared,
    loop,
    map_children,
    new_buffer,
    refusal,
)
from .registers import Reader
from .verify import collectives, computed_operands, leaves, loads_operand, nearest_loop

_MOST_ELEMENTS = 1024  # of a fragment, in one thread: 256 registers of four bytes


@dataclass(frozen=True)
class Fragment:
    operand: Operand
    registers: Buffer
    user: str  # the first instruction that gave it this layout

    @property
    def layout(self) -> FragmentLayout:
        assert self.operand.layout
        return self.operand.layout

    def of_tile(self, tile: tuple[Expr, ...]) -> list[Place]:
        return [Place(self.registers, (*tile, at)) for at in range(int(self.registers.shape[-1]))]


def distribute_fragments(kernel: Kernel) -> Stmt:
    """Replaces each tile of registers, and each statement on it, with one lane's share.

        c_global_local = T.alloc_local((16, 8), "int32", ...)
        a_shared_dyn_local[ax0, ax1] = a_shared_dyn[...]
        T.fp8.mma_sync("mma_m16n8k32_s8_s8", T.address_of(c_global_local[0, 0]), ...)
        c[ax0, ax1] = c_global_local[ax0, ax1]
    ->
        c_global_local = T.alloc_local((1, 1, 4), "uint32", ...)
        T.ptx.ldmatrix(a_shared_dyn_local[0, 0, 0], ..., a_shared_dyn_local[0, 0, 3], ...)
        T.ptx.mma(c_global_local[0, 0, 0], ..., c_global_local[0, 0, 3], ...)
        c[i * 16 + (lane // 4 % 8 + ...), j * 8 + (lane % 4 * 2 + ...] = results[T.Ramp(0, 1, 2)]
    """
    kernel = kernel.with_body(_unroll_computed(kernel.body))
    return _Distributor(kernel).visit(kernel.body, None)


def _unroll_computed(body: Stmt) -> Stmt:
    """The steps of K then shift by constants, and can share the words that they read."""
    fragments = {Nest.of(x).store.buffer for x in computed_operands(body)}

    def computes(stmt: Stmt) -> bool:
        return annotated(stmt, LANES) and Nest.of(stmt).store.buffer in fragments

    def unroll(stmt: Any) -> Stmt:
        parts = ir.statements(stmt.body)
        if stmt.kind != tirx.ForKind.UNROLLED or not any(map(computes, parts)):
            return stmt
        step = ir.seq(*[x for x in parts if not isinstance(x, tirx.AllocBuffer)])
        steps = [ir.substitute(step, {stmt.loop_var: stmt.min + at}) for at in range(int(stmt.extent))]
        return ir.seq(*[x for x in parts if isinstance(x, tirx.AllocBuffer)], *steps)

    return ir.rewrite(body, tirx.For, unroll) if fragments else body


class _Distributor:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.fragments: dict[Buffer, Fragment] = {}
        self.indexing: list[Expr] = []  # the indices of registers
        self.computed, found = set(computed_operands(kernel.body)), list(collectives(kernel.body))
        for stmt, row, where in found:
            if MMA_SYNC.matches(stmt):
                mma = Mma.of(stmt)
                for place, operand in ((mma.d, row.d), *mma.inputs):
                    if operand.layout:
                        self.declare(place.buffer, operand, row, where)
        for stmt, row, where in found:
            if annotated(stmt, LANES) and not (stmt in self.computed or loads_operand(row, Nest.of(stmt))):
                for place in Nest.of(stmt).accesses:
                    if place.buffer.scope() == "local":
                        self.declare(place.buffer, Operand(str(place.buffer.dtype), row.d.layout), row, where)
        self.check_uses()

    def declare(self, buffer: Buffer, operand: Operand, row: MatrixInstruction, where: Any) -> None:
        assert operand.layout
        if known := self.fragments.get(buffer):
            if known.operand != operand:
                raise refusal(
                    where,
                    f"{buffer.name} is laid out for {known.user}, and {row.name} needs another layout: "
                    "take all intrinsics from one group",
                )
            return
        # TVM cuts a tile down to its matrix, which may leave `min(m, 64)`.
        shape = [int(self.kernel.analyzer.const_int_bound(extent).max_value) for extent in buffer.shape]
        m, n = operand.layout.shape
        if buffer.scope() != "local" or str(buffer.dtype) != operand.dtype:
            raise refusal(where, f'{row.name} needs {buffer.name} to be {operand.dtype} in the scope "local"')
        if len(shape) < 2 or prod(shape) > _MOST_ELEMENTS * operand.layout.threads:
            raise refusal(
                where, f"{buffer.name} must be a tile that fits in registers: compute it further in"
            )
        # Sums are addressed one by one; operands only as words.
        packed = operand.layout != row.d.layout
        size = ir.bits(operand.dtype) if operand.packed else 8 * ir.unpacked_size(operand.register_dtype)
        count = ir.ceil_div(operand.layout.values * size, 8 * WORD) if packed else None
        tiles = *shape[:-2], ir.ceil_div(shape[-2], m), ir.ceil_div(shape[-1], n)
        dtype = "uint32" if packed or operand.dtype == "int32" else operand.dtype  # as `T.ptx` wants them
        registers = new_buffer((*tiles, count or operand.layout.values), dtype, buffer.name, "local")
        self.fragments[buffer] = Fragment(operand, registers, row.name)

    def check_uses(self) -> None:
        for stmt, above in leaves(self.kernel.body):
            if isinstance(stmt, tirx.AllocBuffer) or annotated(stmt, LANES) or MMA_SYNC.matches(stmt):
                continue
            conditions = [x.condition for x in above if isinstance(x, tirx.IfThenElse)]
            for var in ir.find([stmt, *conditions], ir.Var):
                if var in self.fragments:
                    raise refusal(
                        nearest_loop(stmt, above),
                        f"{var.name} is spread over the lanes of {self.fragments[var].user}, and this loop "
                        f"touches it element by element: tensorize it, or annotate its row loop with {LANES}",
                    )

    def visit(self, stmt: Stmt, where: Any) -> Stmt:
        if self.computed.intersection(parts := ir.statements(stmt)):
            reader, done = Reader(self.kernel), []
            for part in parts:
                if ir.find(part, tirx.BufferStore, lambda store: is_shared(store.buffer)):
                    reader = Reader(self.kernel)
                done.append(self.compute(part, reader) if part in self.computed else self.visit(part, where))
            return ir.seq(*done)
        if isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in self.fragments:
            return tirx.AllocBuffer(self.fragments[stmt.buffer].registers)
        if MMA_SYNC.matches(stmt):
            return self.multiply(Mma.of(stmt), where)
        if annotated(stmt, LANES):
            row, nest = instruction_of(stmt), Nest.of(stmt)
            return self.load(row, nest) if loads_operand(row, nest) else self.elementwise(row, nest)
        new = map_children(
            stmt, lambda child: self.visit(child, stmt if isinstance(stmt, tirx.For) else where)
        )
        if isinstance(new, tirx.For) and ir.uses(self.indexing, new.loop_var):  # registers have no address
            return tirx.For(new.loop_var, new.min, new.extent, tirx.ForKind.UNROLLED, new.body)
        return new

    def tile(self, corner: Place, where: Any) -> tuple[Expr, ...]:
        """Which tile of its fragment starts at `corner`."""
        *lead, row, column = corner.indices
        m, n = self.fragments[corner.buffer].layout.shape
        if not (self.kernel.divisible(row, m) and self.kernel.divisible(column, n)):
            raise refusal(where, f"a tile of {corner.buffer.name} must start at a multiple of {m}×{n}")
        tile = (*lead, self.kernel.analyzer.simplify(row // m), self.kernel.analyzer.simplify(column // n))
        self.indexing += tile
        return tile

    def multiply(self, mma: Mma, where: Any) -> Stmt:
        d, a, b, *scales = (
            self.fragments[place.buffer].of_tile(self.tile(place, where)) if operand.layout else [place]
            for place, operand in ((mma.d, mma.row.d), *mma.inputs)
        )
        return self.kernel.vendor.multiply(mma.row, d, a, b, *[word for (word,) in scales])

    def corner(self, place: Place, rows: Any, columns: Any) -> Place | None:
        """Where `place` starts, if the two loops step through its last two axes."""
        if len(place.indices) < 2:
            return None
        # TVM has put zero for the variable of a loop that runs once.
        start = place.moved(*[0 if int(f.extent) == 1 else -f.loop_var for f in (rows, columns)])
        indices = tuple(self.kernel.analyzer.simplify(index) for index in start.indices)
        return (
            None if ir.uses(list(indices), rows.loop_var, columns.loop_var) else Place(place.buffer, indices)
        )

    def load(self, row: MatrixInstruction, nest: Nest) -> Stmt:
        transposed = nest.transposes and can_transpose(self.kernel.vendor, row)
        sink = self.corner(nest.accesses[0], nest.outer, nest.inner)
        source = self.corner(
            nest.accesses[1], *(nest.inner, nest.outer) if transposed else (nest.outer, nest.inner)
        )
        fragment = self.fragments.get(nest.store.buffer)
        if fragment is None or fragment.operand not in (row.a, row.b):
            raise refusal(
                nest.outer,
                f"{nest.store.buffer.name} is loaded for {row.name}, but is no operand of it: "
                "take all intrinsics from one group",
            )
        (m, k), rows, columns = fragment.layout.shape, int(nest.outer.extent), int(nest.inner.extent)
        if sink is None or source is None or nest.guard is not None or rows % m or columns % k:
            raise refusal(
                nest.outer, f"a load must copy whole {m}×{k} tiles with k innermost: pad the matmul"
            )
        *lead, down, across = self.tile(sink, nest.outer)
        runs = []
        for i, j in product(range(rows // m), range(columns // k)):
            registers = fragment.of_tile((*lead, down + i, across + j))
            for (r, c), words in _runs(fragment.operand).items():
                runs.append(Run(i * m + r, j * k + c, [registers[word] for word in words], transposed))
        return self.kernel.vendor.load(fragment.operand, source, runs, self.kernel.lane)

    def compute(self, stmt: Stmt, reader: Reader) -> Stmt:
        """Each lane evaluates the elements that it holds."""
        row, nest = instruction_of(stmt), Nest.of(stmt)
        fragment, variables = self.fragments[nest.store.buffer], (nest.outer.loop_var, nest.inner.loop_var)
        operand, layout = fragment.operand, fragment.layout
        sink = self.corner(nest.accesses[0], nest.outer, nest.inner)
        (m, k), rows, columns = layout.shape, int(nest.outer.extent), int(nest.inner.extent)
        if sink is None or nest.guard is not None or rows % m or columns % k:
            raise refusal(stmt, f"an operand must be computed in whole {m}×{k} tiles: pad the matmul")
        if any(x.buffer in self.fragments for x in nest.accesses[1:]):
            raise refusal(stmt, f"{nest.store.buffer.name} is computed from a tile that other lanes hold")
        # If both operands have neighbours exchanged, as in memory, the sum is the same.
        exchange = operand.packed and all(FORMATS[x.dtype] in HIGH_FIRST for x in (row.a, row.b))
        (*lead, down, across), parts = self.tile(sink, stmt), []
        for i, j in product(range(rows // m), range(columns // k)):
            places = [layout.coordinate(self.kernel.lane, at ^ exchange) for at in range(layout.values)]
            points = [dict(zip(variables, (i * m + r, j * k + c), strict=True)) for r, c in places]
            values = [reader.value(ir.substitute(nest.store.value, point)) for point in points]
            parts += reader.take_loads()
            registers = fragment.of_tile((*lead, down + i, across + j))
            parts += map(
                Place.store, registers, self.kernel.vendor.pack(operand, values, self.kernel.analyzer)
            )
        return ir.seq(*parts)

    def elementwise(self, row: MatrixInstruction, nest: Nest) -> Stmt:
        kernel, layout = self.kernel, row.d.layout
        assert layout
        held = [place for place in nest.accesses if place.buffer in self.fragments]
        for rows, columns in ((nest.outer, nest.inner), (nest.inner, nest.outer)):
            if all(self.corner(place, rows, columns) for place in held):
                break
        else:
            raise refusal(nest.outer, "its two loops must step through the rows and columns of each fragment")
        (m, n), sink = layout.shape, Place.of(nest.store)
        height, length = int(rows.extent), int(columns.extent)
        # A lane's neighbouring sums go to memory as one vector, where that is aligned.
        first = layout.value_digits[0]
        together = first.extent if (first.axis, first.stride) == (COLUMN, 1) else 1
        if sink.buffer in self.fragments or not kernel.vectorizable(
            sink, nest.guard, columns.loop_var, together, length
        ):
            together = 1
        extents = ir.ceil_div(height, m), ir.ceil_div(length, n), layout.values // together
        i, j, group = (kernel.variable(*pair, rows.loop_var) for pair in zip("ijv", extents, strict=True))

        def register(place: Place, value: Expr) -> Place:
            corner = self.corner(place, rows, columns)
            assert corner
            *lead, down, across = self.tile(corner, nest.outer)
            # TVM has cut the fragment short where the guard keeps a tile's end from being stored.
            registers = self.fragments[place.buffer].registers
            tile = map(tirx.min, (down + i, across + j), [extent - 1 for extent in registers.shape[-3:-1]])
            return Place(registers, (*lead, *tile, value))

        # TVM shortens a loop that the whole matrix does not fill.
        ends = [f.loop_var < f.extent for f, size in ((rows, m), (columns, n)) if int(f.extent) % size]
        guard = ir.all_of([nest.guard, *ends])

        def at(step: int, root: Any) -> Any:
            """`root` for one of the sums that go together."""
            r, c = layout.coordinate(kernel.lane, group * together)
            return ir.substitute(root, {rows.loop_var: i * m + r, columns.loop_var: j * n + c + step})

        def value(step: int) -> Expr:
            def read(load: Any) -> Expr:
                if load.source in self.fragments:
                    return _as(ir.dtype_of(load), register(Place.of(load), group * together + step).load())
                return load if guard is None else clamped(load)

            return at(step, ir.rewrite(nest.store.value, ir.Load, read))

        # Only the store is guarded. Under a branch each, the loads of a scale could be neither shared nor
        # overlapped.
        results = new_buffer((together,), str(sink.buffer.dtype), "results", "local")
        wanted = None if guard is None else at(0, guard)
        if sink.buffer in self.fragments:
            cell = register(sink, group)
            staged = any(is_shared(x.buffer) for x in nest.accesses)  # LLVM would sink those into a branch
            store = (_choose if staged else _store)(wanted, cell, _as(str(cell.buffer.dtype), results[0]))
        else:
            store = _store(
                wanted, Place.of(at(0, sink.load())), Place(results, (0,)).load(together), together
            )
        body = ir.seq(
            tirx.AllocBuffer(results),
            *[Place(results, (step,)).store(value(step)) for step in range(together)],
            store,
        )
        return loop(i, extents[0], loop(j, extents[1], loop(group, extents[2], body)))


def _store(guard: Expr | None, place: Place, value: Expr, lanes: int = 1) -> Stmt:
    return ir.when(guard, place.store(value, lanes))


def _choose(guard: Expr | None, place: Place, value: Expr) -> Stmt:
    """The same with no branch. TVM would make one of a `Select` between loads."""
    if guard is None:
        return place.store(value)
    new, old = (tirx.Var(name, ir.dtype_of(value)) for name in ("updated", "kept"))
    return ir.seq(
        tirx.Bind(new, value), tirx.Bind(old, place.load()), place.store(tirx.Select(guard, new, old))
    )


def _as(dtype: str, value: Expr) -> Expr:
    """The same bits. Not a cast, since the simplifier takes what comes from uint32 to be positive."""
    return value if ir.dtype_of(value) == dtype else tirx.reinterpret(dtype, value)


def _runs(operand: Operand) -> dict[tuple[int, int], list[int]]:
    """For each stretch of a row that lane 0 holds: where it starts, and its registers in the order of k."""
    assert operand.layout
    value_at = {operand.layout.coordinate(0, value): value for value in range(operand.layout.values)}
    per_word = WORD // ir.unpacked_size(operand.register_dtype)
    runs: dict[tuple[int, int], list[int]] = {}
    for (row, column), value in sorted(value_at.items()):
        if (row, column - 1) not in value_at:
            words = runs[row, column] = []
        if value % per_word == 0:
            words.append(value // per_word)
    # In the order of the registers: ldmatrix fills neighbouring ones, and any other order costs moves.
    return dict(sorted(runs.items(), key=lambda run: run[1]))
