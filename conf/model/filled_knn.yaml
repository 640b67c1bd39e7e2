# Nearest neighbours over ratings whose unrated cells have been filled first.
name: filled_knn
family: neighbours
clustering: none
