"""Gives the copies that repack a matmul's operands the kernel of `tiled_copy`."""

from math import prod

import tvm
from tvm import s_tir, tirx

from ..ir import (
    Buffer,
    Expr,
    Load,
    Stmt,
    bits,
    cast,
    only_clips,
    seq,
    statements,
    static,
    substitute,
    zero_filled,
)
from ..ir.blocks import Stage, plain_stages, root_block, with_nests
from .copies import tiled_copy
from .stages import KEEP


def schedule_repacks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For a GPU. What is more than a strided view of whole bytes is left to the elementwise schedule."""
    repacks = (stage for stage in plain_stages(func) if KEEP in stage.block.annotations and stage.is_map)
    kernels = {stage.nest: kernel for stage in repacks if (kernel := _as_copy(stage)) is not None}
    if not kernels:
        return func
    root = root_block(func)
    return with_nests(func, [kernels.get(nest, nest) for nest in statements(root.body)], root.alloc_buffers)


def _as_copy(stage: Stage) -> Stmt | None:
    (load, guards), output, axes = zero_filled(stage.store.value), stage.output, list(stage.store.indices)
    if not isinstance(load, Load) or bits(output.dtype) < 8 or len(axes) < 2 or not stage.fills_output:
        return None
    source, analyzer = load.source, tvm.sym.Analyzer()
    for axis in stage.block.iter_vars:
        analyzer.bind(axis.var, axis.dom)
    # Zeros may only pad an axis that is one of the source's own, and one of the last two.
    own = {x: n for x, n in zip(load.indices, source.shape, strict=True) if x in set(axes[-2:])}
    inside = all(
        x in own or analyzer.can_prove(x < n) for x, n in zip(load.indices, source.shape, strict=True)
    )
    if not inside or not all(only_clips(guard, source, load.indices, analyzer) for guard in guards):
        return None
    offset = sum(cast("int64", x) * step for x, step in zip(load.indices, _strides(source), strict=True))
    steps = [
        tvm.sym.Analyzer().simplify(substitute(offset, {x: int(x.same_as(axis)) for x in axes}))
        for axis in axes
    ]
    if not analyzer.can_prove_equal(
        offset, sum(cast("int64", x) * n for x, n in zip(axes, steps, strict=True))
    ):
        return None
    shape = [own.get(axis, extent) for axis, extent in zip(axes, output.shape, strict=True)]
    views = {source: _view(source, shape, steps), output: _view(output, output.shape, _strides(output))}
    copy = tiled_copy(views[source], views[output], True, transposing=static(steps[-2]) == 1)
    body = seq(*(tirx.DeclBuffer(view, data=buffer.data) for buffer, view in views.items()), copy)
    reads, writes = ([buffer[tuple(slice(0, n) for n in buffer.shape)]] for buffer in views)
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], reads, writes, stage.block.name_hint, body))


def _strides(buffer: Buffer) -> list[Expr]:
    compact = [
        prod(cast("int64", n) for n in list(buffer.shape)[at + 1 :]) for at in range(len(buffer.shape))
    ]
    return [cast("int64", step) for step in buffer.strides or compact]


def _view(buffer: Buffer, shape: list[Expr], strides: list[Expr]) -> Buffer:
    """Its bits."""
    shape = [cast("int64", extent) for extent in shape]
    return tirx.decl_buffer(shape, f"uint{bits(buffer.dtype)}", buffer.name, strides=strides, layout=None)
