"""Clustering algorithms that take any matrix of points and return tensors."""
