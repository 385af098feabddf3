"""`convert_attention`: our attention behind the attention interface of transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..errors import Error
from ..ops.attention import attention as _attention
from .pretrained import is_pretrained

_NAME = "tvm_fp8"
_offsets = WeakTensorKeyDictionary()  # of each mask, which all the layers of one call share


def convert_attention(model: nn.Module) -> nn.Module:
    """Makes a model of transformers compute its attention in FP8, and returns it. Its cache is unchanged."""
    if not is_pretrained(model):
        raise Error(f"a {type(model).__name__} is no model of transformers 5: call `tvm_fp8.attention` in it")
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _forward)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    pretrained: Any = model
    pretrained.set_attn_implementation(_NAME)
    if pretrained.config._attn_implementation != _NAME:
        raise Error(
            f"{type(model).__name__} does not use the attention interface: call `tvm_fp8.attention` in it"
        )
    return model


def _forward(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Heads come before tokens in the inputs, and after them in the result."""
    for name in ("dropout", "position_bias", "head_mask", "output_attentions"):
        if isinstance(value := options.get(name), Tensor) or value:
            raise Error(f'FP8 attention has no {name}: leave it out, or `set_attn_implementation("eager")`')
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if attention_mask is None and causal and q.shape[2] > 1:  # the other keys are a static cache's free slots
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    window = options.get("sliding_window") if causal and attention_mask is not None else None
    sinks = None if options.get("s_aux") is None else options["s_aux"].float()
    arrays = (x.transpose(1, 2) for x in (q, k, v))
    return attention(
        *arrays, attention_mask, sinks, bool(causal), window, options.get("scaling"), options.get("softcap")
    ), None


@torch.library.custom_op("tvm_fp8::_attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    options: Any = {"causal": causal, "window": window, "softmax_scale": scale, "softcap": softcap}
    if mask is None:
        return _attention(q, k, v, sinks=sinks, out_dtype=q.dtype, **options)
    form = q.shape[0], q.shape[1], k.shape[1], causal, window
    known = {} if mask.is_inference() or _capturing(mask) else _offsets.setdefault(mask, {})
    if (key := (form, mask.is_inference() or mask._version)) not in known:
        known[key] = _as_ragged(mask, *form)
    options["q_offsets"], options["kv_offsets"] = known[key]
    rows = (x.flatten(0, 1) for x in (q, k, v))
    return _attention(*rows, sinks=sinks, out_dtype=q.dtype, **options).view(q.shape)


@attention.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


def _as_ragged(
    mask: Tensor, batch: int, tokens: int, keys: int, causal: bool, window: int | None
) -> tuple[Tensor, Tensor]:
    """The offsets of the queries and the keys. The padding between two sequences is one with no queries."""
    cure = 'pad on the left, or `set_attn_implementation("sdpa")`'
    if mask.dtype != torch.bool or mask.ndim != 4 or mask.shape[-1] != keys:
        raise Error(f"FP8 attention takes no {mask.dtype} mask of shape {tuple(mask.shape)}: {cure}")
    mask, key = mask.expand(batch, -1, tokens, -1), torch.arange(keys, device=mask.device)
    seen = mask[:, 0].any(1)
    end = ((key + 1) * seen).amax(1)
    start = torch.where(seen, key, end[:, None]).amin(1)
    if not _capturing(mask):  # the check waits for the device
        last = end[:, None, None] - 1 - causal * torch.arange(tokens, device=mask.device).flip(0)[:, None]
        ours = (key >= start[:, None, None]) & (key <= last) & (key > last - (window or keys))
        if (mask != ours[:, None]).any():
            raise Error(f"FP8 attention takes padding, a causal mask and a window, but not this mask: {cure}")
    sequence = torch.arange(batch, device=mask.device)[:, None]
    rows = (sequence + torch.arange(2, device=mask.device)) * tokens
    return rows.flatten().int(), (sequence * keys + torch.stack([start, end], 1)).flatten().int()


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
