"""Layers with frozen FP8 weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Error
from ..kernels.gemm import BLOCK
from ..ops import weights
from ..ops.operands import ACCUMULATE_MODES, FLOATS, FNUZ, FP8
from ..ops.quantize import MX, quantize
from ..runtime.arrays import dtype_name
from . import functional, ops

E8M0 = torch.float8_e8m0fnu
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Quantized(nn.Module):
    """A module that holds narrow weights and their scales."""

    def scaled_weights(self) -> dict[str, str]:
        """The name of each FP8 weight, with that of its scales."""
        raise NotImplementedError

    def uncast(self) -> list[Tensor]:
        """The tensors whose dtypes are part of the format."""
        return [getattr(self, name) for pair in self.scaled_weights().items() for name in pair]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` must not cast a weight or its scales, so `fn` sees them as integers."""
        own = self.uncast()

        def keeping_dtype(x: Tensor) -> Tensor:
            if not any(x is y for y in own):
                return fn(x)
            bits = fn(x.view(_BITS[x.itemsize]))
            was_cast = bits.dtype != _BITS[x.itemsize]  # `model.type()` casts integers too
            return x.to(bits.device) if was_cast else bits.view(x.dtype)

        return super()._apply(keeping_dtype, recurse)


class Linear(Quantized, nn.Linear):
    """`x @ (weight * scale).T + bias`, with `x` quantized on every call. The result has the dtype of `x`.

    `weight` is FP8, of shape (N, K). `scale` is one value, one a row, one a 128×128 or 1×128 block, or MX.
    It is an `nn.Linear` because tensor parallelism and LoRA libraries take no other class.
    """

    def __init__(
        self, weight: Tensor, scale: Tensor, bias: Tensor | None = None, *, accumulate: str = "precise"
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(weight, Tensor) or not is_fp8(weight.dtype):
            raise Error("`weight` must be an FP8 tensor: to quantize a layer, use `Linear.from_float`")
        scale = torch.as_tensor(scale).detach().to(weight.device)
        scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
        self.block = weights.stored_block_of(tuple(weight.shape), tuple(scale.shape), dtype_name(scale.dtype))
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise Error(f"`bias` has shape {tuple(bias.shape)}, but must have shape ({self.out_features},)")
        self.accumulate = checked_accumulate(accumulate)
        # Checkpoints use these names. Despite the second, both are multiplied.
        self._scale_name = "weight_scale_inv" if self.block == weights.SQUARE else "weight_scale"
        self.weight = frozen(weight.contiguous())
        self.register_buffer(self._scale_name, (scale if self.block == MX else scale.float()).contiguous())
        self.register_parameter("bias", None if bias is None else frozen(bias.to(weight.device)))
        self._kind = ops.activation_format(weight, self.scale)

    @classmethod
    def from_float(
        cls, layer: nn.Module, block: weights.Block = weights.SQUARE, *, accumulate: str = "precise"
    ) -> "Linear":
        """Quantizes a `torch.nn.Linear`, or a `Conv1D` of transformers, which stays as it is."""
        weight = float_weight(layer)
        if weight is None:
            raise Error(f"cannot quantize a {type(layer).__name__}: pass a torch.nn.Linear")
        q, scale = quantize(checked_floats(weight), weights.DTYPE, weights.checked_block(block))
        return cls(q, scale, layer.bias, accumulate=accumulate)

    @property
    def scale(self) -> Tensor:
        return getattr(self, self._scale_name)

    def scaled_weights(self) -> dict[str, str]:
        return {"weight": self._scale_name}

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if type(weight) is not nn.Parameter and is_sharded(weight):
            from . import sharding

            local = functools.partial(functional.linear, accumulate=self.accumulate, kind=self._kind)
            return sharding.linear(local, x, weight, self.scale, self.bias)
        return functional.linear(x, weight, self.scale, self.bias, self.accumulate, self._kind)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, block={self.block}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Tensor parallelism shards a layer's weight by this call, and knows nothing of its scales."""
        if name == "weight" and is_sharded(param):
            from . import sharding

            setattr(self, self._scale_name, sharding.sharded_scale(param, self.scale, self.block))
        super().register_parameter(name, param)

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
    """`down(silu(gate(x)) * up(x))` in three kernels. It keeps the layers, and so the state's names.

    It holds nothing of its own that could go stale: the kernel reads the layers' tensors, which lie side by
    side. Layers that have since been wrapped, hooked or sharded are called one by one.
    """

    def __init__(self, gate: str, up: str, down: str, layers: dict[str, Linear]) -> None:
        super().__init__()
        self._roles = gate, up, down
        for name, layer in layers.items():
            self.add_module(name, layer)
        self._join()
        self.register_load_state_dict_post_hook(GatedMLP._join)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self._layers()
        if not can_fuse(gate, up, down) or (isinstance(x, Tensor) and x.is_nested):
            return down(nn.functional.silu(gate(x)) * up(x))
        bias = down._parameters["bias"]
        state = *_tensors(gate), *_tensors(up), *_tensors(down), bias, down.accumulate
        if functional.is_unobserved(x, state[0], bias):
            return ops.run_gated_mlp(x, *state)
        return ops.gated_mlp(functional.autocast(x), *state)

    def _layers(self) -> list[Any]:
        return [self._modules[name] for name in self._roles]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._join()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._join()

    def _join(self, *_: Any) -> None:
        """The kernel takes one weight, so the two layers' become its halves. Their scales do likewise."""
        gate, up, down = self._layers()
        if not can_fuse(gate, up, down) or gate.weight.is_meta:
            return
        for pair in (gate.weight, up.weight), (gate.scale, up.scale):
            if pair[0].numel() > 1 and ops.joined(*pair) is None:
                with torch.inference_mode(pair[0].is_inference()):
                    whole = torch.cat([x.detach().view(torch.uint8) for x in pair]).view(pair[0].dtype)
                    pair[0].data, pair[1].data = whole.chunk(2)


def can_fuse(gate: Any, up: Any, down: Any) -> bool:
    for layer in (gate, up, down):
        if (
            type(layer) is not Linear
            or layer._forward_hooks
            or layer._forward_pre_hooks
            or layer._backward_hooks
        ):
            return False
        if layer.block == MX or layer.accumulate != down.accumulate or "weight" not in layer._parameters:
            return False
    first, second = gate._parameters["weight"], up._parameters["weight"]
    return (
        gate.block == up.block
        and gate.out_features % BLOCK == 0
        and gate._parameters["bias"] is None
        and up._parameters["bias"] is None
        and not is_sharded(first)
        and first.shape == second.shape
        and first.dtype == second.dtype
        and first.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    )


def _tensors(layer: Any) -> tuple[Tensor, Tensor]:
    """Its weight and scales. As attributes, they would cost a microsecond each."""
    return layer._parameters["weight"], layer._buffers[layer._scale_name]


def float_weight(layer: nn.Module) -> Tensor | None:
    """A linear layer's weight as (N, K). A subclass may compute anything, so it does not count."""
    kind = type(layer)
    if kind is nn.Linear:
        return layer.weight
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return layer.weight.T if is_conv1d else None


def checked_floats(weight: Tensor) -> Tensor:
    if weight.is_meta:
        raise Error("the layer's weight is on the meta device: load its values first")
    if is_sharded(weight):
        raise Error("the layer is sharded: `convert` the model first, and shard it afterwards")
    if dtype_name(weight.dtype) not in FLOATS:
        raise Error(f"the layer's weight is {weight.dtype}: cast the model to one of {', '.join(FLOATS)}")
    return weight.detach()


def checked_accumulate(accumulate: str) -> str:
    if accumulate not in ACCUMULATE_MODES:
        raise Error(f"`accumulate` is {accumulate!r}, but must be 'precise' or 'fast'")
    return accumulate


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype_name(dtype) in (*FP8, *FNUZ)


def is_silu(module: Any) -> bool:
    """Whether it is torch's module, or that of transformers."""
    return type(module).__name__ in ("SiLU", "SiLUActivation")


def frozen(x: Tensor) -> nn.Parameter:
    return nn.Parameter(x.detach(), requires_grad=False)


def is_sharded(x: Any) -> bool:
    """Importing DTensor takes a second, so only those who use it pay."""
    return type(x).__name__ == "DTensor"
