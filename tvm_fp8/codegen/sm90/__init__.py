"""What only Hopper's tile kernels need: sums in registers, and wgmma."""
