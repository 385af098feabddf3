"""CUDA graphs, on cuda.core. They need no torch. See docs/graphs.md."""

from .integrations.graph.cached import cached
from .integrations.graph.graphs import Executable, Graph, UpdateError, capture
from .integrations.graph.streams import is_capturing

__all__ = ["Executable", "Graph", "UpdateError", "cached", "capture", "is_capturing"]
