"""Maps and reductions as values: what they compute, with their loops left out."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir import (
    Buffer,
    Call,
    Expr,
    Load,
    Stmt,
    Var,
    cast,
    dtype_of,
    find,
    is_zero,
    like,
    rewrite,
    statements,
    static,
    substitute,
    uses,
    when,
)
from ..ir.blocks import Stage, make_nest, root_block, with_nests
from ..legalize.values import dtype_in, element_of, format_of, split_dtype
from ..match.indices import as_int64

INDEX = "int64"
_IDEMPOTENT = (tirx.Max, tirx.Min, tirx.And, tirx.Or)  # every thread may begin at the initial value
_NEUTRAL = {tirx.Add: 0, tirx.Mul: 1}
_ORDERS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_PURE = 1  # TVM's `CallEffectKind::kPure`


@dataclass(frozen=True, eq=False)
class Step:
    """`for axes: if guard: output[indices] = value`, or `= combine(output[indices], value)` from `start`."""

    name: str
    extents: dict[Any, Expr]  # of its axes, outermost first. Those of one turn are left out
    output: Buffer
    indices: list[Expr]
    value: Expr
    guard: Expr | None = None
    reduced: tuple[Any, ...] = ()  # some of the axes
    combine: Any = None
    start: Expr | None = None  # combining it twice is as good as once

    @property
    def spatial(self) -> list[Any]:
        return [axis for axis in self.extents if not uses(self.reduced, axis)]

    @functools.cached_property
    def loads(self) -> list[Any]:
        return find([self.indices, self.value, self.guard, self.start], Load)

    @functools.cached_property
    def analyzer(self) -> Any:
        analyzer = tvm.sym.Analyzer()
        for axis, extent in self.extents.items():
            analyzer.bind(axis, tvm.ir.Range(like(axis, 0), like(axis, extent)))
        return analyzer

    def size(self, axes: Iterable[Any]) -> Expr:
        return math.prod(self.extents[axis] for axis in axes)

    def position(self, axes: Sequence[Any]) -> Expr:
        return offset(axes, [self.extents[axis] for axis in axes])

    def reads(self, buffer: Buffer) -> bool:
        return any(load.source.same_as(buffer) for load in self.loads)

    def equal(self, a: Expr, b: Expr) -> bool:
        """For every value of the axes."""
        return static(a - b) == 0 or static(self.analyzer.simplify(a - b, 4)) == 0

    def nest(self) -> Stmt:
        axes = [*self.spatial, *self.reduced]
        old = tirx.BufferLoad(self.output, self.indices)
        value = self.combine(old, self.value) if self.combine else self.value
        store = when(self.guard, tirx.BufferStore(self.output, value, self.indices))

        def at(node: Any) -> Any:
            return lambda *new: substitute(node, dict(zip(axes, new, strict=True)))

        spatial, reduce = ([self.extents[axis] for axis in part] for part in (self.spatial, self.reduced))
        return make_nest(self.name, spatial, reduce, at(store), at(self.start))


def shape_of(buffer: Buffer) -> list[Expr]:
    return [as_int64(extent) for extent in buffer.shape]


def offset(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """In row-major order."""
    result = 0
    for index, extent in zip(indices, shape, strict=True):
        result = result * extent + index
    return result


def coordinates(position: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The inverse of `offset`. The first one may overrun its extent."""
    inner: list[Expr] = []
    for extent in reversed(shape[1:]):
        position, inner = position // extent, [position % extent, *inner]
    return [position, *inner] if shape else []


def steps_of(stage: Stage) -> list[Step]:
    """Nothing, if the order of the stage's turns may matter.

    A sum becomes one that starts at zero and is held in float32 or more, and then a map if that is needed.
    """
    kinds = {axis.iter_type for axis in stage.block.iter_vars}
    if not kinds <= {tirx.IterVar.DataPar, tirx.IterVar.CommReduce} or not _is_plain(stage.block):
        return []
    # A reduction of one term keeps its axis. One index type lets TVM prove more, and no product overflows.
    kept = [axis for axis in stage.axes if static(stage.extent(axis)) != 1]
    kept += [] if uses(kept, *stage.reduction_axes) else stage.reduction_axes[:1]
    axes = dict.fromkeys(stage.axes, 0) | {axis: Var(axis.name, INDEX) for axis in kept}
    extents = {axes[axis]: as_int64(stage.extent(axis)) for axis in kept}
    store, guard, init = rewrite(
        substitute([stage.store, stage.guard, stage.block.init], axes), _ORDERS, _in_int64
    )
    step = Step(stage.block.name_hint, extents, store.buffer, [*store.indices], store.value, guard)
    step = _with_simple_indices(step)
    reduced = tuple(axes[axis] for axis in stage.reduction_axes if axis in set(kept))
    if 0 in map(static, extents.values()) or uses([*step.indices, init], *reduced):
        return []
    if not stage.reduction_axes:
        return [step] if init is None else []
    old, combine = tirx.BufferLoad(step.output, step.indices), type(step.value)
    if combine not in (*_IDEMPOTENT, *_NEUTRAL) or not (init is None or stage.starts_in_place):
        return []
    first, term = step.value.a, step.value.b
    first, term = (term, first) if tvm_ffi.structural_equal(term, old) else (first, term)
    if not tvm_ffi.structural_equal(first, old) or uses([term, guard], step.output):
        return []
    start = old if init is None else init.value
    total = replace(step, value=term, reduced=reduced, combine=combine, start=start)
    if combine in _IDEMPOTENT:
        return _through_temporary(total, lambda x: x) if uses(start, step.output) else [total]
    if format_of(term):  # every partial sum is rounded coarsely, so their order shows
        return []
    wide = "float32" if element_of(term) in ("float16", "bfloat16") else element_of(term)
    total = replace(total, value=cast(wide, term), start=tirx.const(_NEUTRAL[combine], wide))
    if combine is tirx.Add and is_zero(start):
        return [total] if wide == element_of(term) else _through_temporary(total, lambda x: like(old, x))
    return _through_temporary(total, lambda x: like(old, combine(cast(wide, start), x)))


