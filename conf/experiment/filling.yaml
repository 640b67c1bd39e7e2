# @package _global_
# Plots the error against the number of neighbours, with and without filling unrated cells first.
defaults:
  - override /split: random

experiment:
  name: filling
  neighbours: [20, 30, 40, 50, 60]
  models: [user_knn, item_knn, filled_knn]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
