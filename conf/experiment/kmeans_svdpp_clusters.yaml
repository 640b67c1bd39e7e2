# @package _global_
# Plots the error and the time of the neighbour search against the number of clusters,
# with shared and with independent item factors.
defaults:
  - override /split: random

experiment:
  name: kmeans_svdpp_clusters
  clusters: [1, 2, 4, 8, 16]
  epochs: null  # null keeps the value that each version has.
  models: [kmeans_svdpp]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
