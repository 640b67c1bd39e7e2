# user_knn, which looks for neighbours within k-means clusters.
name: kmeans_knn
family: neighbours
method: user
neighbours: 40
clustering: kmeans
by_distance: false
damping: 0.5
