"""What we ask of a transformers model. Nothing here imports transformers for any other model."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers 5, which tells how a checkpoint's keys become its own."""
    return "transformers.core_model_loading" in sys.modules and isinstance(
        module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    )


def conversions(model: Any) -> tuple[list[Any], list[Any]]:
    """Its rules that rename a checkpoint's tensors, and those that rearrange them."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    return [x for x in rules if not hasattr(x, "operations")], [x for x in rules if hasattr(x, "operations")]


def stacks_experts(rule: Any) -> bool:
    steps = [(type(x).__name__, getattr(x, "dim", None)) for x in getattr(rule, "operations", ())]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def computed_buffers(model: nn.Module) -> dict[Tensor, Tensor]:
    """Values for the meta buffers that are in no checkpoint, such as RoPE's frequencies."""
    found: dict[Tensor, Tensor] = {}
    owners = {module: owner for owner in filter(is_pretrained, model.modules()) for module in owner.modules()}
    for module, owner in owners.items():
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        if on_meta := {name: x for name, x in unsaved.items() if x is not None and x.is_meta}:
            # One that the model does not know how to compute keeps what it held, and must stay as it is.
            first, second = (_initialised(owner, module, on_meta, held) for held in (0, 1))
            found |= {x: first[name] for name, x in on_meta.items() if torch.equal(first[name], second[name])}
    return found


def describe(model: Any) -> None:
    """Tells each outermost transformers model in it of its FP8 layers."""
    if not is_pretrained(model):
        for child in model.children():
            describe(child)
    else:
        from . import saving

        saving.describe(model)


def _initialised(owner: Any, module: nn.Module, buffers: dict[str, Tensor], held: int) -> dict[str, Any]:
    """The buffers of a copy of the module, whose other tensors are all on the meta device."""
    tensors = [*module.parameters(), *module.buffers()]
    stand_ins = {id(x): torch.empty_like(x, device="meta") for x in tensors}
    stand_ins |= {id(x): torch.full_like(x, held, device="cpu") for x in buffers.values()}
    twin = copy.deepcopy(module, stand_ins)
    with torch.device("cpu"), torch.no_grad():
        owner._init_weights(twin)
    return twin._buffers
