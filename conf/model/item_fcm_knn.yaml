name: item_fcm_knn
family: neighbours
method: item
neighbours: 30
clustering: fcm
by_distance: false
