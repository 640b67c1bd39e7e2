# Error against K, with and without filling unrated cells first.
name: filling
neighbours: [20, 30, 40, 50, 60]
models: [user_knn, item_knn, filled_knn]
versions: [paper, ours]
paper: {}
ours: {}
