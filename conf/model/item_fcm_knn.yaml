# item_knn, which looks for neighbours within fuzzy c-means clusters.
name: item_fcm_knn
family: neighbours
method: item
neighbours: 30
clustering: fcm
by_distance: false
