"""`load`: checks a whole checkpoint against a float model, and then moves it in a tensor at a time."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ...errors import Error
from .. import experts, pretrained
from ..conversion import finished, take_over
from ..experts import Experts
from ..layers import Linear, Quantized, checked_accumulate, float_weight
from ..narrow.layers import NarrowExperts, NarrowLinear
from ..narrow.layouts import METHOD
from . import config, files, names, values
from .values import Stored, Value

_MOST_NAMED = 5
_CURE = "build the model from the checkpoint's config"


def load(
    model: nn.Module,
    checkpoint: str | os.PathLike[str] | Mapping[str, Tensor],
    *,
    accumulate: str = "precise",
    device: torch.device | str | int | None = None,
) -> nn.Module:
    """Loads a safetensors file, a folder of them or a state dict into a float model, and returns it.

    A layer whose weight is FP8 becomes a `Linear`, and FP8 experts become grouped GEMMs. Integer and FP4
    weights are packed. What the model has on the meta device goes to `device`. The model is not touched
    unless the checkpoint fits it.
    """
    if not isinstance(model, nn.Module) or not isinstance(checkpoint, Mapping | str | os.PathLike):
        raise Error(
            f"cannot load a {type(checkpoint).__name__} into a {type(model).__name__}: "
            "pass a torch.nn.Module, then a path or a state dict"
        )
    mover = _Mover(model, _matched(model, checkpoint), checked_accumulate(accumulate), _checked(device))
    return finished(mover.run())


def _checked(device: torch.device | str | int | None) -> torch.device | None:
    try:
        return None if device is None else torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise Error(f"cannot use the device {device!r} ({error}): name the CPU or a CUDA device") from None


def _matched(model: nn.Module, checkpoint: str | os.PathLike[str] | Mapping[str, Tensor]) -> dict[str, Value]:
    """The checkpoint's values by the model's keys, each of the right shape."""
    for name, module in model.named_modules():
        if isinstance(module, Quantized):
            raise Error(f"`{name or 'the layer'}` is FP8 already, or narrower: pass the float model")
    path = None if isinstance(checkpoint, Mapping) else Path(checkpoint)
    settings = config.of(model, path)
    scheme, wanted = config.scheme(settings), _tensors(model)
    tensors = (
        files.in_memory(checkpoint) if isinstance(checkpoint, Mapping) else files.Shards(Path(checkpoint))
    )
    stored = values.paired(tensors, scheme, wanted)
    is_spare = names.is_spare(model, settings, list(stored))
    is_published = path and (path / "config.json").is_file() and scheme.method != METHOD
    is_state = not is_published and all(key in stored for key in wanted)
    if is_state or not pretrained.is_pretrained(model):
        found: dict[str, Value] = {key: x for key, x in stored.items() if key in wanted}
        unknown = [key for key in stored if key not in wanted]
    else:
        found, unknown = names.renamed(model, stored, wanted)
    for key in stored.keys() - unknown:
        values.check(stored[key], wanted[key].dtype if key in wanted else torch.float32)
    for name, module in model.named_modules(remove_duplicate=False):
        key = _key(name, "weight")
        conv1d = float_weight(module) is not None and type(module) is not nn.Linear
        if (
            conv1d and key in found and found[key].is_quantized
        ):  # (N, K), as the `Linear` that was saved had it
            found[key] = found[key].transposed()
    given = {id(wanted[key]) for key in found if key in wanted}  # a checkpoint holds tied weights once
    problems = {
        "lacks": [key for key, x in wanted.items() if id(x) not in given],
        "has no place in the model for": [
            key for key in unknown if not (is_spare(key) or values.is_idle_bias(key, stored))
        ],
        "has other shapes for": [
            key for key, x in wanted.items() if key in found and found[key].shape != x.shape
        ],
    }
    if told := [f"{what} {_some(keys)}" for what, keys in problems.items() if keys]:
        raise Error(f"the checkpoint {', and '.join(told)}: {_CURE}")
    return {key: found[key] for key in wanted if key in found}


class _Mover:
    """Holds names and none of the model's tensors, so that each float weight is freed as it is replaced."""

    def __init__(
        self, model: nn.Module, found: dict[str, Value], accumulate: str, device: torch.device | None
    ) -> None:
        self.holder = nn.ModuleList([model])  # the model itself may be a layer to replace
        self.accumulate, self.device = accumulate, device
        places: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            places[module].append(name)
        self.layers = [
            (where, own)
            for module, where in places.items()
            if (own := _quantized_weights(module, where, found))
        ]
        taken = {_key(name, attribute) for where, own in self.layers for name in where for attribute in own}
        tied: dict[int, list[str]] = defaultdict(list)
        for key, tensor in _tensors(model).items():
            if key not in taken:
                tied[id(tensor)].append(key)
        self.rest = {keys[0]: _one_of(keys, found) for keys in tied.values()}
        if widened := [key for key, value in self.rest.items() if value.is_quantized]:
            warnings.warn(
                f"no kernel takes the layer, the blocks, the order or the zero points of {_some(widened)}, "
                "so they are loaded as floats. `convert` quantizes such linear layers and experts again",
                stacklevel=3,
            )

    def run(self) -> nn.Module:
        """What replaces meta tensors is all made first: running out of memory then changes nothing."""
        model = self.holder[0]
        is_meta = [
            getattr(model.get_submodule(where[0]), next(iter(own))).is_meta for where, own in self.layers
        ]
        ahead = [
            self._layer(*layer) if meta else None for layer, meta in zip(self.layers, is_meta, strict=True)
        ]
        new = self._from_meta(model)
        kept = {key: x for key, x in _tensors(model).items() if key in self.rest and not x.is_meta}
        for (where, own), layer in zip(self.layers, ahead, strict=True):
            self._install(where, layer or self._layer(where, own))
        model = self.holder[0]
        with torch.inference_mode():  # it may write any tensor, whichever mode made it
            for key, tensor in kept.items():
                self.rest[key].fill(tensor)
        for module in model.modules():
            for own_tensors in (module._parameters, module._buffers):
                own_tensors.update({name: new[x] for name, x in own_tensors.items() if x in new})
        return model

    def _from_meta(self, model: nn.Module) -> dict[Tensor | None, Tensor]:
        new: dict[Tensor | None, Tensor] = {}
        for key, old in _tensors(model).items():
            if key in self.rest and old.is_meta:
                value = self.rest[key]
                value.fill(
                    tensor := torch.empty(old.shape, dtype=old.dtype, device=self.device or value.device)
                )
                new[old] = (
                    nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
                )
        device = self.device or next((x.device for x in new.values()), torch.device("cpu"))
        return new | {old: x.to(device) for old, x in pretrained.computed_buffers(model).items()}

    def _layer(self, where: list[str], own: dict[str, Value]) -> nn.Module:
        old = self.holder[0].get_submodule(where[0])
        name, value = next(iter(own.items()))
        weight = getattr(old, name)
        device = (self.device or value.device) if weight.is_meta else weight.device
        is_narrow = value.narrow_form() is not None
        if experts.names(old) and is_narrow:
            return NarrowExperts(old, ((name, x.narrow(device)) for name, x in own.items()), self.accumulate)
        if experts.names(old):
            return Experts(old, {name: x.quantized(device) for name, x in own.items()}, self.accumulate)
        bias = None
        if "bias" in own:
            dtype = getattr(own["bias"], "dtype", torch.float32)
            own["bias"].fill(bias := torch.empty(own["bias"].shape, dtype=dtype, device=device))
        if is_narrow:
            return NarrowLinear(value.narrow(device), bias, self.accumulate)
        return Linear(*value.quantized(device), bias, accumulate=self.accumulate)

    def _install(self, where: list[str], new: nn.Module) -> None:
        take_over(self.holder[0].get_submodule(where[0]), new)
        for name in where:
            parent, _, child = _key("0", name).rstrip(".").rpartition(".")
            self.holder.get_submodule(parent)._modules[child] = new


