"""`torch.ops.tvm_fp8`: our operations as autograd, torch.compile and torch.export see them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..kernels.gemm import BLOCK
from ..ops import experts, weights
from ..ops import linear as plans
from ..ops.gemm import gemm as _gemm
from ..ops.operands import pitched
from ..ops.quantize import MX, ROW
from ..ops.quantize import dequantize as _dequantize
from ..ops.quantize import quantize as _quantize
from ..runtime.arrays import dtype_name
from . import sharing
from .operators import Operator, operator

# Without this tag, inductor writes an input out anew for each op that takes it.
_ANY_STRIDES = (torch.Tag.flexible_layout,)


@operator("gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    accumulate: str = "precise",
) -> Tensor:
    return _gemm(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype, accumulate=accumulate)


@gemm.register_fake
def _(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    accumulate: str = "precise",
) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=out_dtype)


@operator("quantize", tags=_ANY_STRIDES)
def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, block: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    return _quantize(x, dtype, block)  # type: ignore[arg-type]


@quantize.register_fake
def _(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, block: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    q, block = x.new_empty(x.shape, dtype=dtype), block and tuple(block)
    if block is None or block == ROW:
        return q, x.new_empty((*x.shape[:-1], 1) if block else (), dtype=torch.float32)
    sizes = ((1,) * x.ndim + tuple(block))[-x.ndim :]
    shape = tuple((extent + size - 1) // size for extent, size in zip(x.shape, sizes, strict=True))
    if block == (1, BLOCK) and x.ndim in (2, 3) and 0 not in shape:
        storage, strides = pitched(shape)
        return q, x.new_empty(storage, dtype=torch.float32).as_strided(shape, strides)
    return q, x.new_empty(shape, dtype=torch.float8_e8m0fnu if block == MX else torch.float32)


@torch.library.custom_op("tvm_fp8::_dequantize", mutates_args=())
def dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return _dequantize(q, scale, out_dtype=dtype)


@dequantize.register_fake
def _(q: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return q.new_empty(q.shape, dtype=dtype)


torch.library.define(
    "tvm_fp8::linear",
    '(Tensor x, Tensor weight, Tensor scale, Tensor? bias=None, str accumulate="precise") -> Tensor',
)
linear = torch.ops.tvm_fp8.linear.default


@torch.library.impl("tvm_fp8::linear", "CompositeImplicitAutograd")
def _(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, accumulate: str = "precise"
) -> Tensor:
    """Two ops, so that a compiled graph quantizes once for all the layers that read `x`."""
    kind = dtype, block = activation_format(weight, scale)
    plans.check_input(tuple(x.shape), dtype_name(x.dtype), weight.shape[1])
    rows = math.prod(x.shape[:-1])  # if it is symbolic, the graph quantizes, and `product` decides
    is_few = isinstance(rows, int) and rows <= plans.FEW_ROWS
    if is_few and plans.can_skip_quantization(dtype_name(x.dtype), dtype_name(weight.dtype), block):
        return product(x, weight, scale, bias, None, None, accumulate)
    memo = sharing.memo_for(x)
    quantized = memo and memo.recall(x, kind)
    if not quantized:
        quantized = quantize(_rows(x.detach()), dtype, block)
        if memo:
            memo.keep(x, kind, quantized)
    return product(x, weight, scale, bias, *quantized, accumulate)


@torch.library.register_vmap("tvm_fp8::linear")
def _(info: Any, axes: tuple[int | None, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    if all(axis is None for axis in axes[1:]):
        return linear(x.movedim(axes[0], 0), *rest), 0
    arguments = list(zip((x, *rest), axes, strict=False))
    each = [
        [x if axis is None else x.select(axis, at) for x, axis in arguments] for at in range(info.batch_size)
    ]
    return torch.stack([linear(*one) for one in each]), 0


@operator("_product", tags=_ANY_STRIDES)
def product(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    q: Tensor | None,
    scale_q: Tensor | None,
    accumulate: str,
) -> Tensor:
    """`linear`, given the quantized rows of `x` unless they are few. The gradient goes to `x`."""
    return plans.linear((x, weight, scale, bias, q, scale_q), (accumulate, False))


@product.register_fake
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def run_gated_mlp(
    x: Tensor,
    gate: Tensor,
    gate_scale: Tensor,
    up: Tensor,
    up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    bias: Tensor | None,
    accumulate: str,
) -> Tensor:
    x, gate_up = x.contiguous(), joined(gate, up)
    if gate_up is None:  # one was replaced. Two GEMMs cost less than a copy of both

        def layer(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
            return plans.linear((x, weight, scale, bias, None, None), (accumulate, False))

        return layer(silu(layer(x, gate, gate_scale)) * layer(x, up, up_scale), down, down_scale, bias)
    if gate_scale.numel() == 1:
        scale = torch.stack([x.view(1).expand(len(gate)) for x in (gate_scale, up_scale)]).view(-1)
    elif (scale := joined(gate_scale, up_scale)) is None:
        scale = torch.cat([gate_scale, up_scale])
    return plans.gated_mlp((x, gate_up, scale, down, down_scale, bias), (accumulate,))


gated_mlp = Operator("_gated_mlp", run_gated_mlp)


@gated_mlp.register_fake
def _(
    x: Tensor, gate: Tensor, gate_scale: Tensor, up: Tensor, up_scale: Tensor, down: Tensor, *_: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], down.shape[0]))


def run_grouped_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    rows: Tensor | None,
    accumulate: str,
) -> Tensor:
    dtype, block = activation_format(weight, scale)
    arrays = x, weight, scale, bias, offsets, rows
    return experts.grouped_linear(arrays, (dtype_name(dtype), block, accumulate))


grouped_linear = Operator("_grouped_linear", run_grouped_linear)


@grouped_linear.register_fake
def _(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Any, offsets: Tensor, rows: Tensor | None, *_: object
) -> Tensor:
    return x.new_empty(((x if rows is None else rows).shape[0], weight.shape[1]))


def run_gated_experts(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    index: Tensor,
    factors: Tensor,
    accumulate: str,
) -> Tensor:
    arrays = x, gate_up, gate_up_scale, down, down_scale, index, factors
    return experts.gated_experts(arrays, (dtype_name(activation_format(down, down_scale)[0]), accumulate))


gated_experts = Operator("_gated_experts", run_gated_experts)


@gated_experts.register_fake
def _(x: Tensor, gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], down.shape[1]))


@operator("_route")
def route(index: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    return experts.route((index,), (groups,))  # type: ignore[no-any-return]


@route.register_fake
def _(index: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    return (
        index.new_empty(groups + 1, dtype=torch.int32),
        index.new_empty(index.numel()),
        index.new_empty(index.shape),
    )


@operator("_mix")
def mix(rows: Tensor, places: Tensor, factors: Tensor) -> Tensor:
    return experts.mix((rows, places, factors))  # type: ignore[no-any-return]


@mix.register_fake
def _(rows: Tensor, places: Tensor, factors: Tensor) -> Tensor:
    return rows.new_empty((places.shape[0], rows.shape[1]))


def activation_format(weight: Tensor, scale: Tensor) -> tuple[torch.dtype, tuple[int, int]]:
    """The dtype and the block that the input of this weight, or of these experts, is quantized to."""
    form = weight.dtype, weight.shape, scale.dtype, scale.shape
    return (_format if type(scale) is Tensor else _format.__wrapped__)(*form)  # a symbolic shape has no hash


@functools.cache
def _format(
    dtype: torch.dtype, shape: Any, scale_dtype: torch.dtype, scales: Any
) -> tuple[torch.dtype, tuple[int, int]]:
    lead = int(len(shape) == len(scales) == 3)
    block = weights.stored_block_of(tuple(shape[lead:]), tuple(scales[lead:]), dtype_name(scale_dtype))
    return getattr(torch, weights.activation_dtype(dtype_name(dtype))), weights.activation_block(block)


def joined(first: Tensor, second: Tensor) -> Tensor | None:
    """A view of both, if they are the two halves of one array."""
    end = first.storage_offset() * first.itemsize + 2 * first.nbytes
    if (
        first.data_ptr() + first.nbytes == second.data_ptr()
        and end <= first.untyped_storage().nbytes()
        and first.is_contiguous()
        and second.is_contiguous()
    ):
        rows, *rest = first.shape
        return first.as_strided((2 * rows, *rest), (*rest, 1))
    return None


def _rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)
