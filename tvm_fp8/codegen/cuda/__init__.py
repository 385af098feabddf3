"""CUDA's passes and toolchain."""
