"""`torch.ops.tvm_fp8`: our operations as torch.compile and torch.export see them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import Error
from ..ir import ceil_div
from ..kernels.gemm import BLOCK
from ..ops import weights
from ..ops.gemm import gemm as _gemm
from ..ops.operands import pitched
from ..ops.quantize import MX, ROW
from ..ops.quantize import quantize as _quantize
from ..ops.swiglu import swiglu_gemm
from .gradients import refuse_backward


@torch.library.custom_op("tvm_fp8::gemm", mutates_args=())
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


@torch.library.custom_op("tvm_fp8::quantize", mutates_args=())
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


@torch.library.custom_op("tvm_fp8::linear", mutates_args=())
def linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, accumulate: str = "precise"
) -> Tensor:
    q, scale_x = _quantized_rows(x, weight, scale)
    y = _gemm(q, weight, scale_x, scale, bias=bias, out_dtype=x.dtype, accumulate=accumulate)
    return y.view(*x.shape[:-1], y.shape[-1])


@linear.register_fake
def _(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None, accumulate: str = "precise"
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@torch.library.custom_op("tvm_fp8::_gated_mlp", mutates_args=())
def gated_mlp(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    bias: Tensor | None,
    accumulate: str,
) -> Tensor:
    q, scale = _quantized_rows(x, gate_up, gate_up_scale)
    q, scale = swiglu_gemm(q, gate_up, scale, gate_up_scale, out_dtype=q.dtype, accumulate=accumulate)
    y = _gemm(q, down, scale, down_scale, bias=bias, out_dtype=x.dtype, accumulate=accumulate)
    return y.view(*x.shape[:-1], y.shape[-1])


@gated_mlp.register_fake
def _(x: Tensor, gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], down.shape[0]))


for _op in (gemm, quantize, linear, gated_mlp):
    refuse_backward(_op)


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch._scaled_mm`, on our kernels: `mat2` is (K, N), and `scale_b` is laid out likewise."""
    for name, x in (("input", input), ("mat2", mat2), ("scale_a", scale_a), ("scale_b", scale_b)):
        if not isinstance(x, Tensor) and not (x is None and name == "scale_a"):
            raise Error(f"`{name}` is a {type(x).__name__}: pass a torch tensor")
    out_dtype = out_dtype or input.dtype
    if input.ndim != 2 or mat2.ndim != 2 or input.shape[1] != mat2.shape[0]:
        raise Error(f"cannot multiply {tuple(input.shape)} by {tuple(mat2.shape)}: pass (M, K) and (K, N)")
    if scale_result is not None and out_dtype.itemsize == 1:  # torch, too, ignores it for wider results
        raise Error("`scale_result` is not supported: fold it into `scale_a` and `bias`")
    k, n = mat2.shape
    if scale_b.shape == (n, 1) and n not in (1, ceil_div(k, BLOCK)):
        raise Error(
            f"`scale_b` has shape {tuple(scale_b.shape)}, but a scale a column is (1, N): transpose it"
        )
    scale_b = scale_b.mT if scale_b.ndim == 2 else scale_b
    bias = None if bias is None else bias.reshape(-1)
    return gemm(input, mat2.mT, scale_a, scale_b, bias, out_dtype, "fast" if use_fast_accum else "precise")


def _quantized_rows(x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    block = weights.activation_block(weights.block_of(tuple(weight.shape), tuple(scale.shape)))
    if x.shape[-1:] != weight.shape[1:]:
        raise Error(f"the input has shape {tuple(x.shape)}, but the layer takes (..., {weight.shape[1]})")
    if x.dtype.itemsize == 1:
        raise Error(
            f"the input is {x.dtype}: pass floats. If the model casts it to `weight.dtype`, "
            "name this layer in `convert`'s `skip`"
        )
    rows = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    fnuz = weight.dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    return _quantize(rows, "float8_e4m3fnuz" if fnuz else weights.DTYPE, block)