def _quantized_weights(module: nn.Module, where: list[str], found: dict[str, Value]) -> dict[str, Value]:
    """What a layer of ours in this module's place would be made of, if anything. Weights are (..., N, K)."""

    def value(attribute: str) -> Value | None:
        return next((found[key] for name in where if (key := _key(name, attribute)) in found), None)

    is_linear = float_weight(module) is not None
    turned = type(module) is not nn.Linear if is_linear else getattr(module, "is_transposed", False)
    own = {}
    for attribute in ("weight",) if is_linear else experts.names(module):
        weight = value(attribute)
        if weight is None or not weight.is_quantized:
            return {}
        own[attribute] = weight.transposed() if turned else weight
    if not (all(x.narrow_form() for x in own.values()) or all(x.kernel_block() for x in own.values())):
        return {}
    return own | ({"bias": bias} if is_linear and (bias := value("bias")) else {})


def _one_of(keys: list[str], found: dict[str, Value]) -> Value:
    """The value of one tensor that the model has under all these keys."""
    if not (given := [found[key] for key in keys if key in found]):
        raise Error(
            f"the checkpoint lacks {_some(keys)}, which the model ties to a quantized weight: {_CURE}"
        )
    first, *others = given
    for other in others:
        plain = (
            isinstance(first, Stored)
            and isinstance(other, Stored)
            and not (first.is_quantized or other.is_quantized)
        )
        if plain and not torch.equal(first.codes(), other.codes().to(first.device, first.dtype)):  # type: ignore[attr-defined]
            raise Error(f"the model ties {_some(keys)}, but they differ in the checkpoint: {_CURE}")
    first.check_scales()
    return first


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {key: x for key, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}


def _key(module: str, attribute: str) -> str:
    return f"{module}.{attribute}" if module else attribute


def _some(keys: Iterable[str]) -> str:
    keys = list(keys)
    return ", ".join(keys[:_MOST_NAMED]) + (
        f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
    )
