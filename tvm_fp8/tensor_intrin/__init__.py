"""The instruction table, and the TensorIntrins that are made from it on demand."""

from importlib import import_module
from typing import Any

# `import tvm` loads this package for its ops, so the rest is imported on first use.
_NAMES = {
    "INSTRUCTIONS": ".table",
    "get_intrin": ".registry",
    "get_intrin_group": ".groups",
    "register_trace": ".registry",
}
__all__: list[str] = []
__all__ += _NAMES


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_NAMES[name], __name__), name)
