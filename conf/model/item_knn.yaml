# Item-based nearest neighbours.
name: item_knn
family: neighbours
method: item
neighbours: 30
clustering: none
