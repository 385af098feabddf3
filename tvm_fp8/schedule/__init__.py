"""Recognises a matmul, and schedules it for a target."""
