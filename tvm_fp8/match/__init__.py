"""What a user's function is: normalizes it, and recognises its matmuls."""
