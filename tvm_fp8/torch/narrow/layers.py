"""Layers whose frozen weights are packed. They hold nothing else of them, and unpack them to be stored."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Error
from ...ops import weights
from .. import functional
from ..experts import Routed
from ..layers import Quantized, checked_accumulate, frozen, is_sharded
from . import layouts, ops
from .codes import Codes

# Buffers, after the weight's name: the rest of a `PackedWeight`'s arrays, and the order of its columns.
_BUFFERS = ("_packed_scales", "_packed_zeros", "_packed_coarse", "_packed_order")


class Narrow(Quantized):
    """A weight's words are the parameter of its name. None of its tensors is in a state dict as it is."""

    _forms: dict[str, str]  # by the weights' names
    accumulate: str

    def uncast(self) -> list[Tensor]:
        return [x for name in self._forms for x in self._tensors(name) if x is not None]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if is_sharded(param):
            raise Error("a packed weight cannot be sharded: leave this layer out, or use an FP8 checkpoint")
        super().register_parameter(name, param)

    def _tensors(self, name: str) -> list[Any]:
        return [self._parameters[name], *(self._buffers[name + suffix] for suffix in _BUFFERS)]

    def _hold(self, name: str, codes: Codes) -> None:
        """In the memory that it has, where that fits, so that a CUDA graph sees the new values."""
        weight, order = codes.packed()
        signed = (
            x.view(torch.int32) if x is not None and x.dtype == torch.uint32 else x for x in weight.arrays
        )
        new = [*signed, order]
        old = self._tensors(name) if name in self._forms else [None] * len(new)
        for at, (x, y) in enumerate(zip(old, new, strict=True)):
            if (
                x is not None
                and y is not None
                and (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
            ):
                with torch.inference_mode():
                    x.copy_(y)
            elif at:
                self.register_buffer(name + _BUFFERS[at - 1], y, persistent=False)
            else:
                self.register_parameter(name, frozen(y))
        self._forms[name] = weights.form_of(weight)

    def _codes(self, name: str) -> Codes:
        *arrays, order = self._tensors(name)
        if arrays[0].is_meta:
            raise Error("a packed weight on the meta device has no values to store: `load` a float model")
        return Codes.unpacked(ops.assembled(self._forms[name], *arrays), order)

    def _multiply(self, name: str, x: Tensor, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        *arrays, order = self._tensors(name)
        if order is not None and x.shape[-1:] == order.shape:  # another shape is refused below
            x = x.index_select(-1, order)
        arguments: Any = *arrays, bias, offsets, self._forms[name], self.accumulate
        if functional.is_unobserved(x, arrays[0], bias):
            return ops.run_linear(x, *arguments)
        return ops.linear(functional.autocast(x), *arguments)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in self._forms:
            del state[prefix + name]
            state.update(
                layouts.stored(self._codes(name), prefix + name, vars(self).get("is_transposed", False))
            )

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """`state` is torch's own copy of this module's entries."""
        source = _State(
            {key: x for key, x in state.items() if key.startswith(prefix) and isinstance(x, Tensor)}
        )
        found = {x.key: x for x in layouts.find(source, layouts.Scheme())}
        for name, form in self._forms.items():
            key, (shape, _), words = prefix + name, weights.parsed_form(form), self._parameters[name]
            if key in found or key in state:
                given = found.get(key)
                if not (
                    given and given.shape == shape and given.length and (given.is_sorted or not shape[2:])
                ):
                    raise Error(
                        f"`{key}` is not a narrow weight of shape {shape}, as the layer's is: "
                        "`load` this checkpoint into a float model"
                    )
                device = source.forms[given.keys["q"]].device if words.is_meta else words.device
                self._hold(name, given.read(device))
                for taken in given.keys.values():
                    del state[taken]
            else:
                missing.append(key)
            state[key] = self._parameters[name]  # torch wants every parameter, and copies this onto itself
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles, like state dicts, hold no packed layout."""
        packed = {name + suffix for name in self._forms for suffix in ("", *_BUFFERS)}
        state = super().__getstate__()
        for kind in ("_parameters", "_buffers"):
            state[kind] = {key: None if key in packed else x for key, x in state[kind].items()}
        turned = state.get("is_transposed", False)
        return state | {
            "_forms": {name: layouts.stored(self._codes(name), name, turned) for name in self._forms}
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_forms": {}})
        for name, tensors in state["_forms"].items():
            (stored,) = layouts.find(_State(tensors), layouts.Scheme())
            self._hold(name, stored.read(tensors[stored.keys["q"]].device))


class NarrowLinear(Narrow, nn.Linear):
    """`x @ weight.T + bias`. `x` is not quantized, but float32 is rounded to bfloat16."""

    def __init__(self, weight: Codes, bias: Tensor | None, accumulate: str) -> None:
        nn.Module.__init__(self)
        self._forms, self.accumulate = {}, checked_accumulate(accumulate)
        self.out_features, self.in_features = len(weight.q), len(weight.groups)
        self._hold("weight", weight)
        self.register_parameter("bias", None if bias is None else frozen(bias))

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise Error(f"the input is a {type(x).__name__}: pass a tensor")
        if x.is_nested:
            return functional.over_nested(self.forward, x)
        return self._multiply("weight", x, self._parameters["bias"], None)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {weights.parsed_form(self._forms['weight'])[1].dtype}"


class NarrowExperts(Narrow, Routed):
    def __init__(
        self, original: nn.Module, projections: Iterable[tuple[str, Codes]], accumulate: str
    ) -> None:
        """`projections` gives each name with its `Codes`, which are packed before the next are asked for."""
        super().__init__(original, accumulate)
        self._forms = {}
        for name, codes in projections:
            self._hold(name, codes)

    def _project(self, name: str, x: Tensor, offsets: Tensor, rows: Tensor | None) -> Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return self._multiply(name, x if rows is None else x.index_select(0, rows), bias, offsets)


class _State:
    def __init__(self, forms: Any) -> None:
        self.forms = forms

    def read(self, key: str) -> Tensor:
        return self.forms[key].detach()
