"""What a checkpoint's `quantization_config` says, in each of its dialects."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ...errors import Error
from .files import read_json

Config = dict[str, Any]
Blocks = list[tuple[int, int]]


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


def stated_blocks(config: Config) -> Blocks:
    """The blocks that share a scale, where it names any. Refuses weights that are not FP8."""
    stated = config.get("quantization_config") or config.get("compression_config")
    if not stated:
        return []
    try:
        method = stated.get("quant_method", "modelopt" if "quant_algo" in stated else None)
        method = str(getattr(method, "value", method)).lower()
        if method not in _DIALECTS:
            raise _not_fp8(f"by the method {method!r}")
        blocks = [(rows, columns) for rows, columns in _DIALECTS[method](stated)]
        if not all(type(size) is int and size > 0 for block in blocks for size in block):
            raise ValueError(f"its blocks are {blocks}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(f"`quantization_config` is malformed ({error}): use the config.json as it came") from None
    return blocks


def _fine_grained(stated: Config) -> Iterator[Any]:
    if stated.get("expert_dtype", "fp8") != "fp8":
        raise _not_fp8(f"with experts in {stated['expert_dtype']}")
    if stated.get("weight_block_size"):
        yield stated["weight_block_size"]


def _compressed_tensors(stated: Config) -> Iterator[Any]:
    for transform in ((stated.get("transform_config") or {}).get("config_groups") or {}).values():
        if not all(use["location"].startswith("weight_") for use in transform["apply"]):
            raise Error("the checkpoint rotates activations at run time: use one with no `transform_config`")
    for group in (stated.get("config_groups") or {}).values():
        weights = group.get("weights") or {"type": "float"}
        if (kind := f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}") != "float8":
            raise _not_fp8(f"to {kind}")
        if block := weights.get("block_structure"):
            yield map(int, block.split("x")) if isinstance(block, str) else block
        elif (weights.get("group_size") or 0) > 0:
            yield 1, weights["group_size"]


def _modelopt(stated: Config) -> Iterator[Any]:
    stated = stated.get("quantization", stated)
    for scheme in (stated.get("quantized_layers") or {"all": stated}).values():
        if not (algorithm := scheme.get("quant_algo") or "FP8").upper().startswith(("FP8", "MXFP8")):
            raise _not_fp8(f"by ModelOpt's {algorithm}")
    return iter(())


def _by_tensors_alone(stated: Config) -> Iterator[Any]:
    return iter(())


def _not_fp8(how: str) -> Error:
    return Error(
        f"the checkpoint is quantized {how}, and `load` reads only FP8: use an FP8 or a float checkpoint"
    )


_DIALECTS: dict[str, Callable[[Config], Iterator[Any]]] = {
    "fp8": _fine_grained,
    "mxfp8": _fine_grained,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fbgemm_fp8": _by_tensors_alone,
    "quark": _by_tensors_alone,
}
