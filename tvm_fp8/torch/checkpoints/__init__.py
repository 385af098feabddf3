"""Reads checkpoints: their files, what their tensors mean, and where each goes in a model."""

from .loading import load

__all__ = ["load"]
