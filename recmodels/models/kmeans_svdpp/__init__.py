"""k-means with SVD++: the users are clustered, and each cluster has its own item factors."""
