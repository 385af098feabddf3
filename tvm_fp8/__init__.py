"""Fast, exact FP8 GEMMs and conversions for Apache TVM."""

from importlib import import_module
from typing import Any

from ._register import register
from .errors import Error

# `import tvm` loads this package, so every name is imported on first use.
_FUNCTIONS = {
    "target": ".targets",
    "compile": ".compiler",
    "assembly": ".compiler",
    "save_code_object": ".code_objects",
    "gemm": ".ops.gemm",
    "grouped_gemm": ".ops.gemm",
    "swiglu_gemm": ".ops.swiglu",
    "quantize": ".ops.quantize",
    "dequantize": ".ops.quantize",
    "warm": ".ops.warm",
    "tune": ".ops.tuning",
    "explain": ".ops.tuning",
}
_MODULES = ("codegen", "legalize", "schedule", "tensor_intrin", "tuning")

__all__ = ["Error"]
__all__ += [*_FUNCTIONS, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name in _FUNCTIONS:
        globals()[name] = getattr(import_module(_FUNCTIONS[name], __name__), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


register()
