"""The experts of a transformers model, as two grouped GEMMs."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.gemm import BLOCK
from ..ops import weights
from ..ops.quantize import ROW, quantize
from ..runtime.arrays import dtype_name
from . import functional
from .layers import Quantized, checked_accumulate, checked_floats, frozen, is_silu
from .operators import is_inference

_SCALE = "_scale_inv"


class Routed(Quantized):
    """Stands in for a module that follows transformers' experts interface. A subclass holds the weights."""

    is_transposed: bool

    def __init__(self, original: nn.Module, accumulate: str) -> None:
        super().__init__()
        self.__dict__.update(
            {k: v for k, v in vars(original).items() if k not in vars(self) and k != "forward"}
        )
        self._parameters.update(original._parameters)
        self._buffers.update(original._buffers)
        self._non_persistent_buffers_set.update(original._non_persistent_buffers_set)
        self._modules.update(original._modules)
        self._original: Any = type(original)  # whose methods say what happens between the GEMMs
        self._names, self.accumulate = names(original), checked_accumulate(accumulate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """No shape depends on the routing, so the host waits for nothing."""
        groups, chosen = getattr(self, self._names[0]).shape[0], top_k_index.shape[-1]
        # An index of `groups` means no expert. The last one takes such a token, and it counts for nothing.
        index = top_k_index.reshape(-1, chosen)
        experts = index.clamp(0, groups - 1).long()
        factors = top_k_weights.reshape(-1, chosen).where(experts == index, 0)
        total = self._mixture(hidden_states.flatten(0, -2), experts, factors)
        return total.to(hidden_states.dtype).view(*hidden_states.shape[:-1], total.shape[-1])

    def _mixture(self, x: Tensor, experts: Tensor, factors: Tensor) -> Tensor:
        first, second = self._names
        offsets, tokens, places = functional.route(experts, getattr(self, first).shape[0])
        y = self._project(first, x, offsets, tokens)
        y = self._original._apply_gate(self, y) if self.has_gate else self.act_fn(y)
        y = self._project(second, y, offsets, None)
        if getattr(self, "has_post_expert_norm", False):
            by_row = torch.empty_like(tokens).scatter_(0, places.flatten(), experts.flatten())
            y = self._original._apply_post_expert_norm(self, y, by_row)
        return functional.mix(y, places, factors)

    def _project(self, name: str, x: Tensor, offsets: Tensor, rows: Tensor | None) -> Tensor:
        """`x[rows]`, or all of `x`, by the weights of that name."""
        raise NotImplementedError


class Experts(Routed):
    """With FP8 weights, which keep the module's names and axes.

    `projections` holds (G, N, K) weights with their 3-D scales. Where the module keeps its weights as
    (G, K, N), ours are transposed views, so that a state dict never leaves the order of the axes in doubt.
    """

    def __init__(
        self, original: nn.Module, projections: dict[str, tuple[Tensor, Tensor]], accumulate: str
    ) -> None:
        super().__init__(original, accumulate)
        for name, (weight, scale) in projections.items():
            self.register_parameter(name, frozen(turned(self, weight.contiguous())))
            self.register_buffer(name + _SCALE, turned(self, scale.contiguous()))

    @classmethod
    def from_float(cls, original: nn.Module, block: weights.Block, *, accumulate: str) -> "Experts":
        block = weights.checked_block(block)
        projections = {
            name: _quantized(original, name, getattr(original, name), block) for name in names(original)
        }
        return cls(original, projections, accumulate)

    @property
    def block(self) -> weights.Block:
        weight, scale = (turned(self, getattr(self, "down_proj" + suffix)) for suffix in ("", _SCALE))
        return weights.stored_block_of(weight.shape[1:], scale.shape[1:], dtype_name(scale.dtype))

    def scaled_weights(self) -> dict[str, str]:
        return {name: name + _SCALE for name in self._names}

    def extra_repr(self) -> str:
        return f"{tuple(getattr(self, self._names[0]).shape)}, block={self.block}"

    def _mixture(self, x: Tensor, experts: Tensor, factors: Tensor) -> Tensor:
        """The commonest kind is one call in inference, in which the gate's kernel also quantizes."""
        if is_inference() and self._is_swiglu():
            first, second = map(self._scaled, self._names)
            if all(map(_has_blocks, (first, second))) and second[0].shape[2] % BLOCK == 0:
                return functional.gated_experts(x, *first, *second, experts, factors, self.accumulate)
        return super()._mixture(x, experts, factors)

    def _is_swiglu(self) -> bool:
        is_plain = self.has_gate and not (self.has_bias or getattr(self, "has_post_expert_norm", False))
        is_default = is_plain and self._original._apply_gate.__name__ == "_default_apply_gate"
        return bool(is_default) and is_silu(self.act_fn)

    def _project(self, name: str, x: Tensor, offsets: Tensor, rows: Tensor | None) -> Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return functional.grouped_linear(x, *self._scaled(name), bias, offsets, rows, self.accumulate)

    def _scaled(self, name: str) -> tuple[Tensor, Tensor]:
        return turned(self, getattr(self, name)), turned(self, getattr(self, name + _SCALE))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A model that version 1 converted has its experts in floats."""
        for name in self._names:
            key, own = prefix + name, getattr(self, name)
            weight = state.get(key)
            floats = isinstance(weight, Tensor) and weight.itemsize > 1 and key + _SCALE not in state
            if floats and state[key].shape == own.shape:
                pair = _quantized(self, name, state[key], self.block)
                state[key], state[key + _SCALE] = (turned(self, x) for x in pair)
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


def names(module: nn.Module) -> tuple[str, ...]:
    """Those of its two weights, if the module is one of float experts that `Experts` can stand in for."""
    if isinstance(module, Routed) or not all(
        hasattr(module, x) for x in ("has_gate", "has_bias", "is_transposed")
    ):
        return ()
    found = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    stacked = all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in found)
    return found if stacked else ()


def turned(module: Any, x: Any) -> Any:
    """From the module's order of axes to (G, N, K), or back."""
    return x.mT if module.is_transposed else x


def _has_blocks(scaled: tuple[Tensor, Tensor]) -> bool:
    """Whether a weight has a float32 scale for each 128 values along K, as its input then has too."""
    weight, scale = scaled
    return scale.dtype == torch.float32 and BLOCK * scale.shape[2] >= weight.shape[2]


def _quantized(module: nn.Module, name: str, weight: Tensor, block: weights.Block) -> tuple[Tensor, Tensor]:
    weight = turned(module, checked_floats(weight))
    groups, n, _ = weight.shape
    if block is None:  # the kernel takes no single scale a group, but one a row
        q, scale = quantize(weight.flatten(1), weights.DTYPE, ROW)
        return q.view(weight.shape), scale[:, None].expand(groups, n, 1)
    q, scale = quantize(weight, weights.DTYPE, block)
    if block == weights.SQUARE and name == "gate_up_proj" and n % (2 * BLOCK) and not module.is_transposed:
        scale = scale.repeat_interleave(BLOCK, 1)[:, :n]  # files part gate from up, which share a block here
    return q, scale
