"""Makes `save_pretrained` write what transformers' fine-grained FP8 loader reads."""

import copy
from collections import Counter
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
)

from ..ops.quantize import MX, ROW
from . import experts
from .layers import Quantized, float_weight
from .narrow.layers import Narrow
from .narrow.layouts import METHOD
from .pretrained import stacks_experts

_SCALE = "_scale_inv"


def describe(model: Any) -> None:
    layers = {name: x for name, x in model.named_modules() if isinstance(x, Quantized)}
    if any(isinstance(x, Narrow) for x in layers.values()):  # its state dict as it is, for `load` alone
        _own_config(model)
        model.config.quantization_config, model._weight_conversions = {"quant_method": METHOD}, []
    elif layers:
        _own_config(model)
        model.config.quantization_config = _quantization_config(model, layers)
        model._weight_conversions = _saving_rules(model, layers)
    elif hasattr(model.config, "quantization_config"):  # that of a checkpoint which was loaded as floats
        _own_config(model)
        del model.config.quantization_config


def _own_config(model: Any) -> None:
    """Other models may have been made from the same config. A base model's is that of the model around it."""
    if model.base_model is not model:
        shared, own = model.config, copy.copy(model.config)
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own


def _quantization_config(model: Any, layers: dict[str, Any]) -> dict[str, Any]:
    ((block, _),) = Counter(layer.block for layer in layers.values()).most_common(1)
    if block == ROW:  # a block as long as any row
        block = 1, max(getattr(x, name).shape[-1] for x in layers.values() for name in x.scaled_weights())
    floats = [
        name
        for name, x in model.named_modules()
        if name not in layers
        and (float_weight(x) is not None or experts.names(x) or (name.endswith(".experts") and x._parameters))
    ]
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": block and list(block),
        "modules_to_not_convert": floats + (["lm_head"] if model.base_model is model else []),
        **({"scale_fmt": "ue8m0"} if block == MX else {}),
    }


def _saving_rules(model: Any, layers: dict[str, Any]) -> list[Any]:
    """transformers saves by reversing the rules that it loads by, and they know nothing of scales."""
    rules = get_model_conversion_mapping(model, add_legacy=False)
    keys = [f"{name}.{weight}" for name, layer in layers.items() for weight in layer.scaled_weights()]
    kept, added = [], []
    for rule in rules:
        if stacks_experts(rule):
            added.append(_for_scales(rule))
        elif isinstance(rule, PrefixChange) or _parts_from_scales(rule, keys):
            continue  # both loaders take the model's own keys too
        kept.append(rule)
    return [*kept, *added, WeightRenaming("weight_scale_inv", "weight_scale(?!_inv)")]  # the last comes first


def _parts_from_scales(rule: Any, keys: list[str]) -> bool:
    """Whether it would rearrange one of these weights, or rename it and not its scales."""
    rename = rule.reverse_transform().rename_source_key
    changed = [key for key in keys if rename(key)[1]]
    return any(isinstance(rule, WeightConverter) or not rename(key + _SCALE)[1] for key in changed)


def _for_scales(rule: Any) -> WeightConverter:
    sides = rule._original_source_patterns, rule._original_target_patterns
    sources, targets = ([x.rstrip("$") + _SCALE for x in side] for side in sides)
    twin = WeightConverter(sources, targets, [_Stack(0), *rule.operations[1:]])
    twin.scope_prefix, twin.base_model_prefix = rule.scope_prefix, rule.base_model_prefix
    return twin


class _Stack(MergeModulelist):
    @property
    def reverse_op(self) -> SplitModulelist:
        return _Unstack(self.dim)


class _Unstack(SplitModulelist):
    """transformers 5.17 drops every axis of one element, and scales may have such axes."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        first = next(iter(input_dict.values()))
        shape = (first[0] if isinstance(first, list) else first).shape[1:]
        return {key: x.reshape(shape) for key, x in super().convert(input_dict, *args, **kwargs).items()}
