"""A backward pass through our ops raises when it runs, and not when torch.compile traces it."""

from typing import Any

import torch
from torch import Tensor

from ..errors import Error


class _NoGradient(Error, RuntimeError):
    """Torch's own refusals of a backward pass are RuntimeErrors."""


@torch.library.custom_op("tvm_fp8::_no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor) -> Tensor:
    raise _NoGradient("FP8 layers have no autograd: train the float model, and `convert` it afterwards")


@_no_gradient.register_fake
def _(gradient: Tensor) -> Tensor:
    return gradient.new_empty((), dtype=torch.float32)


def refuse_backward(op: Any) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        never = _no_gradient(gradients[-1])
        return tuple(
            never.to(form[1]).expand(form[0]) if needed else None
            for needed, form in zip(ctx.needs_input_grad, ctx.forms, strict=False)
        )

    op.register_autograd(backward, setup_context=remember)
