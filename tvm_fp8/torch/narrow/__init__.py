"""Integer and FP4 weights: how checkpoints hold them, and the layers that multiply by them packed."""
