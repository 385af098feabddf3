"""What the layers call. It goes through torch's dispatcher only if something there must see the call."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import experts
from ..ops import linear as plans
from . import ops, sharing

_C = torch._C
_PLAIN = (Tensor, nn.Parameter)


def linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, accumulate: str, kind: Hashable
) -> Tensor:
    """`kind` is the layer's `ops.activation_format`."""
    if not is_unobserved(x, weight, bias):
        if isinstance(x, Tensor) and x.is_nested:
            return over_nested(lambda rows: linear(rows, weight, scale, bias, accumulate, kind), x)
        return ops.linear(autocast(x), weight, scale, bias, accumulate)
    memo = sharing.memo_for(x)
    if memo is None:
        return plans.linear((x.contiguous(), weight, scale, bias, None, None), (accumulate, False))
    if quantized := memo.recall(x, kind):
        return plans.linear((x, weight, scale, bias, *quantized), (accumulate, False))
    y, q, scale_q = plans.linear((x.contiguous(), weight, scale, bias, None, None), (accumulate, True))
    if q is not None:
        memo.keep(x, kind, (q, scale_q))
    return y


def route(index: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    if is_unobserved(index, index, None):
        return experts.route((index,), (groups,))  # type: ignore[no-any-return]
    return ops.route(index, groups)  # type: ignore[no-any-return]


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    rows: Tensor | None,
    accumulate: str,
) -> Tensor:
    if is_unobserved(x, weight, bias):
        return ops.run_grouped_linear(x, weight, scale, bias, offsets, rows, accumulate)
    return ops.grouped_linear(autocast(x), weight, scale, bias, offsets, rows, accumulate)


def gated_experts(x: Tensor, gate_up: Tensor, *rest: Any) -> Tensor:
    if is_unobserved(x, gate_up, None):
        return ops.run_gated_experts(x, gate_up, *rest)
    return ops.gated_experts(autocast(x), gate_up, *rest)


def mix(rows: Tensor, places: Tensor, factors: Tensor) -> Tensor:
    if is_unobserved(rows, factors, None):
        return experts.mix((rows, places, factors))
    return ops.mix(rows, places, factors)


def is_unobserved(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are ordinary tensors, with no gradient wanted, no tracer at work and no mode on."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or type(weight) not in _PLAIN
        or x.is_meta
        or x.is_nested
        or (
            (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad))
            and _C.is_grad_enabled()
        )
        or _C._is_any_autocast_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
    )


def autocast(x: Tensor) -> Tensor:
    """As autocast would cast the input of `nn.Linear`."""
    if isinstance(x, Tensor) and not x.is_meta and x.is_floating_point() and x.itemsize in (2, 4):
        device = x.device.type
        return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
    return x


def over_nested(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(
            layer(x.values()), x.offsets(), x.lengths(), x._ragged_idx
        )
    return torch.nested.as_nested_tensor(layer(torch.cat(x.unbind())).split([len(y) for y in x.unbind()]))
