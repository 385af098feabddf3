"""Reads and builds the plain block nests that an unscheduled function is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from . import (
    Buffer,
    Call,
    Expr,
    Load,
    Stmt,
    cast,
    dtype_of,
    find,
    like,
    op_name,
    rewrite,
    seq,
    statements,
    static,
    substitute,
)


@dataclass(frozen=True)
class Stage:
    """`for ...: block: [if guard:] buffer[indices] = value`, with one serial loop an axis."""

    position: int  # among the root's child blocks
    index: int  # among the root's statements
    nest: Stmt
    block: Any
    store: Any
    guard: Expr | None

    @property
    def output(self) -> Buffer:
        return self.store.buffer

    @cached_property
    def axes(self) -> list[Any]:
        return [axis.var for axis in self.block.iter_vars]

    @cached_property
    def reduction_axes(self) -> list[Any]:
        return [axis.var for axis in self.block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]

    @cached_property
    def spatial_extents(self) -> dict[Any, Expr]:
        return {x.var: x.dom.extent for x in self.block.iter_vars if x.iter_type == tirx.IterVar.DataPar}

    @cached_property
    def inputs(self) -> dict[Buffer, list[Any]]:
        """The loads of its body, by buffer."""
        found: dict[Buffer, list[Any]] = {}
        for load in find(self.block.body, Load):
            found.setdefault(load.source, []).append(load)
        return found

    @cached_property
    def is_map(self) -> bool:
        """Whether it defines each element of its output by an expression."""
        return not self.reduction_axes and self.guard is None and self.is_permutation(self.store.indices)

    @property
    def fills_output(self) -> bool:
        """Whether it stores every element of its output."""
        return self.guard is None and spans(self.output, self.store.indices, self.spatial_extents)

    @property
    def reads_in_place(self) -> bool:
        """Whether it reads no element of its output but the one that it stores."""
        return all(self.is_own(load.indices) for load in self.loads(self.output))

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
        return self.inputs.get(buffer, [])

    def is_own(self, indices: Sequence[Expr]) -> bool:
        return bool(tvm_ffi.structural_equal([*indices], [*self.store.indices]))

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


def top_nests(func: tirx.PrimFunc) -> list[Stmt]:
    root = root_block(func)
    return statements(root.body if root else func.body)


def host_accesses(func: tirx.PrimFunc, in_blocks: bool = True) -> list[Any]:
    """The loads and stores of global memory outside any GPU thread, with or without those in blocks.

    A loop with one of our marks belongs to a kernel, and gets its threads later.
    """

    def outside(node: Any) -> Any:
        if isinstance(node, s_tir.SBlockRealize):
            return node.block.body if in_blocks else seq()
        if isinstance(node, Call):
            return tirx.const(0) if op_name(node) == "tirx.address_of" else node
        is_serial = isinstance(node, tirx.For) and node.kind != tirx.ForKind.THREAD_BINDING
        return node if is_serial and not any(x.startswith("fp8.") for x in node.annotations) else seq()

    rest = rewrite(top_nests(func), (s_tir.SBlockRealize, Call, tirx.For, tirx.AttrStmt), outside)
    found = find(rest, (Load, tirx.BufferStore))
    return [x for x in found if (x.source if isinstance(x, Load) else x.buffer).scope() == "global"]


def plain_stages(func: tirx.PrimFunc) -> list[Stage]:
    """The top-level nests that nobody has scheduled."""
    return [*_plain_stages(func)]


@lru_cache(maxsize=4)
def _plain_stages(func: tirx.PrimFunc) -> list[Stage]:
    stages, position = [], 0
    for index, nest in enumerate(top_nests(func) if root_block(func) else ()):
        if stage := as_stage(nest, position, index):
            stages.append(stage)
        position += 1 if stage else _count_blocks(nest)
    return stages


def is_temporary(func: tirx.PrimFunc, buffer: Buffer) -> bool:
    return any(buffer.same_as(other) for other in root_block(func).alloc_buffers)


def make_nest(
    name: str,
    spatial: Sequence[Expr],
    reduce: Sequence[Expr],
    body: Callable[..., Stmt],
    start: Callable[..., Expr] | None = lambda *_: 0,
) -> Stmt:
    """A nest over these extents. `body` takes the axes, as does `start`, a reduction's first value."""
    axes = _axes(spatial, reduce)
    stmt, init = body(*[axis.var for axis in axes]), None
    if reduce and start:
        (store,) = find(stmt, tirx.BufferStore)
        init = tirx.BufferStore(store.buffer, like(store.value, start(*[x.var for x in axes])), store.indices)
    return _around(name, axes, stmt, init, {})


