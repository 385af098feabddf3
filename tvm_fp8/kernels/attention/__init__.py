"""FP8 attention: the kernel, where it finds its data, and the small kernels around it."""
