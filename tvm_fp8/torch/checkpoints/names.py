"""From a checkpoint's keys to a model's."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Error
from .. import pretrained
from .config import Config
from .values import Computed, Entry, Stacked, Stored, Value

# Calibrated scales of activations, of attention and of the KV cache. Ours are measured on every call.
_CALIBRATED = (
    r"(^|[._])(input|output|activation|q|k|v|kv|prob)_((global_)?scale(_ub)?|zero_point)$",
    r"(^|\.)(scale_input|qscale_act|kv_cache_scaling_factor)$",
)
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # older releases of transformers saved them
_PREDICTION = r"(^|\.)mtp(_layers)?\."  # layers that predict further tokens, for speculative decoding


def is_spare(model: nn.Module, config: Config, keys: list[str]) -> Callable[[str], Any]:
    """Tells the keys that a checkpoint may hold though the model has no place for them."""
    patterns = [*_CALIBRATED, *_COMPUTED, _PREDICTION]
    for module in model.modules():
        patterns += getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    depth, extra = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    if isinstance(depth, int) and isinstance(extra, int):
        patterns += [rf"(^|\.)layers\.{at}\." for at in range(depth, depth + extra)]
    patterns += [
        "^" + re.escape(key.removesuffix("eh_proj.weight")) for key in keys if key.endswith(".eh_proj.weight")
    ]
    return re.compile("|".join(f"(?:{x})" for x in dict.fromkeys(patterns))).search


def renamed(
    model: Any, stored: dict[str, Entry], wanted: Mapping[str, Tensor]
) -> tuple[dict[str, Value], list[str]]:
    """The values by the model's keys, as `from_pretrained` finds them, and the keys that have no place."""
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = pretrained.conversions(model)
    found: dict[str, Value] = {}
    unknown, by_pattern = [], {pattern: x for x in converters for pattern in x.source_patterns}
    sources: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if target not in wanted:
            target, pattern = rename_source_key(key, [], [], model.base_model_prefix, wanted)
        if target not in wanted or (pattern is None and target in found):
            unknown.append(key)
        elif pattern is None:
            found[target] = stored[key]
        else:
            sources[target][pattern].append(stored[key])
    for target, parts in sources.items():
        found |= _converted(model, by_pattern[next(iter(parts))], target, parts, wanted[target])
    return found, unknown


def _converted(
    model: Any, converter: Any, target: str, parts: dict[str, list[Entry]], wanted: Tensor
) -> Mapping[str, Value]:
    if pretrained.stacks_experts(converter):
        columns = [parts.get(pattern, []) for pattern in converter.source_patterns]
        if any([_number(x.key) for x in column] != list(range(len(wanted))) for column in columns):
            raise Error(
                f"the checkpoint does not hold experts 0 to {len(wanted) - 1} of `{target}`: "
                "build the model from its config"
            )
        return {target: Stacked([list(expert) for expert in zip(*columns, strict=True)])}
    first, *others = every = [x for column in parts.values() for x in column]
    operation, *more = converter.operations
    last_two = {len(first.shape) - 2, len(first.shape) - 1}
    if (
        type(operation).__name__ == "Transpose"
        and not (more or others)
        and {operation.dim0, operation.dim1} == last_two
    ):
        return {target: first if operation.check_dims and first.shape == wanted.shape else first.transposed()}

    def run(read: Callable[[Entry], Tensor]) -> dict[str, Any]:
        fresh = copy.deepcopy(converter)
        for pattern, column in parts.items():
            for x in column:
                fresh.add_tensor(target, x.key, pattern, read(x))
        results = fresh.convert(target, model=model, config=model.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}

    def result(key: str) -> Callable[[], Tensor]:
        return lambda: run(
            lambda x: x.codes() if isinstance(x, Stored) and not x.is_quantized else x.floats()
        )[key]

    for x in every:
        x.check_scales()
    try:
        forms = run(lambda x: torch.empty(x.shape, device="meta"))
    except Exception as error:  # transformers' operations raise what they please
        raise Error(
            f"cannot make `{target}` from `{first.key}` ({error}): build the model from its config"
        ) from None
    is_quantized = any(x.is_quantized for x in every)
    return {
        key: Computed(tuple(form.shape), first.device, result(key), is_quantized)
        for key, form in forms.items()
    }


def _number(key: str) -> int:
    return next((int(part) for part in reversed(key.split(".")) if part.isdigit()), -1)
