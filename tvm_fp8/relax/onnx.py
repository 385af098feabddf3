"""`from_onnx`: TVM's importer, with our own reading of the ops that convert to and from narrow floats."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import tvm

from ..errors import Error, summary


def from_onnx(
    model: Any,
    shape_dict: Mapping[str, Sequence[int]] | None = None,
    *,
    keep_params_in_input: bool = False,
) -> tvm.IRModule:
    """Imports an `onnx.ModelProto`, or the file at a path. The other arguments are as in TVM's own."""
    try:
        import onnx

        from .onnx_ops import Importer
    except ImportError as error:
        raise Error(f'this needs ONNX ({summary(error)}): pip install "tvm-fp8[onnx]"') from error
    if not isinstance(model, onnx.ModelProto | str | os.PathLike):
        raise Error(f"`model` is a {type(model).__name__}: pass an onnx.ModelProto, or the path of one")
    try:
        model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        opset = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 1)
        return Importer(dict(shape_dict or {}), {}, keep_params_in_input).from_onnx(model.graph, opset)
    except Error:
        raise
    except Exception as error:  # TVM's own are of many classes
        cure = "check it with `onnx.checker`, and that TVM's importer has its ops"
        raise Error(f"cannot import this model ({summary(error)}): {cure}") from error
