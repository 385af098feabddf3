"""Backward passes. A layer passes a gradient to its input and its bias, as if its input had not been rounded.

Any other gradient is refused when the pass runs, and not when torch.compile traces it.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..errors import Error
from . import ops
from .narrow import ops as narrow_ops
from .operators import Operator

Gradients = tuple[Tensor | None, ...]


class _NoGradient(Error, RuntimeError):
    """Torch's own refusals of a backward pass are RuntimeErrors."""


@torch.library.custom_op("tvm_fp8::_no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor) -> Tensor:
    raise _NoGradient(
        "FP8 values and scales have no autograd, and only a layer's input and bias do: freeze the FP8 "
        "weights, or train the float model and `convert` it afterwards"
    )


@_no_gradient.register_fake
def _(gradient: Tensor) -> Tensor:
    return gradient.new_empty((), dtype=torch.float32)


@torch.library.custom_op("tvm_fp8::_grouped_backward", mutates_args=())
def _grouped_backward(gradient: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor) -> Tensor:
    """One expert is widened at a time, so the host waits for `offsets`."""
    result = gradient.new_zeros((len(gradient), weight.shape[2]))
    for group, (first, end) in enumerate(pairwise(offsets.tolist())):
        if first < end:
            result[first:end] = _through(gradient[first:end], weight[group], scale[group])
    return result


@_grouped_backward.register_fake
def _(gradient: Tensor, weight: Tensor, *_: object) -> Tensor:
    return gradient.new_empty((gradient.shape[0], weight.shape[2]))


def _through(gradient: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return gradient @ ops.dequantize(weight.detach(), scale.detach(), gradient.dtype)


def _of_bias(gradient: Tensor) -> Tensor:
    return gradient.reshape(-1, gradient.shape[-1]).sum(0)


def _of_biases(gradient: Tensor, offsets: Tensor) -> Tensor:
    groups = torch.bucketize(torch.arange(gradient.shape[0], device=offsets.device), offsets[1:], right=True)
    return gradient.new_zeros((offsets.shape[0] - 1, gradient.shape[1])).index_add(0, groups, gradient)


def _product(ctx: Any, gradient: Tensor) -> dict[int, Tensor | None]:
    """The quantized `x` gets none. It was detached, but torch.export's decompositions forget that."""
    found: dict[int, Tensor | None] = {4: None, 5: None}
    found |= {0: _through(gradient, *ctx.saved_tensors)} if ctx.needs_input_grad[0] else {}
    return found | ({3: _of_bias(gradient)} if ctx.needs_input_grad[3] else {})


def _gated_mlp(ctx: Any, gradient: Tensor) -> dict[int, Tensor]:
    """The forward pass never stores the gate and the up projection, so they are computed again."""
    x, gate, gate_scale, up, up_scale, down, down_scale = ctx.saved_tensors
    gated, raised = ops.linear(x, gate, gate_scale), ops.linear(x, up, up_scale)
    hidden = _through(gradient, down, down_scale)
    slope = gated.sigmoid() * (1 + gated - silu(gated))
    found = {
        0: _through(hidden * raised * slope, gate, gate_scale) + _through(hidden * silu(gated), up, up_scale)
    }
    return found | ({7: _of_bias(gradient)} if ctx.needs_input_grad[7] else {})


def _grouped_linear(ctx: Any, gradient: Tensor) -> dict[int, Tensor]:
    weight, scale, offsets, rows = ctx.saved_tensors
    found = {0: _grouped_backward(gradient, weight, scale, offsets)}
    if rows is not None:
        found[0] = gradient.new_zeros(ctx.forms[0][0]).index_add(0, rows, found[0])
    return found | ({3: _of_biases(gradient, offsets)} if ctx.needs_input_grad[3] else {})


def _mix(ctx: Any, gradient: Tensor) -> dict[int, Tensor]:
    rows, places, factors = ctx.saved_tensors
    each = (gradient[:, None] * factors[..., None]).to(rows.dtype).flatten(0, 1)
    of_rows = torch.zeros_like(rows).index_add(0, places.flatten(), each)
    return {0: of_rows, 2: (rows[places] * gradient[:, None]).sum(-1, dtype=factors.dtype)}


def _narrow_linear(ctx: Any, gradient: Tensor) -> dict[int, Tensor]:
    offsets, form = ctx.saved_tensors[-1], ctx.options[0]
    found = {0: narrow_ops.backward(gradient, *ctx.saved_tensors, form)} if ctx.needs_input_grad[0] else {}
    if ctx.needs_input_grad[5]:
        found[5] = _of_bias(gradient) if offsets is None else _of_biases(gradient, offsets)
    return found


def _register(op: Operator, differentiate: Any = lambda *_: {}, saved: tuple[int, ...] = ()) -> None:
    """`differentiate` gives gradients by their input's place, and finds the inputs `saved` in its context."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]
        ctx.options = [x for x in inputs if isinstance(x, str)]
        ctx.save_for_backward(*(inputs[at] for at in saved))
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        given = [x for x in gradients if x is not None]
        found = differentiate(ctx, given[-1]) if given else dict.fromkeys(range(len(ctx.forms)))

        def gradient(at: int) -> Tensor | None:
            shape, dtype = ctx.forms[at]
            if at not in found:
                return _no_gradient(given[-1]).to(dtype).expand(shape)
            return None if (own := found[at]) is None else own.to(dtype)

        return tuple(gradient(at) if needed else None for at, needed in enumerate(ctx.needs_input_grad))

    op.differentiable.register_autograd(backward, setup_context=remember)


def register() -> None:
    _register(ops.gemm)
    _register(ops.quantize)
    _register(ops.product, _product, (1, 2))
    _register(ops.gated_mlp, _gated_mlp, tuple(range(7)))
    _register(ops.grouped_linear, _grouped_linear, (1, 2, 4, 5))
    _register(ops.mix, _mix, (0, 1, 2))
    _register(narrow_ops.linear, _narrow_linear, (1, 2, 3, 4, 6))
