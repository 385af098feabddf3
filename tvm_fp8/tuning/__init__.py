"""The parts of our tuner that plug into a MetaSchedule run of your own. `tvm_fp8.tune` runs them for you."""

from importlib import import_module
from typing import Any

# MetaSchedule is slow to import, so names are imported on first use.
_NAMES = {
    "space_generator": ".rules",
    "MatmulRule": ".rules",
    "MatmulPostproc": ".rules",
    "MatmulMutator": ".rules",
    "MatmulFeatures": ".model",
    "CostModel": ".model",
    "Builder": ".builder",
    "Runner": ".runner",
}

__all__ = [*_NAMES]


def __getattr__(name: str) -> Any:
    if name in _NAMES:
        return getattr(import_module(_NAMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
