"""What a tile kernel that was written for wgmma needs on a GPU without it, and perhaps without TMA."""
