"""Custom ops, layers, and the conversion of models."""
