"""Tucker factorization of ratings over time."""
