"""Compute and storage legalization of narrow floats. See docs/numerics.md."""

from .passes import ComputeLegalize, StorageLegalize
from .support import forced

__all__ = ["ComputeLegalize", "StorageLegalize", "forced"]
