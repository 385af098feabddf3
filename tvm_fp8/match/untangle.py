"""Rewrites the loop nests of a function as plain stages: one store a nest, and one writer a buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import PrimType

from ..ir import (
    Buffer,
    Call,
    Expr,
    Load,
    Stmt,
    Var,
    find,
    op_name,
    rewrite,
    statements,
    static,
    substitute,
    uses,
)
from ..ir.blocks import Stage, make_nest, plain_stages, root_block, with_nests

_IMPURE = ("", "tirx.call_extern", "tirx.call_llvm_intrin", "tirx.tvm_call_packed")


class _Tangled(Exception):
    """The nest is scheduled, or does more than stages can say."""


@dataclass(frozen=True)
class _Store:
    """`for loops: buffer[indices] = value`."""

    loops: tuple[Any, ...]
    store: Any


def untangle(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives each store of a nest its own loops and block, wherever that keeps the meaning."""
    root = root_block(func)
    plain = [stage.nest for stage in plain_stages(func)]
    nests, allocated = [], [*root.alloc_buffers] if root else []
    for nest in statements(root.body if root else func.body):
        if any(nest.same_as(other) for other in plain):
            nests.append(nest)
            continue
        reader = _Reader()
        try:
            stores = list(reader.read(nest, (), {}))
            _check_independent(stores)
        except _Tangled:
            if root is None:
                return func
            nests.append(nest)
        else:
            nests += map(_as_nest, stores)
            allocated += reader.expanded
    return with_nests(func, rewrite(nests, s_tir.SBlock, _not_named_root), allocated)


def _not_named_root(block: Any) -> Any:
    """A schedule can reach the root block only by its name."""
    if block.name_hint != "root":
        return block
    parts = (block.body, block.init, block.alloc_buffers, block.match_buffers, block.annotations)
    return s_tir.SBlock(block.iter_vars, block.reads, block.writes, "root_", *parts)


