"""k-means with SVD++ in each cluster."""
