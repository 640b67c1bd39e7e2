name: user_knn
family: neighbours
method: user
neighbours: 40
candidates: 300
clustering: none
