"""Clustering of any points: tensors in, tensors out."""
