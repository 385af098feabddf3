"""An oracle for a quantized model: torch in float64, with its linear layers' operands rounded to FP8."""

import torch


def rounded(x, height):
    """What e4m3 leaves of a matrix, with a scale for each block of `height` × 128."""
    result = x.clone()
    for rows in result.split(height):
        for block in rows.split(128, -1):
            scale = block.abs().max() / 448
            block.copy_((block / scale).float().to(torch.float8_e4m3fn).double() * scale)
    return result


def in_fp8(model, skip=(), joined=()):
    """`joined` holds the names of sibling layers whose weights are quantized as one matrix."""
    layers = dict(model.double().requires_grad_(False).named_modules())
    for name, layer in layers.items():
        if isinstance(layer, torch.nn.Linear) and name not in skip:
            layer.register_forward_pre_hook(lambda _, x: rounded(x[0].flatten(0, -2), 1).view_as(x[0]))
            own = name.rpartition(".")[2]
            group = next((x for x in joined if own in x), [own])
            if own == group[0]:
                weights = [layers[name.removesuffix(own) + x].weight for x in group]
                parts = rounded(torch.cat(weights), 128).split([*map(len, weights)])
                for weight, part in zip(weights, parts, strict=True):
                    weight.copy_(part)
    return model
