name: fcm_knn
family: neighbours
method: user
neighbours: 40
clustering: fcm
by_distance: false
