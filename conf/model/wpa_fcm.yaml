# filled_knn within fuzzy c-means clusters of users, which a wolf pack search initializes.
name: wpa_fcm
family: neighbours
