"""What each nest of a function reads and writes. Whatever is inlined, moved or fused is proved here first."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.ir import PrimType

from ..ir import Buffer, Call, Expr, Load, Stmt, Var, find, like, op_name, rewrite, static, substitute, uses
from ..ir.blocks import Stage, plain_stages, root_block, top_nests

# The most operations that inlining may put into one expression. A value that is used twice is copied, so
# without a bound a chain of activations would grow exponentially.
MOST_INLINED = 160

_PURE = (0, 1)  # TVM's `CallEffectKind`: an annotation, and a pure function
_MOST_MIXED_AXES = 4  # in one index


@dataclass(frozen=True)
class _Access:
    reads: set[Buffer]
    writes: set[Buffer]
    ordered: bool  # it does more than load and store


@lru_cache(maxsize=4)
def effects_of(func: tirx.PrimFunc) -> "Effects":
    return Effects(func)


class Effects:
    """Nests are named by their index among the root's statements."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        root, nests = root_block(func), top_nests(func)
        self.func, self.stages = func, plain_stages(func)
        self.stage_at = {stage.index: stage for stage in self.stages}
        self.accesses = [_access(nest) for nest in nests]
        self.temporaries = set(root.alloc_buffers if root else ())
        self.exposed = set() if func.attrs.get("tirx.noalias") else set(filter(_is_buffer, func.params))
        self.views = {x.buffer for x in nests if isinstance(x, tirx.DeclBuffer)}
        self.views |= {x.buffer for x in (root.match_buffers if root else ())}
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        self.users: dict[Buffer, set[int]] = defaultdict(set)
        for index, access in enumerate(self.accesses):
            for buffer in access.writes:
                self.writers[buffer].append(index)
            for buffer in access.reads | access.writes:
                self.users[buffer].add(index)

    def may_alias(self, x: Buffer, y: Buffer) -> bool:
        """Without `tirx.noalias`, a caller may pass one tensor for any two parameters that it fits."""
        if x.same_as(y) or x in self.views or y in self.views:
            return True
        if x not in self.exposed or y not in self.exposed:
            return False
        sizes = zip(map(static, x.shape), map(static, y.shape), strict=False)
        alike = str(x.dtype) == str(y.dtype) and len(x.shape) == len(y.shape)
        return alike and all(m == n or None in (m, n) for m, n in sizes)

    def aliases(self, buffer: Buffer) -> list[Buffer]:
        """Itself included."""
        others = self.users if self.views else self.exposed if buffer in self.exposed else ()
        return [buffer, *(x for x in others if not x.same_as(buffer) and self.may_alias(buffer, x))]

    def is_written(self, buffers: Iterable[Buffer], after: int, before: int) -> bool:
        """Whether a nest strictly between these two may write one of the buffers."""
        writers = (at for buffer in buffers for x in self.aliases(buffer) for at in self.writers.get(x, ()))
        return any(after < at < before for at in writers)

    def is_private(self, buffer: Buffer, stages: Iterable[Stage]) -> bool:
        """Whether the buffer is a temporary that one of these stages defines, and only they touch."""
        return self._is_defined_once(buffer) and self.users[buffer] <= {stage.index for stage in stages}

    def readers(self, stage: Stage) -> list[Stage]:
        """The later stages that read its output."""
        later = sorted(at for at in self.users[stage.output] if at > stage.index and at in self.stage_at)
        return [self.stage_at[at] for at in later if self.stage_at[at].loads(stage.output)]

    def sources(self, stage: Stage, kept: Iterable[Stage] = ()) -> set[Buffer]:
        """What it reads, itself or through the maps that may be inlined into it, short of those kept."""
        return self._reach(stage.index, {x.output for x in kept})

    def can_move_up(self, stage: Stage, place: Stage, beside: Sequence[Stage]) -> bool:
        """Whether the stage can run at an earlier place, where the stages beside it run as well."""
        own = {x.index for x in beside}
        read = self.sources(stage, beside) - {x.output for x in beside} - self.inlinable.keys()
        passed = [at for at in range(place.index + 1, stage.index) if at not in own]
        if self.accesses[stage.index].ordered or self.is_written(read, place.index, stage.index):
            return False
        if self._is_defined_once(stage.output):
            return True
        touched = (x for at in passed for x in self._reach(at, set()) | self.accesses[at].writes)
        return not any(self.may_alias(stage.output, buffer) for buffer in touched)

    def inlined(self, expr: Expr) -> Expr:
        """With every map inlined that may be."""

        def definition(load: Any) -> Expr:
            stage = self.inlinable.get(load.source)
            return load if stage is None else _at(stage, self.inlined(stage.store.value), load)

        return rewrite(expr, Load, definition)

    @cached_property
    def inlinable(self) -> dict[Buffer, Stage]:
        """The maps, by output, whose expression has the same value in each reader, and stays small."""
        maps: dict[Buffer, Stage] = {}
        values: dict[Buffer, Expr] = {}  # with the earlier ones inlined

        def definition(load: Any) -> Expr:
            return _at(maps[load.source], values[load.source], load) if load.source in maps else load

        for index, access in enumerate(self.accesses):
            stage, read = self.stage_at.get(index), sorted(access.reads & maps.keys(), key=self.writers.get)  # type: ignore[arg-type]
            for buffer in read:
                if not self._holds(maps[buffer], values[buffer], index):
                    del maps[buffer]
            if stage is None:
                continue
            value = rewrite(stage.store.value, Load, definition) if read else stage.store.value
            if read and _size(value) > MOST_INLINED:
                for buffer in read:
                    if _size(values[buffer]) > MOST_INLINED // (
                        2 * len(read) * len(stage.loads(buffer)) or 1
                    ):
                        maps.pop(buffer, None)
                value = rewrite(stage.store.value, Load, definition)
            alone = self._is_defined_once(stage.output) and not stage.loads(stage.output)
            if stage.is_map and alone and not access.ordered:
                maps[stage.output], values[stage.output] = stage, value
        return maps

    def _holds(self, producer: Stage, value: Expr, index: int) -> bool:
        """Whether a nest would find the producer's inputs as they were. It may replace just what it reads."""
        loads, reader = find(value, Load), self.stage_at.get(index)
        if self.is_written({load.source for load in loads}, producer.index, index):
            return False
        replaced = [x for x in loads if self.is_written([x.source], index - 1, index + 1)]
        if not replaced:
            return True
        if reader is None or reader.reduction_axes or not is_injective(reader):
            return False
        uses_of_it = reader.loads(producer.output)
        return all(reader.is_own(_at(producer, x, use).indices) for x in replaced for use in uses_of_it)

    def _is_defined_once(self, buffer: Buffer) -> bool:
        writers = self.writers.get(buffer, ())
        first = buffer in self.temporaries and len(writers) == 1 and writers[0] == min(self.users[buffer])
        return first and not self.views

    def _reach(self, index: int, kept: set[Buffer]) -> set[Buffer]:
        access, stage = self.accesses[index], self.stage_at.get(index)
        found: set[Buffer] = set()
        waiting = [*access.reads - ({stage.output} if stage and stage.starts_in_place else set())]
        while waiting:
            if (buffer := waiting.pop()) not in found:
                found.add(buffer)
                if buffer in self.inlinable and buffer not in kept:
                    waiting += self.inlinable[buffer].inputs
        return found


