"""The lowering of asynchronous tile kernels."""
