"""Compute and storage legalization of narrow floats."""
