"""What only Blackwell's tile kernels need: sums in tensor memory, and tcgen05."""
