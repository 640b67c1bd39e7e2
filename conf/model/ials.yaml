# Implicit alternating least squares, a matrix factorization of clicks.
name: ials
family: ials
