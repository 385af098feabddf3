"""Compute and storage legalization of narrow floats. See docs/numerics.md."""

from .arrays import pack, unpack
from .passes import ComputeLegalize, StorageLegalize
from .support import forced
from .unsaturated import unsaturated_cast

__all__ = ["ComputeLegalize", "StorageLegalize", "forced", "pack", "unpack", "unsaturated_cast"]
