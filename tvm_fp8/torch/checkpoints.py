"""`load`: reads the usual FP8 checkpoints into a float model."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor, nn

from ..errors import Error
from .conversion import fused, installed
from .layers import Linear, float_weight

_SCALES = ("weight_scale", "weight_scale_inv")
# Calibrated scales of activations and of the KV cache. Ours are measured on every call.
_UNUSED = (
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)
_INDEX = "model.safetensors.index.json"
_MOST_NAMED = 5


def load(
    model: nn.Module,
    checkpoint: str | os.PathLike[str] | Mapping[str, Tensor],
    *,
    accumulate: str = "precise",
) -> nn.Module:
    """Loads a safetensors file, a folder of them or a state dict into a float model, and returns it.

    A layer whose weight has a `weight_scale` or a `weight_scale_inv` becomes a `Linear`. The model is not
    touched unless the checkpoint fits it.
    """
    if not isinstance(model, nn.Module) or not isinstance(checkpoint, Mapping | str | os.PathLike):
        raise Error(
            f"cannot load a {type(checkpoint).__name__} into a {type(model).__name__}: "
            "pass a torch.nn.Module, then a path or a state dict"
        )
    state = dict(checkpoint) if isinstance(checkpoint, Mapping) else _read(Path(checkpoint))
    layers, wanted = dict[nn.Module, nn.Module](), model.state_dict(keep_vars=True)
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = name and f"{name}."
        if any(prefix + scale in state for scale in _SCALES) or layer in layers:
            try:
                layers[layer] = layers.get(layer) or _layer(layer, prefix, state, accumulate)
            except Error as error:
                raise Error(f"cannot load `{name or 'the layer'}`: {error}") from None
            for key in ("weight", "bias", *_SCALES):
                state.pop(prefix + key, None)
                wanted.pop(prefix + key, None)
    rest = _fitted(state, wanted)
    model.load_state_dict(rest, strict=False, assign=any(x.is_meta for x in wanted.values()))
    return fused(installed(model, layers))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise Error("reading a checkpoint needs safetensors: pip install 'tvm-fp8[torch]'") from None
    try:
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        if (path / _INDEX).is_file():
            files = sorted({path / x for x in json.loads((path / _INDEX).read_text())["weight_map"].values()})
        if not files:
            raise Error(f"{path} holds no .safetensors file: pass a model's folder")
        return {key: value for file in files for key, value in load_file(file).items()}
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise Error(f"cannot read {path} ({error}): pass a .safetensors file, or a folder of them") from None


def _layer(old: nn.Module, prefix: str, state: dict[str, Tensor], accumulate: str) -> Linear:
    if isinstance(old, Linear):
        raise Error("it is FP8 already: pass the model as it was before `convert`")
    model_weight = float_weight(old)
    if model_weight is None:
        raise Error(
            f"it has FP8 scales, but is a {type(old).__name__}: pass a model with torch.nn.Linear there"
        )
    weight, bias = state.get(prefix + "weight"), state.get(prefix + "bias")
    if weight is None or weight.shape != model_weight.shape or (bias is None) != (old.bias is None):
        raise Error(
            f"the model wants a weight of shape {tuple(model_weight.shape)} and "
            f"{'no' if old.bias is None else 'a'} bias: build it from the checkpoint's config"
        )
    scale = next(state[prefix + name] for name in _SCALES if prefix + name in state)
    device = weight.device if model_weight.is_meta else model_weight.device
    return Linear(weight.to(device), scale, bias, accumulate=accumulate)


def _fitted(state: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """A value for each wanted name. A checkpoint holds tied weights once."""
    values = {id(wanted[key]): value.to(wanted[key].dtype) for key, value in state.items() if key in wanted}
    unknown = [key for key in state if key not in wanted and key.rpartition(".")[2] not in _UNUSED]
    problems = {
        "lacks": [key for key, x in wanted.items() if id(x) not in values],
        "has no place in the model for": unknown,
        "has other shapes for": [key for key, x in wanted.items() if values.get(id(x), x).shape != x.shape],
    }
    if found := [f"{what} {_some(keys)}" for what, keys in problems.items() if keys]:
        raise Error(f"the checkpoint {', and '.join(found)}: build the model from the checkpoint's config")
    return {key: values[id(x)] for key, x in wanted.items()}


def _some(keys: Iterable[str]) -> str:
    keys = list(keys)
    return ", ".join(keys[:_MOST_NAMED]) + (
        f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
    )
