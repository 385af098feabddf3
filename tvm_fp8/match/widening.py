"""Gives a matmul on FP6 or FP4 to FP8's tensor cores, where a GPU has none for it: FP8 holds every value."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import tirx

from ..hardware.formats import E4M3, E4M3_FNUZ, SUB_BYTE
from ..ir import Buffer, Expr, Load, Stmt, find, rewrite, statements, substitute
from ..ir.blocks import make_nest, plain_stages, root_block, with_nests
from .matmul import Matmul, describe


def widen_operands(func: tirx.PrimFunc, has_family: Callable[[Matmul], Any]) -> tirx.PrimFunc:
    """Each such operand is converted in a block of its own."""
    if not isinstance(func, tirx.PrimFunc) or func.attrs.get("tirx.is_scheduled"):
        return func
    for stage in plain_stages(func):
        narrow = find(stage.store.value, Load, lambda x: str(x.source.dtype) in SUB_BYTE)
        matmul = describe(func, stage) if narrow and stage.reduction_axes else None
        if matmul is None or has_family(matmul):
            continue
        for dtype in (E4M3.dtype, E4M3_FNUZ.dtype):
            a, b = (replace(x, dtype=dtype) if x.dtype in SUB_BYTE else x for x in (matmul.a, matmul.b))
            if has_family(replace(matmul, a=a, b=b)):
                return widen_operands(_widened(func, stage, narrow, dtype), has_family)
    return func


def widen_func(dtype: str) -> tirx.PrimFunc:
    """`main(narrow, wide)`: that block alone, on flat arrays, for a caller that pads or slices the result."""
    size = tirx.Var("size", "int64")
    narrow, wide = tirx.decl_buffer((size,), dtype, "narrow"), tirx.decl_buffer((size,), E4M3.dtype, "wide")
    func = with_nests(tirx.PrimFunc([narrow, wide], tirx.Evaluate(0)), [_conversion(narrow, wide)], [])
    return func.with_attr("tirx.noalias", True)


def _conversion(narrow: Buffer, wide: Buffer) -> Stmt:
    return make_nest(
        wide.name, narrow.shape, (), lambda *at: tirx.BufferStore(wide, narrow[at].astype(wide.dtype), at)
    )


def _widened(func: tirx.PrimFunc, product: Any, loads: list[Any], dtype: str) -> tirx.PrimFunc:
    wide = {x.source: tirx.decl_buffer(x.source.shape, dtype, x.source.name + "_wide") for x in loads}
    axes = [*product.store.indices, *product.reduction_axes]
    *spatial, depth = map(product.extent, axes)

    def multiply(*at: Expr) -> Stmt:
        store = rewrite(
            product.store, Load, lambda x: wide[x.source][tuple(x.indices)] if x.source in wide else x
        )
        return substitute(store, dict(zip(axes, at, strict=True)))

    root = root_block(func)
    nests = statements(root.body)
    at = next(at for at, nest in enumerate(nests) if nest.same_as(product.nest))
    nests[at : at + 1] = [
        *(_conversion(*pair) for pair in wide.items()),
        make_nest(product.block.name_hint, spatial, [depth], multiply),
    ]
    return with_nests(func, nests, [*root.alloc_buffers, *wide.values()])
