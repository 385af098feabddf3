"""`convert`: swaps a model's linear layers and experts for ours."""

from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from operator import mul
from typing import Any

import torch
from torch import fx, nn

from ..errors import Error
from ..ops import weights
from . import experts, norms, pretrained, sharing
from .experts import Experts
from .layers import GatedMLP, Linear, Quantized, can_fuse, float_weight, is_silu


def convert(
    model: nn.Module,
    block: weights.Block = weights.SQUARE,
    *,
    skip: str | Iterable[str] | None = ("lm_head",),
    accumulate: str = "precise",
) -> nn.Module:
    """Quantizes the model's linear layers and experts in place, and returns it.

    `block` is the weights': (128, 128), (1, -1) or None. `skip` holds patterns such as "layers.0" or
    "*_attn", which match whole parts of a layer's dotted name.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"cannot convert a {type(model).__name__}: pass a torch.nn.Module")
    patterns = weights.patterns(skip)
    named = list(model.named_modules(remove_duplicate=False))
    skipped = {layer for name, layer in named if any(fnmatchcase(f".{name}.", f"*.{x}.*") for x in patterns)}
    layers: dict[nn.Module, nn.Module] = {}  # all are made first, so that a failure leaves the model whole
    for name, layer in named:
        kind = Linear if float_weight(layer) is not None else Experts if experts.names(layer) else None
        if kind and layer not in skipped and layer not in layers:
            try:
                layers[layer] = kind.from_float(layer, block, accumulate=accumulate)
            except Error as error:
                raise Error(f"cannot convert `{name or 'the layer'}`: {error}") from None
    if not layers and not any(isinstance(layer, Quantized) for _, layer in named):
        raise Error("the model has no torch.nn.Linear to convert: check `skip`")
    return finished(_installed(model, layers))


def finished(model: nn.Module) -> nn.Module:
    """Fits a model to the FP8 layers that it now has. The model itself keeps its class."""
    inner = [module for module in model.modules() if module is not model]
    _installed(model, {module: mlp for module in inner if (mlp := _as_gated_mlp(module))})
    for parent in model.modules():
        norms.fuse(parent)
        widths = Counter(x.in_features for x in parent.children() if isinstance(x, Linear))
        if max(widths.values(), default=0) > 1 and not isinstance(parent, GatedMLP | nn.Sequential):
            sharing.share_within(parent)
        # The fast paths of these two read their layers' weights, and never call the layers.
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        if isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False
    pretrained.describe(model)
    return model


def take_over(old: nn.Module, new: nn.Module) -> None:
    new.train(old.training)
    for name, value in vars(old).items():
        if name.startswith("_forward_"):  # its hooks
            setattr(new, name, value)


def _installed(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """The model with these modules replaced, wherever they occur."""
    for old, new in replacements.items():
        take_over(old, new)
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                parent._modules[name] = replacements[child]
    return replacements.get(model, model)


def _as_gated_mlp(module: nn.Module) -> GatedMLP | None:
    layers = {name: child for name, child in module.named_children() if isinstance(child, Linear)}
    if len(layers) != 3 or isinstance(module, GatedMLP):
        return None
    hooked = any(child._forward_hooks or child._forward_pre_hooks for child in module.children())
    if hooked or len(module.state_dict()) != sum(len(x.state_dict()) for x in layers.values()):
        return None
    roles = _roles(module)
    if roles is None or set(roles) != set(layers):
        return None
    if not can_fuse(*(layers[name] for name in roles)):
        return None
    mlp = GatedMLP(*roles, layers)
    for name, value in vars(module).items():
        if not name.startswith("_") and not callable(value):
            setattr(mlp, name, value)
    return mlp


class _Tracer(fx.Tracer):
    def is_leaf_module(self, *_: Any) -> bool:
        return True


def _roles(module: nn.Module) -> tuple[str, str, str] | None:
    """The names of gate, up and down, if `forward` is `down(silu(gate(x)) * up(x))` and nothing else."""
    try:
        x, *steps, output = _Tracer().trace(module).nodes
    except Exception:  # a forward that cannot be traced is not that one
        return None

    def calls_silu(node: fx.Node) -> bool:
        if node.op == "call_module":
            return is_silu(module.get_submodule(node.target))
        return node.target is nn.functional.silu

    if len(steps) != 5 or output.args[0] is not steps[-1]:
        return None
    *_, product, down = steps
    if down.args != (product,) or product.target not in (mul, torch.mul) or len(product.all_input_nodes) != 2:
        return None
    up, activation = sorted(product.all_input_nodes, key=calls_silu)
    if not calls_silu(activation):
        return None
    (gate,) = activation.all_input_nodes
    calls = all(node.op == "call_module" for node in (gate, up, down)) and gate.args == up.args == (x,)
    return (gate.target, up.target, down.target) if calls else None
