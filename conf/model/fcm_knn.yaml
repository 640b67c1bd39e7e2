# user_knn, which looks for neighbours within fuzzy c-means clusters.
name: fcm_knn
family: neighbours
method: user
neighbours: 40
clustering: fcm
by_distance: false
