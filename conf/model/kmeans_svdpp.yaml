# SVD++ with k-means clusters of users, in which each cluster has its own view of the items.
name: kmeans_svdpp
family: kmeans_svdpp
