"""The "fp8" lowering pipeline, and the device toolchains."""
