# @package _global_
# Plots the error against the number of neighbours, for wpa_fcm and the methods that its paper compares it with.
defaults:
  - override /split: random

experiment:
  name: wpa_comparison
  neighbours: [20, 30, 40, 50, 60]
  clusters: 10
  models: [wpa_fcm, user_knn, kmeans_knn, kmeans_svdpp, fcm_knn, item_fcm_knn]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
