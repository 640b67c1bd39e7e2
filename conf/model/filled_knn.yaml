name: filled_knn
family: neighbours
clustering: none
