"""How a function is computed: one schedule function, config and heuristic for each family of devices."""

from importlib import import_module
from typing import Any

# A call that finds its kernel on disk needs only `buckets`, so the rest is imported on first use.
_NAMES = {
    "Tcgen05Config": ".blackwell",
    "TileConfig": ".tile_config",
    "WarpConfig": ".warp",
    "schedule_matmul": ".by_config",
}
__all__: list[str] = []
__all__ += _NAMES


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_NAMES[name], __name__), name)
