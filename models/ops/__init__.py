"""Fast paths, each of which equals a plain computation."""
