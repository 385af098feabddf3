"""Fast, exact FP8 GEMMs and conversions for Apache TVM."""

from importlib import import_module
from typing import Any

from ._register import register
from .errors import Error

# `import tvm` loads this package, so every name is imported on first use.
_FUNCTIONS = {
    "target": ".hardware.targets",
    "compile": ".api.compile",
    "assembly": ".api.compile",
    "save_code_object": ".api.code_objects",
    "export": ".api.export",
    "gemm": ".ops.gemm",
    "grouped_gemm": ".ops.gemm",
    "swiglu_gemm": ".ops.swiglu",
    "quantize": ".ops.quantize",
    "dequantize": ".ops.quantize",
    "pack_weight": ".ops.packing",
    "attention": ".ops.attention",
    "KVCache": ".ops.kv_cache",
    "warm": ".ops.warm",
    "tune": ".api.tune",
    "explain": ".api.tune",
}
_MODULES = ("codegen", "graph", "legalize", "relax", "schedule", "tensor_intrin", "tuning")
_NEED_EXTRAS = ("torch",)  # not in `__all__`, so that `from tvm_fp8 import *` works without them

__all__ = ["Error"]
__all__ += [*_FUNCTIONS, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES or name in _NEED_EXTRAS:
        return import_module(f".{name}", __name__)
    if name in _FUNCTIONS:
        globals()[name] = getattr(import_module(_FUNCTIONS[name], __name__), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


register()
