"""Recognises a matmul, and schedules it for a target."""

from .tiles import TileConfig

__all__ = ["TileConfig"]
