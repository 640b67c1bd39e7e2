"""SVD++ and its two solvers."""
