"""GEMM and quantization on arrays."""
