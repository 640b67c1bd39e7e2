# @package _global_
# Error against K for wpa_fcm and the methods that its paper compares it with.
defaults:
  - override /split: random

experiment:
  name: wpa_comparison
  neighbours: [20, 30, 40, 50, 60]
  clusters: 10
  models: [wpa_fcm, user_knn, kmeans_knn, kmeans_svdpp, fcm_knn, item_fcm_knn]
  versions: [paper, ours]
  paper: {}
  ours: {}
