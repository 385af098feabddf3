"""Gives a function one index type. A symbolic M is mostly int64, while the literals beside it are int32."""

from typing import Any

from tvm import tirx

from ..ir import Buffer, Call, Expr, Load, Stmt, Var, cast, dtype_of, find, rewrite, statements, substitute
from ..ir.blocks import Stage, make_nest, plain_stages, root_block, with_nests
from ..legalize.values import lanes_of

_ARITHMETIC = (
    tirx.Add,
    tirx.Sub,
    tirx.Mul,
    tirx.Div,
    tirx.Mod,
    tirx.FloorDiv,
    tirx.FloorMod,
    tirx.Min,
    tirx.Max,
)


def widen_mixed_indices(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM bug: `transform_layout` refuses a buffer whose extents are of two types."""
    root, stages = root_block(func), plain_stages(func)
    buffers = [x for x in (*func.params, *root.alloc_buffers) if isinstance(x.ty, tirx.BufferType)]
    extents = [x for buffer in buffers for x in buffer.shape]
    extents += [stage.extent(axis) for stage in stages for axis in stage.axes]
    movable = all(_is_movable(stage, buffers) for stage in stages)
    if len(set(map(dtype_of, extents))) < 2 or len(stages) != len(statements(root.body)) or not movable:
        return func
    sizes = {x: Var(x.name, "int64") for x in find(extents, Var) if x not in set(func.params)}
    wide = {buffer: _wide_buffer(buffer, sizes) for buffer in buffers}
    nests = [_wide_nest(stage, sizes, wide) for stage in stages]
    body = with_nests(func, nests, [wide[x] for x in root.alloc_buffers]).body
    return tirx.PrimFunc([wide.get(x, x) for x in func.params], body, func.ret_type, func.attrs)


def _is_movable(stage: Stage, buffers: list[Buffer]) -> bool:
    """Whether plain loads and stores of the function's buffers are all that it has."""
    block = stage.block
    accesses = find([block.body, block.init], (Load, tirx.BufferStore))
    named = find([block.body, block.init], Var, lambda var: isinstance(var.ty, tirx.BufferType))
    return (
        (block.init is None or stage.starts_in_place)
        and not block.annotations
        and set(named) <= set(buffers)
        and not find(block.body, Call, lambda call: any(arg in set(buffers) for arg in call.args))
        and all(lanes_of(index) == 1 for access in accesses for index in access.indices)
    )


def as_int64(index: Expr) -> Expr:
    if isinstance(index, tirx.Cast) and dtype_of(index) in ("int32", "int64") and not find(index, Load):
        return as_int64(index.value)
    if isinstance(index, _ARITHMETIC) and "int" in dtype_of(index):
        return type(index)(as_int64(index.a), as_int64(index.b))
    return cast("int64", index)


def _wide_buffer(buffer: Buffer, sizes: dict[Any, Any]) -> Buffer:
    shape, strides = (
        [as_int64(substitute(x, sizes)) for x in part] for part in (buffer.shape, buffer.strides)
    )
    offset = substitute(buffer.elem_offset, sizes)
    return tirx.decl_buffer(
        shape, buffer.dtype, buffer.name, None, strides, offset, buffer.scope(), buffer.data_alignment
    )


def _wide_nest(stage: Stage, sizes: dict[Any, Any], buffers: dict[Buffer, Buffer]) -> Stmt:
    spatial = [axis for axis in stage.axes if axis not in set(stage.reduction_axes)]

    def access(node: Any) -> Any:
        indices = [as_int64(index) for index in node.indices]
        if isinstance(node, Load):
            return tirx.BufferLoad(buffers[node.source], indices)
        return tirx.BufferStore(buffers[node.buffer], node.value, indices)

    def moved(node: Any) -> Any:
        def at(*axes: Expr) -> Any:
            new = dict(zip(spatial + stage.reduction_axes, axes, strict=True))
            return rewrite(substitute(node, sizes | new), (Load, tirx.BufferStore), access)

        return at

    extents = [
        [as_int64(substitute(stage.extent(x), sizes)) for x in axes]
        for axes in (spatial, stage.reduction_axes)
    ]
    start = None if stage.block.init is None else moved(stage.block.init.value)
    return make_nest(stage.block.name_hint, extents[0], extents[1], moved(stage.block.body), start)
