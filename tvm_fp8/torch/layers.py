"""Inference layers with FP8 weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error
from ..ops import weights
from ..ops.operands import ACCUMULATE_MODES, FLOATS, FNUZ, FP8
from ..ops.quantize import ROW, quantize
from ..runtime.arrays import dtype_name
from . import ops

_BITS = {1: torch.uint8, 4: torch.int32}


class Linear(nn.Module):
    """`x @ (weight * scale).T + bias`, with `x` quantized on every call. The result has the dtype of `x`.

    `weight` is FP8, of shape (N, K). `scale` is one value, one a row, or one a 128×128 block.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, scale: Tensor, bias: Tensor | None = None, *, accumulate: str = "precise"
    ) -> None:
        super().__init__()
        if not isinstance(weight, Tensor) or dtype_name(weight.dtype) not in (*FP8, *FNUZ):
            raise Error("`weight` must be an FP8 tensor: to quantize a layer, use `Linear.from_float`")
        scale = torch.as_tensor(scale).detach().to(weight.device, torch.float32)
        self.block = weights.block_of(tuple(weight.shape), tuple(scale.shape))
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise Error(f"`bias` has shape {tuple(bias.shape)}, but must have shape ({self.out_features},)")
        if accumulate not in ACCUMULATE_MODES:
            raise Error(f"`accumulate` is {accumulate!r}, but must be 'precise' or 'fast'")
        self.accumulate = accumulate
        # Checkpoints use these names. Despite the second, both are multiplied.
        self._scale_name = "weight_scale_inv" if self.block == weights.SQUARE else "weight_scale"
        self.register_buffer("weight", weight.detach().contiguous())
        self.register_buffer(self._scale_name, scale.contiguous())
        self.register_buffer("bias", None if bias is None else bias.detach().to(weight.device))

    @classmethod
    def from_float(
        cls, layer: nn.Module, block: weights.Block = weights.SQUARE, *, accumulate: str = "precise"
    ) -> "Linear":
        """Quantizes a `torch.nn.Linear`, or a `Conv1D` of transformers, which stays as it is."""
        weight = float_weight(layer)
        if weight is None:
            raise Error(f"cannot quantize a {type(layer).__name__}: pass a torch.nn.Linear")
        if weight.is_meta:
            raise Error("the layer's weight is on the meta device: load its values first")
        if dtype_name(weight.dtype) not in FLOATS:
            raise Error(f"the layer's weight is {weight.dtype}: cast the model to one of {', '.join(FLOATS)}")
        q, scale = quantize(weight.detach(), weights.DTYPE, weights.checked_block(block))
        return cls(q, scale, layer.bias, accumulate=accumulate)

    @property
    def scale(self) -> Tensor:
        return getattr(self, self._scale_name)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.scale, self.bias, self.accumulate)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, block={self.block}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` must not cast the weight or its scales, so `fn` sees them as integers."""
        own = (self.weight, self.scale)

        def keeping_dtype(x: Tensor) -> Tensor:
            if not any(x is y for y in own):
                return fn(x)
            bits = fn(x.view(_BITS[x.itemsize]))
            was_cast = bits.dtype != _BITS[x.itemsize]  # `model.type()` casts integers too
            return x.to(bits.device) if was_cast else bits.view(x.dtype)

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """torch would round a float weight to FP8 and keep the old scales."""
        weight = state.get(prefix + "weight")
        if isinstance(weight, Tensor) and weight.itemsize > 1 and prefix + self._scale_name not in state:
            raise Error(
                f"`{prefix}weight` is {weight.dtype} with no scales, but the layer is FP8: "
                "load float weights first, and `convert` afterwards"
            )
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


class GatedMLP(nn.Module):
    """`down(silu(gate(x)) * up(x))` in three kernels. It keeps the layers, and so the state's names."""

    def __init__(self, gate: str, up: str, down: str, layers: dict[str, Linear]) -> None:
        super().__init__()
        self._roles = gate, up, down
        for name, layer in layers.items():
            self.add_module(name, layer)
        self._join()
        self.register_load_state_dict_post_hook(GatedMLP._join)

    def forward(self, x: Tensor) -> Tensor:
        down = getattr(self, self._roles[2])
        return ops.gated_mlp(
            x, self._weight, self._scale, down.weight, down.scale, down.bias, down.accumulate
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._join()
        return self

    def _join(self, *_: Any) -> None:
        """The kernel takes one weight, so the two layers' become its halves."""
        gate, up = halves = [getattr(self, name) for name in self._roles[:2]]
        self._weight = torch.cat([x.weight.view(torch.uint8) for x in halves]).view(gate.weight.dtype)
        gate.weight, up.weight = self._weight.chunk(2)
        by_rows = gate.block in (None, ROW)
        self._scale = torch.cat(
            [x.scale.reshape(-1).expand(x.out_features) if by_rows else x.scale for x in halves]
        )


def float_weight(layer: nn.Module) -> Tensor | None:
    """A linear layer's weight as (N, K). A subclass may compute anything, so it does not count."""
    kind = type(layer)
    if kind is nn.Linear:
        return layer.weight
    return (
        layer.weight.T if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") else None
    )
