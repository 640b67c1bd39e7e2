name: kmeans_svdpp
family: kmeans_svdpp
