"""Where a tile's elements lie in shared memory, on both routes. `FragmentLayout` says so for registers."""
