"""FP8 in Relax, for pipelines of your own. `tvm_fp8.compile` needs none of it. See docs/relax.md."""

from .fusion import FuseMatmuls
from .kv_cache import KVCache
from .linears import QuantizeLinears, linear
from .onnx import from_onnx
from .parameters import convert_parameters
from .pipeline import DlightRule

__all__ = [
    "DlightRule",
    "FuseMatmuls",
    "KVCache",
    "QuantizeLinears",
    "convert_parameters",
    "from_onnx",
    "linear",
]
