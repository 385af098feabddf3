"""The "fp8" lowering pipeline, and the device toolchains."""

from typing import Any

__all__ = ["tile_passes"]


def tile_passes() -> list[Any]:
    """The passes that lower a wgmma or tcgen05 schedule, in order, to run and print one at a time.

    The first takes a module whose functions are bound to a target. Their names and number may change.
    """
    from . import asynchronous

    return asynchronous.tile_passes()
