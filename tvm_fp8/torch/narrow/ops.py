"""Products with a packed weight, as autograd and torch.compile see them."""

from itertools import pairwise

import torch
from torch import Tensor

from ...ops import linear as plans
from ...ops import weights
from ...ops.gemm import grouped_gemm
from ...ops.parts import PackedWeight
from ...ops.quantize import dequantize
from ...runtime.arrays import dtype_name
from ..operators import Operator


def run_linear(
    x: Tensor,
    words: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    coarse: Tensor | None,
    bias: Tensor | None,
    offsets: Tensor | None,
    form: str,
    accumulate: str,
) -> Tensor:
    """With `offsets`, the weights are experts'. `form` is the weight's `weights.form_of`."""
    dtype, a = x.dtype, (x.bfloat16() if x.dtype == torch.float32 else x).contiguous()
    if offsets is None:
        return plans.narrow_linear((a, words, scales, zeros, coarse, bias), (form, dtype, accumulate))
    weight = assembled(form, words, scales, zeros, coarse)
    plans.check_input(tuple(x.shape), dtype_name(dtype), weight.shape[-1])
    return grouped_gemm(a, weight, offsets=offsets, bias=bias, out_dtype=dtype, accumulate=accumulate)


linear = Operator("_narrow_linear", run_linear)


@linear.register_fake
def _(x: Tensor, *rest: object) -> Tensor:
    (*_, n, k), _ = weights.parsed_form(rest[-2])
    plans.check_input(tuple(x.shape), dtype_name(x.dtype), k)
    return x.new_empty((*x.shape[:-1], n))


@torch.library.custom_op("tvm_fp8::_narrow_backward", mutates_args=())
def backward(
    gradient: Tensor,
    words: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    coarse: Tensor | None,
    offsets: Tensor | None,
    form: str,
) -> Tensor:
    """The input's gradient. One expert is widened at a time, so the host waits for `offsets`."""
    weight = assembled(form, words, scales, zeros, coarse)
    if offsets is None:
        return gradient @ dequantize(weight, out_dtype=gradient.dtype)
    result = gradient.new_zeros((len(gradient), weight.shape[-1]))
    for group, (first, end) in enumerate(pairwise(offsets.tolist())):
        if first < end:
            arrays = tuple(None if x is None else x[group] for x in weight.arrays)
            expert = PackedWeight(weight.shape[1:], weight.spec, arrays)
            result[first:end] = gradient[first:end] @ dequantize(expert, out_dtype=gradient.dtype)
    return result


@backward.register_fake
def _(gradient: Tensor, *rest: object) -> Tensor:
    shape, _ = weights.parsed_form(rest[-1])
    return gradient.new_empty((*gradient.shape[:-1], shape[-1]))


def assembled(form: str, *arrays: Tensor | None) -> PackedWeight:
    """A layer keeps its words as int32, since much of torch takes no uint32."""
    unsigned = (x.view(torch.uint32) if x is not None and x.dtype == torch.int32 else x for x in arrays)
    return PackedWeight(*weights.parsed_form(form), tuple(unsigned))