def attach_inits(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a stage that fills a buffer the init of the reduction that goes on to update it."""
    stages = plain_stages(func)
    for stage in stages:
        filler, *between = _since_last_write(stages, stage) or [None]
        if (
            filler is None
            or not stage.reduction_axes
            or stage.block.init is not None
            or stage.guard is not None
        ):
            continue
        if not (filler.is_map and filler.fills_output and stage.fills_output) or filler.loads(stage.output):
            continue
        if not any(x.loads(stage.output) or filler.loads(x.output) for x in between):
            start = filler.inline_into(tirx.BufferLoad(stage.output, stage.store.indices))
            return attach_inits(with_stages(func, {filler: [], stage: [restated(stage, stage.store, start)]}))
    return func


def one_writer_each(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Where a stage updates a buffer in place, the buffer's earlier contents move to a temporary."""
    stages = plain_stages(func)
    for stage in stages:
        earlier, *between = _since_last_write(stages, stage) or [None]
        if earlier is None:
            continue
        own = [*stage.store.indices]
        reads_own = all(tvm_ffi.structural_equal([*x.indices], own) for x in stage.loads(stage.output))
        if stage.is_map and reads_own and stage.fills_output and earlier.fills_output:
            if earlier.reduction_axes and earlier.block.init is None:
                continue
            temporary = tirx.decl_buffer(
                stage.output.shape, stage.output.dtype, f"{stage.output.name}_before"
            )
            new = {x: [_redirected(x, earlier, stage, temporary)] for x in (earlier, *between, stage)}
            return one_writer_each(with_stages(func, new, [temporary]))
    return func


def with_stages(
    func: tirx.PrimFunc, new: dict[Stage, list[Stmt]], allocated: Sequence[Buffer] = ()
) -> tirx.PrimFunc:
    """The function with other nests in the place of some stages, and without unused temporaries."""
    root, by_nest = root_block(func), {stage.nest: nests for stage, nests in new.items()}
    nests = [part for nest in statements(root.body) for part in by_nest.get(nest, [nest])]
    used = set(find(nests, Var))
    return with_nests(func, nests, [x for x in (*root.alloc_buffers, *allocated) if x in used])


def _since_last_write(stages: list[Stage], stage: Stage) -> list[Any]:
    """The previous writer of the stage's output and all that follows it, unless some of that is scheduled."""
    before = [x for x in stages if x.position < stage.position]
    first = max((x.position for x in before if x.output.same_as(stage.output)), default=stage.position)
    run = [x for x in before if x.position >= first]
    return run if len(run) == stage.position - first else []


def _redirected(stage: Stage, first: Stage, last: Stage, temporary: Buffer) -> Stmt:
    """The stage with the temporary for the contents that `first` writes and `last` replaces."""

    def swap(node: Any) -> Any:
        return rewrite(node, Var, lambda var: temporary if var.same_as(last.output) else var)

    if stage is not last and (stage is not first or first.reduction_axes):
        return swap(stage.nest)
    buffer, value = (
        (temporary, stage.store.value) if stage is first else (last.output, swap(stage.store.value))
    )
    return restated(stage, tirx.BufferStore(buffer, value, stage.store.indices))


def restated(stage: Stage, store: Any, start: Expr | None = None) -> Stmt:
    """A nest over the stage's spatial axes with another store; given a start, over its reduction too."""
    spatial = [axis for axis in stage.axes if not uses(stage.reduction_axes, axis)]
    reduce = [] if start is None else stage.reduction_axes

    def moved(node: Any) -> Any:
        return lambda *at: substitute(node, dict(zip(spatial + reduce, at, strict=True)))

    extents = [[stage.extent(axis) for axis in axes] for axes in (spatial, reduce)]
    return make_nest(stage.block.name_hint, extents[0], extents[1], moved(store), moved(start))


class _Reader:
    """Lists a nest's stores in terms of its loops. Local variables are inlined, or get an axis a loop."""

    def __init__(self) -> None:
        self.expanded: list[Buffer] = []
        self.scalars: dict[Buffer, Any] = {}  # the element that stands for each

    def read(self, stmt: Stmt, loops: tuple[Any, ...], names: dict[Any, Expr]) -> Iterator[_Store]:
        names, parts = dict(names), statements(stmt)
        for at, part in enumerate(parts):
            if isinstance(part, tirx.AllocBuffer):
                self._declare(part.buffer, loops, parts[at:], names)
            elif isinstance(part, tirx.Bind):
                self._name(part.var, part.value, parts[at + 1 :], names)
            elif isinstance(part, tirx.BufferStore) and part.buffer in names:
                self._name(part.buffer, part.value, parts[at + 1 :], names)
            elif isinstance(part, tirx.BufferStore):
                if _has_effects(part):
                    raise _Tangled
                place = self._resolve(tirx.BufferLoad(part.buffer, part.indices), names)
                yield _Store(
                    loops, tirx.BufferStore(place.source, self._resolve(part.value, names), place.indices)
                )
            elif isinstance(part, tirx.For) and _is_plain(part, loops):
                yield from self.read(part.body, (*loops, part), names)
            elif isinstance(part, s_tir.SBlockRealize):
                yield from self._read_block(part, loops, names)
            elif isinstance(part, tirx.IfThenElse) and part.else_case is None:
                yield from self._read_first_turn(
                    self._resolve(part.condition, names), part.then_case, loops, names
                )
            else:
                raise _Tangled

    def _read_block(self, realize: Any, loops: tuple[Any, ...], names: dict[Any, Expr]) -> Iterator[_Store]:
        block, values = realize.block, [self._resolve(x, names) for x in realize.iter_values]
        tiled = any(not isinstance(value, Var | tirx.IntImm) for value in values)
        if tiled or static(realize.predicate) != 1 or block.match_buffers or block.annotations:
            raise _Tangled
        names = names | {axis.var: value for axis, value in zip(block.iter_vars, values, strict=True)}
        for buffer in block.alloc_buffers:
            self._declare(buffer, loops, [block], names)
        if block.init is not None:
            summed = [names[x.var] for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce]
            yield from self._read_before(block.init, loops, summed, names)
        yield from self.read(block.body, loops, names)

    def _read_first_turn(
        self, condition: Expr, body: Stmt, loops: tuple[Any, ...], names: dict[Any, Expr]
    ) -> Iterator[_Store]:
        """`if k == 0: C[i, j] = 0`."""
        if not (isinstance(condition, tirx.EQ) and isinstance(condition.a, Var) and static(condition.b) == 0):
            raise _Tangled
        opens = loops and statements(loops[-1].body)[0]
        if not (isinstance(opens, tirx.IfThenElse) and opens.then_case.same_as(body)):
            raise _Tangled
        if not condition.a.same_as(loops[-1].loop_var):
            raise _Tangled
        yield from self._read_before(body, loops, [condition.a], names)

    def _read_before(
        self, body: Stmt, loops: tuple[Any, ...], skipped: list[Expr], names: dict[Any, Expr]
    ) -> Iterator[_Store]:
        outer = tuple(loop for loop in loops if not uses(skipped, loop.loop_var))
        for found in self.read(body, outer, names):
            if uses(found.store, *find(skipped, Var)):
                raise _Tangled
            yield found

    def _declare(
        self, buffer: Buffer, loops: tuple[Any, ...], scope: list[Any], names: dict[Any, Expr]
    ) -> None:
        if any(static(extent) != 1 for extent in buffer.shape) or not loops:
            raise _Tangled
        stores = find(scope, tirx.BufferStore, lambda x: x.buffer.same_as(buffer))
        if len(stores) == 1 and any(stores[0].same_as(part) for part in scope):
            names[buffer] = None
            return
        self.expanded.append(tirx.decl_buffer([loop.extent for loop in loops], buffer.dtype, buffer.name))
        self.scalars[buffer] = tirx.BufferLoad(self.expanded[-1], [loop.loop_var for loop in loops])

    def _name(self, name: Any, value: Expr, rest: list[Stmt], names: dict[Any, Expr]) -> None:
        """A name can be inlined if nothing that it reads is stored before its last use."""
        if _has_effects(value):
            raise _Tangled
        names[name] = self._resolve(value, names)
        read = {load.source for load in find([value, names[name]], Load)}
        users = [
            at for at, part in enumerate(rest) if not isinstance(part, tirx.BufferStore) or at + 1 < len(rest)
        ]
        if any(store.buffer in read for store in find([rest[at] for at in users], tirx.BufferStore)):
            raise _Tangled

    def _resolve(self, expr: Expr, names: dict[Any, Expr]) -> Expr:
        def local(load: Any) -> Expr:
            if load.source in names and names[load.source] is None:
                raise _Tangled  # read before it is set
            return names.get(load.source, self.scalars.get(load.source, load))

        variables = {name: x for name, x in names.items() if not isinstance(name.ty, tirx.BufferType)}
        return rewrite(substitute(expr, variables), Load, local)


def _has_effects(node: Any) -> bool:
    """Whether it calls something whose order may matter, or that reaches memory by a pointer."""
    calls = find(node, Call)
    return any(op_name(x) in _IMPURE or not isinstance(x.ty, PrimType) for x in calls)


def _is_plain(loop: Any, outer: tuple[Any, ...]) -> bool:
    serial = loop.kind == tirx.ForKind.SERIAL and not loop.annotations and loop.step is None
    fixed = not uses(loop.extent, *(x.loop_var for x in outer)) and not find(loop.extent, Load)
    return serial and fixed and static(loop.min) == 0


def _check_independent(stores: list[_Store]) -> None:
    """Loops can be split and reordered if each of their turns has its own element of all that is written."""
    for writer in stores:
        buffer, indices = writer.store.buffer, [*writer.store.indices]
        if not all(isinstance(index, Var | tirx.IntImm) for index in indices):
            raise _Tangled
        for other in stores:
            places = [[*x.indices] for x in find(other.store, Load, lambda x: x.source.same_as(buffer))]  # noqa: B023
            places += [[*other.store.indices]] if other.store.buffer.same_as(buffer) else []
            shared = [loop.loop_var for loop in writer.loops if other is not writer and loop in other.loops]
            if places and not all(any(var.same_as(index) for index in indices) for var in shared):
                raise _Tangled
            for place in places:
                pairs = [
                    (x, y) for x, y in zip(place, indices, strict=True) if other is writer or uses(y, *shared)
                ]
                if not all(tvm_ffi.structural_equal(x, y) for x, y in pairs):
                    raise _Tangled


def _as_nest(found: _Store) -> Stmt:
    """A store that some loop repeats is a reduction that starts from what the buffer holds."""
    store = found.store
    spatial = [loop for loop in found.loops if uses(store.indices, loop.loop_var) or static(loop.extent) == 1]
    repeated = [loop for loop in found.loops if loop not in spatial]
    variables = [loop.loop_var for loop in (*spatial, *repeated)]

    def body(*at: Expr) -> Stmt:
        return substitute(store, dict(zip(variables, at, strict=True)))

    extents = [[loop.extent for loop in loops] for loops in (spatial, repeated)]
    return make_nest(store.buffer.name, extents[0], extents[1], body, start=None)
