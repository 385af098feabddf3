"""ROCm's passes and toolchain."""
