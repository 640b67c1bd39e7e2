name: kmeans_knn
family: neighbours
method: user
neighbours: 40
clustering: kmeans
by_distance: false
damping: 0.5
