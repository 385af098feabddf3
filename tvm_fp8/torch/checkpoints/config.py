"""What a checkpoint's `quantization_config` says, in each of its dialects."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ...errors import Error
from ..narrow.layouts import BITS, METHOD, Scheme
from .files import read_json

Config = dict[str, Any]
Facts = dict[str, Any]  # some fields of a `Scheme`

_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_KINDS = ("float8", "float4", *(f"int{bits}" for bits in BITS))


def of(model: nn.Module, path: Path | None) -> Config:
    """The folder's config.json, else the model's own config. A language model's fields come to the top."""
    whole = read_json(path / "config.json") if path else {}
    own = getattr(model, "config", None)
    whole = whole or getattr(own, "to_dict", dict)()
    text = whole.get("text_config")
    config = (text if isinstance(text, dict) else {}) | {k: v for k, v in whole.items() if v is not None}
    if modelopt := read_json(path / "hf_quant_config.json") if path else {}:
        config.setdefault("quantization_config", modelopt | {"quant_method": "modelopt"})
    return config


def scheme(config: Config) -> Scheme:
    """Refuses what would be misread."""
    stated = config.get("quantization_config") or config.get("compression_config")
    if not stated:
        return Scheme()
    try:
        method = _word(stated.get("quant_method", "modelopt" if "quant_algo" in stated else None))
        if method not in _DIALECTS:
            raise _unread(f"by the method {method!r}")
        facts = _DIALECTS[method](stated)
        blocks = tuple((rows, columns) for rows, columns in facts.pop("blocks", ()))
        if not all(type(size) is int and size > 0 for block in blocks for size in block):
            raise ValueError(f"its blocks are {blocks}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(f"`quantization_config` is malformed ({error}): use the config.json as it came") from None
    return Scheme(method, blocks, **facts)


def _fine_grained(stated: Config) -> Facts:
    if stated.get("expert_dtype", "fp8") != "fp8":
        raise _unread(f"with experts in {stated['expert_dtype']}")
    return {"blocks": [stated["weight_block_size"]] if stated.get("weight_block_size") else []}


def _compressed_tensors(stated: Config) -> Facts:
    for transform in ((stated.get("transform_config") or {}).get("config_groups") or {}).values():
        if not all(use["location"].startswith("weight_") for use in transform["apply"]):
            raise Error("the checkpoint rotates activations at run time: use one with no `transform_config`")
    blocks, bits = [], []
    for group in (stated.get("config_groups") or {}).values():
        weights = group.get("weights") or {"type": "float"}
        if (kind := f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}") not in _KINDS:
            raise _unread(f"to {kind}")
        if (layout := group.get("format") or stated.get("format")) in ("marlin-24", "lut-b"):
            raise _unread(f"in the format {layout!r}")
        bits.append(weights.get("num_bits", 8))
        if block := weights.get("block_structure"):
            blocks.append(map(int, block.split("x")) if isinstance(block, str) else block)
        blocks += _groups(weights)
    return {"blocks": blocks, "bits": tuple(bits)}


def _modelopt(stated: Config) -> Facts:
    stated = stated.get("quantization", stated)
    for layer in (stated.get("quantized_layers") or {"all": stated}).values():
        algorithm = (layer.get("quant_algo") or "FP8").upper()
        if not algorithm.startswith(("FP8", "MXFP8")) and algorithm not in _NVFP4:
            raise _unread(f"by ModelOpt's {algorithm}")
    return {}


def _gptq(stated: Config) -> Facts:
    layout = _word(stated.get("checkpoint_format") or stated.get("format") or "gptq")
    if layout not in ("gptq", "gptq_v2") or stated.get("is_marlin_format"):
        raise _unread(f"in GPTQ's format {'marlin' if stated.get('is_marlin_format') else layout!r}")
    if stated["bits"] not in BITS:
        raise _unread(f"to int{stated['bits']}")
    if stated.get("rotation"):
        raise _unread("with a `rotation`")
    act_order = bool(stated.get("desc_act")) and stated.get("group_size") != -1
    return {"blocks": _groups(stated), "zeros_less_one": layout == "gptq", "act_order": act_order}


def _awq(stated: Config) -> Facts:
    layout = _word(stated.get("version") or stated.get("format") or "gemm")
    if layout != "gemm" or _word(stated.get("backend")) == "llm-awq":
        raise _unread(f"in AWQ's format {layout if layout != 'gemm' else 'llm-awq'!r}")
    if stated.get("bits", 4) != 4 or not stated.get("zero_point", True):
        raise _unread("by AWQ, but not to 4 bits with zero points")
    return {"blocks": _groups(stated)}


def _by_tensors_alone(stated: Config) -> Facts:
    return {}


def _groups(stated: Config) -> list[Any]:
    return [(1, stated["group_size"])] if (stated.get("group_size") or 0) > 0 else []


def _word(value: Any) -> str:
    """A config that transformers has read holds enums."""
    return str(getattr(value, "value", value)).lower()


def _unread(how: str) -> Error:
    return Error(
        f"the checkpoint is quantized {how}, which `load` does not read: use a float checkpoint, or one "
        "of a format that docs/torch.md lists"
    )


_DIALECTS: dict[str, Callable[[Config], Facts]] = {
    "fp8": _fine_grained,
    "mxfp8": _fine_grained,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    **dict.fromkeys(("fbgemm_fp8", "quark", "mxfp4", METHOD), _by_tensors_alone),
}
