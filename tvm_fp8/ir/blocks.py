"""Reads and builds the plain block nests that an unscheduled function is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from . import Buffer, Expr, Load, Stmt, cast, dtype_of, find, like, rewrite, statements, static, substitute


@dataclass(frozen=True)
class Stage:
    """`for ...: block: [if guard:] buffer[indices] = value`, with one serial loop an axis."""

    position: int  # among the root's child blocks
    nest: Stmt
    block: Any
    store: Any
    guard: Expr | None

    @property
    def output(self) -> Buffer:
        return self.store.buffer

    @property
    def axes(self) -> list[Any]:
        return [axis.var for axis in self.block.iter_vars]

    @property
    def reduction_axes(self) -> list[Any]:
        return [axis.var for axis in self.block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]

    @property
    def is_map(self) -> bool:
        """Whether it defines each element of its output by an expression, so that it can be inlined."""
        return not self.reduction_axes and self.guard is None and self.is_permutation(self.store.indices)

    @property
    def fills_output(self) -> bool:
        """Whether it stores every element of its output."""
        spatial = {x.var: x.dom.extent for x in self.block.iter_vars if x.iter_type == tirx.IterVar.DataPar}
        return self.guard is None and spans(self.output, self.store.indices, spatial)

    @property
    def starts_in_place(self) -> bool:
        """Whether its init sets just the element that it updates."""
        init = self.block.init
        return isinstance(init, tirx.BufferStore) and tvm_ffi.structural_equal(
            [init.buffer, init.indices], [self.output, self.store.indices]
        )

    def extent(self, var: Any) -> Expr:
        return next(axis.dom.extent for axis in self.block.iter_vars if axis.var.same_as(var))

    def loads(self, buffer: Buffer) -> list[Any]:
        return find(self.block.body, Load, lambda load: load.source.same_as(buffer))

    def is_permutation(self, indices: Sequence[Expr]) -> bool:
        return len(indices) == len(self.axes) and all(any(v.same_as(i) for i in indices) for v in self.axes)

    def inline_into(self, expr: Expr) -> Expr:
        def definition(load: Any) -> Expr:
            if not load.source.same_as(self.output):
                return load
            return substitute(self.store.value, dict(zip(self.store.indices, load.indices, strict=True)))

        return rewrite(expr, Load, definition)


def spans(buffer: Buffer, indices: Sequence[Expr], extents: Mapping[Any, Expr]) -> bool:
    """Whether the indices are these axes, each once, and run over the whole buffer."""
    if len(indices) != len(extents) or set(indices) != set(extents):
        return False
    equal = tvm.sym.Analyzer().can_prove_equal
    return all(equal(extents[x], size) for x, size in zip(indices, buffer.shape, strict=True))


def root_block(func: tirx.PrimFunc) -> Any:
    """None if the function has no root block."""
    return func.body.block if isinstance(func.body, s_tir.SBlockRealize) else None


def plain_stages(func: tirx.PrimFunc) -> list[Stage]:
    """The top-level nests that nobody has scheduled."""
    root, stages, position = root_block(func), [], 0
    for nest in statements(root.body) if root else ():
        if stage := _as_stage(position, nest):
            stages.append(stage)
        position += _count_blocks(nest)
    return stages


def is_temporary(func: tirx.PrimFunc, buffer: Buffer) -> bool:
    return any(buffer.same_as(other) for other in root_block(func).alloc_buffers)


def is_private(func: tirx.PrimFunc, buffer: Buffer, users: list[Stage]) -> bool:
    """Whether the buffer is a temporary that only these stages touch."""

    def accesses(node: Any) -> int:
        loads = find(node, Load, lambda x: x.source.same_as(buffer))
        return len(loads) + len(find(node, tirx.BufferStore, lambda x: x.buffer.same_as(buffer)))

    return is_temporary(func, buffer) and accesses(func.body) == sum(accesses(user.nest) for user in users)


def make_nest(
    name: str,
    spatial: Sequence[Expr],
    reduce: Sequence[Expr],
    body: Callable[..., Stmt],
    start: Callable[..., Expr] | None = lambda *_: 0,
) -> Stmt:
    """A nest over these extents. `body` takes the axes, as does `start`, a reduction's first value."""
    extents = [cast("int64", e) if isinstance(e, int) else e for e in (*spatial, *reduce)]
    kinds = [tirx.IterVar.DataPar] * len(spatial) + [tirx.IterVar.CommReduce] * len(reduce)
    loops = [tirx.Var(f"i{at}", dtype_of(e)) for at, e in enumerate(extents)]
    axes = [
        tirx.IterVar(tvm.ir.Range(like(e, 0), e), tirx.Var(f"v{at}", dtype_of(e)), kind)
        for at, (e, kind) in enumerate(zip(extents, kinds, strict=True))
    ]
    stmt = body(*[axis.var for axis in axes])
    (store,) = find(stmt, tirx.BufferStore)
    init = None
    if reduce and start:
        init = tirx.BufferStore(store.buffer, like(store.value, start(*[x.var for x in axes])), store.indices)
    reads = {
        load.source: load.indices
        for load in find([stmt, init], Load)
        if not load.source.same_as(store.buffer)
    }
    block = s_tir.SBlock(axes, [], [], name, stmt, init)
    buffers = {buffer: buffer for buffer in (*reads, store.buffer)}
    read_regions, write_regions = s_tir.analysis.get_sblock_read_write_region(block, buffers)
    nest = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, read_regions, write_regions, name, stmt, init))
    for var, extent in reversed(list(zip(loops, extents, strict=True))):
        nest = tirx.For(var, like(var, 0), extent, tirx.ForKind.SERIAL, nest)
    return nest


def with_nests(func: tirx.PrimFunc, nests: Sequence[Stmt], allocated: Sequence[Buffer]) -> tirx.PrimFunc:
    """The function with another root block."""
    body = nests[0] if len(nests) == 1 else tirx.SeqStmt(nests) if nests else tirx.Evaluate(0)
    root = s_tir.SBlock([], [], [], "root", body, None, allocated)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _count_blocks(stmt: Stmt) -> int:
    every = find(stmt, s_tir.SBlockRealize)
    inner = {realize for outer in every for realize in find(outer.block, s_tir.SBlockRealize)}
    return len(every) - len(inner)


def _runs_over(loop: Any, dom: Any) -> bool:
    if dom is None or (static(loop.min), static(dom.min), loop.step) != (0, 0, None):
        return False
    return bool(tvm.sym.Analyzer().can_prove_equal(loop.extent, dom.extent))


def _as_stage(position: int, nest: Stmt) -> Stage | None:
    loops, realize = [], nest
    while isinstance(realize, tirx.For) and realize.kind == tirx.ForKind.SERIAL and not realize.annotations:
        loops.append(realize)
        realize = realize.body
    if not isinstance(realize, s_tir.SBlockRealize) or not isinstance(realize.predicate, tirx.IntImm):
        return None
    ranges = {
        value: axis.dom for value, axis in zip(realize.iter_values, realize.block.iter_vars, strict=True)
    }
    if len(realize.iter_values) != len(loops) or not all(
        _runs_over(x, ranges.get(x.loop_var)) for x in loops
    ):
        return None
    body, guard = realize.block.body, None
    if isinstance(body, tirx.IfThenElse) and body.else_case is None:
        body, guard = body.then_case, body.condition
    return Stage(position, nest, realize.block, body, guard) if isinstance(body, tirx.BufferStore) else None
