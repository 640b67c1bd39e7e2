"""Dynamic Poisson factorization."""
