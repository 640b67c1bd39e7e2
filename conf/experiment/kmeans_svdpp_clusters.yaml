# @package _global_
# Error and the time of the neighbour search against the number of clusters, shared and independent.
defaults:
  - override /split: random

experiment:
  name: kmeans_svdpp_clusters
  clusters: [1, 2, 4, 8, 16]
  epochs: null  # null is each version's own
  models: [kmeans_svdpp]
  versions: [paper, ours]
  paper: {}
  ours: {}
