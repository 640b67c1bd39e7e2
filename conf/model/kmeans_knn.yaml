name: kmeans_knn
family: neighbours
method: user
neighbours: 40
candidates: 300
clustering: kmeans
by_distance: false
