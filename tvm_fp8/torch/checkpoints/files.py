"""A checkpoint's tensors. Their shapes are known at once, and their values are read when asked for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import Error

_INDEX = "model.safetensors.index.json"
_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32",
    "I32": "int32", "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32",
    "F64": "float64", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip


class Tensors:
    """Those of a state dict."""

    def __init__(self, forms: Mapping[str, Tensor]) -> None:
        self.forms = forms  # good for their shapes and dtypes

    def read(self, key: str) -> Tensor:
        """The memory may be the checkpoint's, so copy what is to be kept."""
        return self.forms[key].detach()

    def device(self, key: str) -> torch.device:
        return self.forms[key].device


class Shards(Tensors):
    """Those of a safetensors file, or of a folder of them. One file is open at a time."""

    def __init__(self, path: Path) -> None:
        listed = _index(path)
        files = sorted(set(listed.values()) or path.glob("*.safetensors")) if path.is_dir() else [path]
        if not files:
            raise Error(f"{path} holds no .safetensors file: pass a model's folder")
        self._files: dict[str, Path] = {}
        self._open: tuple[Path, Any] | None = None
        forms = {}
        for file in files:
            for key in self._shard(file).keys():  # noqa: SIM118 (it is no dict)
                if listed.get(key, file) != file:
                    continue
                if key in forms:
                    raise Error(
                        f"`{key}` is in both {self._files[key].name} and {file.name}: remove one, or say "
                        f"which counts in {_INDEX}"
                    )
                forms[key], self._files[key] = _form(key, self._shard(file).get_slice(key)), file
        if absent := next((key for key in listed if key not in forms), None):
            raise Error(f"{listed[absent]} lacks `{absent}`, which {_INDEX} puts there: fetch both again")
        super().__init__(forms)

    def read(self, key: str) -> Tensor:
        return self._shard(self._files[key]).get_tensor(key)

    def device(self, key: str) -> torch.device:
        return torch.device("cpu")

    def _shard(self, file: Path) -> Any:
        try:
            from safetensors import SafetensorError, safe_open
        except ImportError:
            raise Error("reading a checkpoint needs safetensors: pip install 'tvm-fp8[torch]'") from None
        if self._open is None or self._open[0] != file:
            try:
                with torch.device("cpu"):
                    self._open = file, safe_open(file, "pt")  # it checks the file's length, too
            except (OSError, SafetensorError) as error:
                raise Error(
                    f"cannot read {file} ({error}): pass a whole .safetensors file, or a folder of them"
                ) from None
        return self._open[1]


def in_memory(state: Mapping[str, Tensor]) -> Tensors:
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta:
            raise Error(f"`{key}` is no tensor with values: pass the state dict of a loaded model")
    return Tensors(state)


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        found = json.loads(file.read_bytes()) if file.is_file() else {}
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {file} ({error}): fetch it again") from None
    if not isinstance(found, dict):
        raise Error(f"{file} holds no JSON object: fetch it again")
    return found


def _index(folder: Path) -> dict[str, Path]:
    index = read_json(folder / _INDEX)
    names = index.get("weight_map") if index else {}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise Error(f"{folder / _INDEX} has no `weight_map` from names to files: fetch it again")
    return {key: folder / name for key, name in names.items()}


def _form(key: str, stored: Any) -> Tensor:
    if stored.get_dtype() not in _DTYPES:
        raise Error(
            f"`{key}` is {stored.get_dtype()}, which `load` does not read: use an FP8 or a float checkpoint"
        )
    return torch.empty(stored.get_shape(), dtype=getattr(torch, _DTYPES[stored.get_dtype()]), device="meta")
