"""CUDA graphs, on cuda.core. They need no torch. See docs/graphs.md."""

from .cached import cached
from .graphs import Executable, Graph, UpdateError, capture
from .streams import is_capturing

__all__ = ["Executable", "Graph", "UpdateError", "cached", "capture", "is_capturing"]