def make_serial_nest(
    name: str, extents: Mapping[Any, Expr], body: Stmt, annotations: Mapping[str, Any] | None = None
) -> Stmt:
    """A nest over these spatial axes, around any statement in terms of them."""
    axes = _axes([*extents.values()], ())
    stmt = substitute(body, dict(zip(extents, (axis.var for axis in axes), strict=True)))
    return _around(name, axes, stmt, None, annotations or {})


def _axes(spatial: Sequence[Expr], reduce: Sequence[Expr]) -> list[Any]:
    extents = [cast("int64", e) if isinstance(e, int) else e for e in (*spatial, *reduce)]
    kinds = [tirx.IterVar.DataPar] * len(spatial) + [tirx.IterVar.CommReduce] * len(reduce)
    return [
        tirx.IterVar(tvm.ir.Range(like(e, 0), e), tirx.Var(f"v{at}", dtype_of(e)), kind)
        for at, (e, kind) in enumerate(zip(extents, kinds, strict=True))
    ]


def _around(name: str, axes: list[Any], stmt: Stmt, init: Stmt, annotations: Mapping[str, Any]) -> Stmt:
    loops = [tirx.Var(f"i{at}", dtype_of(axis.var)) for at, axis in enumerate(axes)]
    accesses = find([stmt, init], (Load, tirx.BufferStore))
    buffers = {
        x: x for x in (access.source if isinstance(access, Load) else access.buffer for access in accesses)
    }
    regions = s_tir.analysis.get_sblock_read_write_region(
        s_tir.SBlock(axes, [], [], name, stmt, init), buffers
    )
    nest = s_tir.SBlockRealize(
        loops, True, s_tir.SBlock(axes, *regions, name, stmt, init, [], [], annotations)
    )
    for var, axis in reversed(list(zip(loops, axes, strict=True))):
        nest = tirx.For(var, like(var, 0), axis.dom.extent, tirx.ForKind.SERIAL, nest)
    return nest


def with_nests(func: tirx.PrimFunc, nests: Sequence[Stmt], allocated: Sequence[Buffer]) -> tirx.PrimFunc:
    """The function with other contents in its root block."""
    body = nests[0] if len(nests) == 1 else tirx.SeqStmt(nests) if nests else tirx.Evaluate(0)
    kept = (old.match_buffers, old.annotations) if (old := root_block(func)) else ()
    root = s_tir.SBlock([], [], [], "root", body, None, allocated, *kept)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def _count_blocks(stmt: Stmt) -> int:
    every = find(stmt, s_tir.SBlockRealize)
    inner = {realize for outer in every for realize in find(outer.block, s_tir.SBlockRealize)}
    return len(every) - len(inner)


def _runs_over(loop: Any, dom: Any) -> bool:
    if dom is None or (static(loop.min), static(dom.min), loop.step) != (0, 0, None):
        return False
    return bool(tvm.sym.Analyzer().can_prove_equal(loop.extent, dom.extent))


def as_stage(nest: Stmt, position: int, index: int) -> Stage | None:
    loops, realize = [], nest
    while isinstance(realize, tirx.For) and realize.kind == tirx.ForKind.SERIAL and not realize.annotations:
        loops.append(realize)
        realize = realize.body
    if not isinstance(realize, s_tir.SBlockRealize) or static(realize.predicate) != 1:
        return None
    block = realize.block
    kinds = {axis.iter_type for axis in block.iter_vars}
    if block.alloc_buffers or block.match_buffers or kinds - {tirx.IterVar.DataPar, tirx.IterVar.CommReduce}:
        return None
    if block.init is not None and tirx.IterVar.CommReduce not in kinds:
        return None
    ranges = {value: axis.dom for value, axis in zip(realize.iter_values, block.iter_vars, strict=True)}
    if len(realize.iter_values) != len(loops) or not all(
        _runs_over(x, ranges.get(x.loop_var)) for x in loops
    ):
        return None
    body, guard = block.body, None
    if isinstance(body, tirx.IfThenElse) and body.else_case is None:
        body, guard = body.then_case, body.condition
    return Stage(position, index, nest, block, body, guard) if isinstance(body, tirx.BufferStore) else None
