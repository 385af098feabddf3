"""Relax passes, and the pipeline that `compile` uses for a Relax module."""
