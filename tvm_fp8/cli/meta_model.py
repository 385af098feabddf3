"""The (N, K) of a transformer's linear layers, from the model that transformers builds on the meta device."""

import json
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from ..torch.layers import float_weight

Shapes = dict[str, tuple[int, int]]

# Layers that read one input, by the names that models give them.
_FUSED = {
    "qkv": r"(w?[qkv]|query|key|value)(_proj|_lin)?",
    "qkv_a": r"q_a_proj|kv_a_proj_with_mqa",
    "gate_up": r"gate_proj|up_proj|w[13]|wi_[01]",
}
_CROSS_ATTENTION = r"cross|encoder_attn|EncDecAttention"  # whose queries come from another input
_LEFT_OUT = r"(^|\.)(router|pooler)(\.|$)|(^|\.)(gate|shared_expert_gate)$"


@dataclass
class Layers:
    fields: dict[str, Any]  # the language model's config, with its defaults
    dense: Shapes = field(default_factory=dict)
    experts: Shapes = field(default_factory=dict)
    count: int = 0  # of experts in a layer


def knows(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("model_type"), str) and fields["model_type"] in transformers.CONFIG_MAPPING


def layers_of(fields: dict[str, Any]) -> Layers:
    """Those of the language model, without its vocabulary's projection and its routers."""
    model = _language_model(fields)
    found = Layers(model.config.to_dict())
    for path, module in model.named_modules():
        one_expert = re.search(r"experts\.(?:expert_)?(\d+)", path)
        for name, shape in _linear_children(path, module).items():
            if one_expert:
                found.count = max(found.count, int(one_expert[1]) + 1)
            name = path.rpartition(".")[2] if name.isdigit() else name
            label = f"shared {name}" if "shared" in path else name
            _add(found.experts if one_expert else found.dense, label, shape)
        stacked = {name: x for name, x in module.named_parameters(recurse=False) if x.ndim == 3}
        if "Expert" in type(module).__name__ and stacked:
            *_, last = stacked.values()
            turned = getattr(
                module, "is_transposed", len(stacked) > 1 and last.shape[1] != model.config.hidden_size
            )
            for name, weight in stacked.items():
                found.count, n, k = (weight.mT if turned else weight).shape
                _add(found.experts, _short(path.rpartition(".")[2] if name == "weight" else name), (n, k))
    return found


def _language_model(fields: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # only the reader of files decodes infinities
        Path(folder, "config.json").write_text(json.dumps(fields))
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = whole.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            text if type(text) in transformers.MODEL_MAPPING else whole
        )
    return next((x for x in model.modules() if type(getattr(x, "config", None)) is type(text)), model)


def _linear_children(path: str, module: torch.nn.Module) -> Shapes:
    groups: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
    for name, child in module.named_children():
        weight = child.weight if isinstance(child, torch.nn.Linear) else float_weight(child)
        if weight is not None and weight.ndim == 2 and not re.search(_LEFT_OUT, f"{path}.{name}"):
            family = next((family for family, names in _FUSED.items() if re.fullmatch(names, name)), name)
            if family == "qkv" and re.search(_CROSS_ATTENTION, path):
                family = "q" if "q" in name else "kv"
            groups[family, weight.shape[1]][name] = weight.shape[0]
    return {
        family if len(widths) > 1 else _short(*widths): (sum(widths.values()), k)
        for (family, k), widths in groups.items()
    }


def _short(name: str) -> str:
    return re.sub(r"(?<!^c)_proj(_with_mqa)?$", "", name)


def _add(shapes: Shapes, name: str, shape: tuple[int, int]) -> None:
    """Layers of one name may differ in shape from one depth to another."""
    while shapes.setdefault(name, shape) != shape:
        name += "'"