def separate_tuples(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Gives each of the reductions of one block its own nest, if none reads another.

    a = s[i] + x[i, k];  b = t[i] + y[i, k];  s[i] = a;  t[i] = b    ->    s[i] += x[i, k];  t[i] += y[i, k]
    """

    def separated(nest: Stmt) -> list[Stmt]:
        blocks = find(nest, s_tir.SBlock)
        if len(blocks) != 1 or blocks[0].init is None or not _is_plain(block := blocks[0]):
            return [nest]
        parts, starts = statements(block.body), statements(block.init)
        binds, stores = parts[: -len(starts)], parts[-len(starts) :]
        shaped = all(isinstance(x, tirx.Bind) for x in binds) and len(starts) > 1
        if not shaped or not all(isinstance(x, tirx.BufferStore) for x in (*stores, *starts)):
            return [nest]
        for bind in reversed(binds):
            stores = substitute(stores, {bind.var: bind.value})
        written = {store.buffer for store in stores}
        pairs = [(store, start) for store in stores for start in starts if start.buffer.same_as(store.buffer)]
        if len(find(nest, tirx.BufferStore)) != 2 * len(written) or len(pairs) != len(written):
            return [nest]
        if any(len(written & set(find([*pair], Var))) > 1 for pair in pairs):
            return [nest]

        def alone(store: Any, start: Any) -> Stmt:
            writes = [region for region in block.writes if region.source.same_as(store.buffer)]
            single = s_tir.SBlock(block.iter_vars, block.reads, writes, store.buffer.name, store, start)
            return rewrite(nest, s_tir.SBlock, lambda _: single)

        return [alone(*pair) for pair in pairs]

    root = root_block(func)
    nests = [part for nest in statements(root.body) for part in separated(nest)] if root else []
    return with_nests(func, nests, root.alloc_buffers) if root else func


def inline(producer: Step, consumer: Step) -> Step:
    """The producer's indices must be its axes."""

    def definition(load: Any) -> Expr:
        if not load.source.same_as(producer.output):
            return load
        pairs = zip(producer.indices, load.indices, strict=True)
        return substitute(producer.value, {axis: index for axis, index in pairs if isinstance(axis, Var)})

    return _with_simple_indices(_rewritten(consumer, definition))


def _through_temporary(total: Step, finish: Any) -> list[Step]:
    extents = {axis: total.extents[axis] for axis in total.spatial}
    held = tirx.decl_buffer([*extents.values()], dtype_of(total.value), f"{total.name}_total")
    last = Step(total.name, extents, total.output, total.indices, finish(tirx.BufferLoad(held, [*extents])))
    return [replace(total, output=held, indices=[*extents]), last]


def _in_int64(bound: Any) -> Expr:
    is_index = dtype_of(bound.a) in ("int32", INDEX) and not find(bound, Load)
    return type(bound)(as_int64(bound.a), as_int64(bound.b)) if is_index else bound


def _is_plain(block: Any) -> bool:
    """Whether it only loads and stores scalars, and calls pure functions of them."""
    parts = [block.body, block.init]
    if block.alloc_buffers or block.match_buffers:
        return False
    if any(split_dtype(dtype_in(x.ty))[1] > 1 for x in find(parts, (Var, Call, tirx.Broadcast, tirx.Ramp))):
        return False
    return all(
        isinstance(call.op, tvm.ir.Op) and element_of(call) and call.op.get_attr("TCallEffectKind") <= _PURE
        for call in find(parts, Call)
    )


def _with_simple_indices(step: Step) -> Step:
    def divided(node: Any) -> Expr:
        """TVM cannot take a reshape's `(i * n + j) // n` apart for a symbolic n."""
        dividend = step.analyzer.simplify(node.a, 4)
        for axis in (x for x, extent in step.extents.items() if step.equal(extent, node.b)):
            quotient = step.analyzer.simplify(substitute(dividend, {axis: 0}) // node.b, 4)
            if step.equal(quotient * node.b + axis, dividend):
                return like(node, axis) if isinstance(node, tirx.FloorMod) else quotient
        return node

    def simple(indices: Iterable[Expr]) -> list[Expr]:
        return [
            x
            if isinstance(x, Var) or find(x, Load)
            else step.analyzer.simplify(rewrite(as_int64(x), (tirx.FloorDiv, tirx.FloorMod), divided), 4)
            for x in indices
        ]

    result = _rewritten(step, lambda load: tirx.BufferLoad(load.source, simple(load.indices)))
    return replace(result, indices=simple(result.indices))


def _rewritten(step: Step, rule: Any) -> Step:
    indices, value, guard, start = rewrite([step.indices, step.value, step.guard, step.start], Load, rule)
    return replace(step, indices=[*indices], value=value, guard=guard, start=start)
