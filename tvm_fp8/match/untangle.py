"""Rewrites the loop nests of a function as plain stages: one store a nest, and one writer a buffer."""

from collections.abc import Iterator, Sequence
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
    find,
    like,
    rewrite,
    statements,
    static,
    substitute,
    uses,
    when,
)
from ..ir.blocks import Stage, make_nest, plain_stages, root_block, spans, top_nests, with_nests
from .effects import Effects, distinct_axes, effects_of, has_effects

_UNBOUNDED = 2**31 - 1


class _Tangled(Exception):
    """The nest is scheduled, or does more than stages can say."""


@dataclass(frozen=True)
class _Store:
    """`for loops: if guard: buffer[indices] = value`."""

    loops: tuple[Any, ...]
    store: Any
    guard: Expr | None = None

    def under(self, condition: Expr) -> "_Store":
        if find(self.guard, Load):
            raise _Tangled  # the condition may be what keeps that load within its buffer
        return _Store(self.loops, self.store, all_of((condition, self.guard)))


def untangle(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives each store of a nest its own loops and block, wherever that keeps the meaning."""
    root = root_block(func)
    plain = {stage.nest for stage in plain_stages(func)}
    nests, allocated = [], [*root.alloc_buffers] if root else []
    for nest in top_nests(func):
        if nest in plain or isinstance(nest, tirx.Bind):
            nests.append(nest)
            continue
        if isinstance(nest, tirx.AllocBuffer) and nest.buffer.scope() == "global" and not nest.annotations:
            allocated.append(nest.buffer)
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
    effects, new = effects_of(func), dict[Stage, list[Stmt]]()
    for stage in effects.stages:
        if not stage.reduction_axes or stage.block.init is not None:
            continue
        filler = _last_writer(effects, stage)
        if filler is None or not (filler.is_map and filler.fills_output) or filler.loads(stage.output):
            continue
        if not (_spans_output(stage) and stage.reads_in_place) or effects.accesses[filler.index].ordered:
            continue
        seen = any(filler.index < at < stage.index for at in effects.users[stage.output])
        if not (seen or effects.is_written(filler.inputs, filler.index, stage.index + 1)):
            start = filler.inline_into(tirx.BufferLoad(stage.output, stage.store.indices))
            new |= {filler: [], stage: [restated(stage, stage.block.body, start)]}
    return with_stages(func, new) if new else func


def one_writer_each(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Where a stage replaces all of a buffer's contents, the earlier ones move to a temporary.

    C = A @ B                      C_before = A @ B
    if j > i: C[i, j] = 0    ->    C[i, j] = 0 if j > i else C_before[i, j]
    """
    effects, temporaries = effects_of(func), []
    reads: dict[Stage, dict[Buffer, Buffer]] = {}
    writes: dict[Stage, Buffer] = {}
    for stage in effects.stages:
        earlier, buffer = _last_writer(effects, stage), stage.output
        if earlier is None or not (_replaces_output(earlier) and _replaces_output(stage)):
            continue
        if earlier.guard is not None and buffer not in reads.get(earlier, ()):
            continue
        users = [
            effects.stage_at.get(at) for at in effects.users[buffer] if earlier.index < at <= stage.index
        ]
        if all(user and not effects.accesses[user.index].ordered for user in users):
            temporaries.append(tirx.decl_buffer(buffer.shape, buffer.dtype, f"{buffer.name}_before"))
            writes[earlier] = temporaries[-1]
            for user in filter(None, users):
                reads.setdefault(user, {})[buffer] = temporaries[-1]
    new = {x: [_redirected(x, reads.get(x, {}), writes.get(x, x.output))] for x in (*reads, *writes)}
    return with_stages(func, new, temporaries) if new else func


def without_idle_stages(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Drops the stages that store nothing, or nothing that is read."""
    effects, idle = effects_of(func), set[int]()
    for stage in reversed(effects.stages):
        unread = effects.users[stage.output] <= {stage.index, *idle} and stage.output in effects.temporaries
        empty = 0 in map(static, stage.spatial_extents.values())
        if empty or (unread and not effects.views and not effects.accesses[stage.index].ordered):
            idle.add(stage.index)
    return with_stages(func, {effects.stage_at[at]: [] for at in idle})


def with_stages(
    func: tirx.PrimFunc, new: dict[Stage, list[Stmt]], allocated: Sequence[Buffer] = ()
) -> tirx.PrimFunc:
    """The function with other nests in the place of some stages, and without unused temporaries."""
    root, by_nest = root_block(func), {stage.nest: nests for stage, nests in new.items()}
    nests = [part for nest in statements(root.body) for part in by_nest.get(nest, [nest])]
    used = set(find(nests, Var))
    return with_nests(func, nests, [x for x in (*root.alloc_buffers, *allocated) if x in used])


def _last_writer(effects: Effects, stage: Stage) -> Stage | None:
    """The stage that wrote its output before it, unless that may have been used by another name since."""
    last = max((at for at in effects.writers[stage.output] if at < stage.index), default=-1)
    others = effects.aliases(stage.output)[1:]
    aliased = any(last < at < stage.index for other in others for at in effects.users[other])
    return None if aliased else effects.stage_at.get(last)


def _spans_output(stage: Stage) -> bool:
    return spans(stage.output, stage.store.indices, stage.spatial_extents)


def _replaces_output(stage: Stage) -> bool:
    """Whether each element of its output comes from at most that element's earlier value."""
    if not (_spans_output(stage) and stage.reads_in_place):
        return False
    if not stage.reduction_axes:
        return True
    return stage.guard is None and stage.starts_in_place and not uses(stage.block.init.value, stage.output)


def _redirected(stage: Stage, reads: dict[Buffer, Buffer], output: Buffer) -> Stmt:
    """The stage with other buffers for some of its inputs, and with this output."""

    def swap(node: Any, names: dict[Buffer, Buffer]) -> Any:
        return rewrite(node, Var, lambda var: names.get(var, var))

    if stage.reduction_axes:
        return swap(stage.nest, reads | {stage.output: output})
    if stage.output not in reads and output.same_as(stage.output):
        return swap(stage.nest, reads)
    value = stage.store.value
    if stage.guard is not None:
        value = tirx.if_then_else(stage.guard, value, tirx.BufferLoad(stage.output, stage.store.indices))
    return restated(stage, tirx.BufferStore(output, swap(value, reads), stage.store.indices))


def restated(stage: Stage, store: Any, start: Expr | None = None) -> Stmt:
    """A nest over the stage's spatial axes with another store; given a start, over its reduction too.

    The axes come in the order of the store. TVM bug: else `compute_inline` replaces one of extent 1 by zero.
    """
    stored = [index for index in stage.store.indices if index in stage.spatial_extents]
    spatial = (
        stored if len(set(stored)) == len(stored) == len(stage.spatial_extents) else [*stage.spatial_extents]
    )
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
                if has_effects(part):
                    raise _Tangled
                place = self._resolve(tirx.BufferLoad(part.buffer, part.indices), names)
                yield _Store(
                    loops, tirx.BufferStore(place.source, self._resolve(part.value, names), place.indices)
                )
            elif isinstance(part, tirx.For):
                yield from self._read_loop(part, loops, names)
            elif isinstance(part, s_tir.SBlockRealize):
                yield from self._read_block(part, loops, names)
            elif isinstance(part, tirx.IfThenElse):
                yield from self._read_branches(part, loops, names)
            else:
                raise _Tangled

    def _read_loop(self, loop: Any, loops: tuple[Any, ...], names: dict[Any, Expr]) -> Iterator[_Store]:
        """One whose extent depends on outer loops runs as far as it ever does, under a guard."""
        extent, var = self._resolve(loop.extent, names), loop.loop_var
        serial = loop.kind == tirx.ForKind.SERIAL and not loop.annotations and loop.step is None
        if not serial or static(loop.min) != 0 or find(extent, Load):
            raise _Tangled
        fixed = not uses(extent, *(x.loop_var for x in loops))
        most = extent if fixed else _upper_bound(extent, loops)
        stores = self.read(loop.body, (*loops, tirx.For(var, loop.min, most, loop.kind, loop.body)), names)
        for found in stores:
            if not fixed and not any(x.loop_var.same_as(var) for x in found.loops):
                raise _Tangled  # an init, which a loop of no turns would skip
            yield found if fixed else found.under(var < extent)

    def _read_block(self, realize: Any, loops: tuple[Any, ...], names: dict[Any, Expr]) -> Iterator[_Store]:
        block, values = realize.block, [self._resolve(x, names) for x in realize.iter_values]
        tiled = any(not isinstance(value, Var | tirx.IntImm) for value in values)
        if tiled or block.match_buffers or block.annotations:
            raise _Tangled
        predicate = self._resolve(realize.predicate, names)
        names = names | {axis.var: value for axis, value in zip(block.iter_vars, values, strict=True)}
        for buffer in block.alloc_buffers:
            self._declare(buffer, loops, [block], names)
        stores: list[_Store] = []
        if block.init is not None:
            summed = [x for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce]
            turns = [names[x.var] for x in summed]
            starts = all(static(x) == 0 or any(x.same_as(y.loop_var) for y in loops) for x in turns)
            if (
                not starts
                or any(static(x.dom.min) != 0 for x in summed)
                or uses(predicate, *find(turns, Var))
            ):
                raise _Tangled  # the init runs only where each of these axes has its first value
            stores += self._read_before(block.init, loops, turns, names)
        stores += self.read(block.body, loops, names)
        yield from stores if static(predicate) == 1 else _guarded(stores, predicate, loops)

    def _read_branches(self, stmt: Any, loops: tuple[Any, ...], names: dict[Any, Expr]) -> Iterator[_Store]:
        condition = self._resolve(stmt.condition, names)
        if _is_first_turn(stmt, condition, loops):
            yield from self._read_before(stmt.then_case, loops, [condition.a], names)
            return
        then, otherwise = (
            [] if x is None else [*self.read(x, loops, names)] for x in (stmt.then_case, stmt.else_case)
        )
        if (
            len(then) == len(otherwise) == 1
            and _store_alike(*then, *otherwise)
            and not has_effects(condition)
        ):
            store = then[0].store
            value = tirx.if_then_else(condition, store.value, otherwise[0].store.value)
            if len(then[0].loops) == len(otherwise[0].loops) == len(loops):
                yield _Store(loops, tirx.BufferStore(store.buffer, value, store.indices))
                return
        guarded = _guarded([*then, *otherwise], condition, loops)
        yield from guarded[: len(then)]
        yield from (found.under(tirx.Not(condition)) for found in otherwise)

    def _read_before(
        self, body: Stmt, loops: tuple[Any, ...], skipped: list[Expr], names: dict[Any, Expr]
    ) -> Iterator[_Store]:
        outer = tuple(loop for loop in loops if not uses(skipped, loop.loop_var))
        for found in self.read(body, outer, names):
            if uses([found.store, found.guard], *find(skipped, Var)):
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
        if has_effects(value):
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


def _upper_bound(extent: Expr, loops: tuple[Any, ...]) -> Expr:
    analyzer = tvm.sym.Analyzer()
    for loop in loops:
        analyzer.bind(loop.loop_var, tvm.ir.Range(loop.min, loop.extent))
    most = int(analyzer.const_int_bound(extent).max_value)
    if not 1 < most < _UNBOUNDED or None in (static(loop.extent) for loop in loops):
        raise _Tangled
    return like(extent, most)


def _is_first_turn(stmt: Any, condition: Expr, loops: tuple[Any, ...]) -> bool:
    """`for k: if k == 0: C[i, j] = 0`."""
    if stmt.else_case is not None or not loops or not statements(loops[-1].body)[0].same_as(stmt):
        return False
    return (
        isinstance(condition, tirx.EQ)
        and condition.a.same_as(loops[-1].loop_var)
        and static(condition.b) == 0
    )


def _store_alike(one: _Store, other: _Store) -> bool:
    places = [[x.store.buffer, x.store.indices] for x in (one, other)]
    return one.guard is None and other.guard is None and bool(tvm_ffi.structural_equal(*places))


def _guarded(stores: list[_Store], condition: Expr, loops: tuple[Any, ...]) -> list[_Store]:
    """Each store tests the condition anew, so only a last and single one may change what it reads."""
    read = {load.source for load in find(condition, Load)}
    early = [x for x in stores if x is not stores[-1] or len(x.loops) != len(loops)]
    if has_effects(condition) or any(x.store.buffer in read for x in early):
        raise _Tangled
    return [found.under(condition) for found in stores]


def _check_independent(stores: list[_Store]) -> None:
    """Loops can be split and reordered if each of their turns has its own element of all that is written."""
    for writer in stores:
        buffer, indices = writer.store.buffer, [*writer.store.indices]
        used = {x.loop_var: x.extent for x in writer.loops if uses(indices, x.loop_var)}
        if find(indices, Load) or len(distinct_axes(indices, used)) < len(used):
            raise _Tangled
        for other in stores:
            loads = find([other.store, other.guard], Load)
            places = [[*x.indices] for x in loads if x.source.same_as(buffer)]
            places += [[*other.store.indices]] if other.store.buffer.same_as(buffer) else []
            shared = [x.loop_var for x in writer.loops if other is not writer and x in other.loops]
            if places and not all(var in used for var in shared):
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
        return substitute(when(found.guard, store), dict(zip(variables, at, strict=True)))

    extents = [[loop.extent for loop in loops] for loops in (spatial, repeated)]
    return make_nest(store.buffer.name, extents[0], extents[1], body, start=None)
