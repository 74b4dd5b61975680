"""Mixed models with grouped, temporal and spatial effects, by nested Laplace approximation."""
