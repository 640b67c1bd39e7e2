# User-based nearest neighbours.
name: user_knn
family: neighbours
method: user
neighbours: 40
clustering: none
