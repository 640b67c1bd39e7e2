# @package _global_
# Error against K, with and without filling unrated cells first.
defaults:
  - override /split: random

experiment:
  name: filling
  neighbours: [20, 30, 40, 50, 60]
  models: [user_knn, item_knn, filled_knn]
  versions: [paper, ours]
  paper: {}
  ours: {}
