"""Finding and wrapping a model's blocks, and choosing how each one runs."""
