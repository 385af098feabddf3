"""What running a kernel takes: arrays and streams, the kernel cache, and worker processes."""