def has_effects(node: Any) -> bool:
    """Whether it calls something whose order may matter, or that reaches memory by a pointer."""
    return any(
        not op_name(x) or not isinstance(x.ty, PrimType) or x.op.get_attr("TCallEffectKind") not in _PURE
        for x in find(node, Call)
    )


def is_injective(stage: Stage) -> bool:
    """Whether each value of its spatial axes stores an element of its own."""
    return len(distinct_axes(stage.store.indices, stage.spatial_extents)) == len(stage.spatial_extents)


def distinct_axes(indices: Iterable[Expr], extents: Mapping[Any, Expr]) -> list[Any]:
    """The axes that can be told from the indices: both of `i * 8 + j` if j < 8, and none of `x[i]`."""
    found = {axis for axis, extent in extents.items() if static(extent) == 1}
    for index in indices:
        mixed = [axis for axis in extents if uses(index, axis) and static(extents[axis]) != 1]
        if isinstance(index, Var) or _are_digits(index, mixed, extents):
            found.update(mixed)
    return [axis for axis in extents if axis in found]


def _are_digits(index: Expr, axes: list[Any], extents: Mapping[Any, Expr]) -> bool:
    """Whether each axis has a stride that is at least the span of the lower ones."""
    if not axes or len(axes) > _MOST_MIXED_AXES or uses(find(index, Load), *axes):
        return False
    analyzer = tvm.sym.Analyzer()
    zero = dict.fromkeys(axes, 0)
    base = substitute(index, zero)
    strides = {x: analyzer.simplify(substitute(index, zero | {x: 1}) - base) for x in axes}
    if not analyzer.can_prove_equal(index, sum((like(index, x) * strides[x] for x in axes), base)):
        return False

    def rise(order: Sequence[Any]) -> bool:
        span = like(index, 1)
        for axis in order:
            stride = -strides[axis] if (static(strides[axis]) or 0) < 0 else strides[axis]
            if not analyzer.can_prove(stride >= span):
                return False
            span = stride * like(index, extents[axis])
        return True

    return any(map(rise, permutations(axes)))


def _at(stage: Stage, expr: Expr, load: Any) -> Expr:
    """An expression in a map's axes, at the element that the load names."""
    return substitute(expr, dict(zip(stage.store.indices, load.indices, strict=True)))


def _size(expr: Expr) -> int:
    """Its operations. A call counts for several."""
    nodes = find(expr, tvm.ir.Expr, lambda node: not isinstance(node, Var | tirx.IntImm | tirx.FloatImm))
    return sum(4 if isinstance(node, Call) else 1 for node in nodes)


def _is_buffer(var: Any) -> bool:
    return isinstance(var.ty, tirx.BufferType)


def _access(nest: Stmt) -> _Access:
    """Where memory is reached in any way but by loads and stores, all that is named is read and written."""
    nodes = find(nest, (Load, tirx.BufferStore, tirx.DeclBuffer, s_tir.MatchBufferRegion))
    reads = {node.source for node in nodes if isinstance(node, Load)}
    writes = {node.buffer for node in nodes if isinstance(node, tirx.BufferStore)}
    if has_effects(nest) or not all(isinstance(node, Load | tirx.BufferStore) for node in nodes):
        named = set(find(nest, Var, _is_buffer))
        return _Access(named, named, True)
    return _Access(reads, writes, False)
