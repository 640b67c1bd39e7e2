# @package _global_
# Plots the error and the time of the neighbour search against the number of fuzzy clusters.
defaults:
  - override /split: random

experiment:
  name: cluster_count
  clusters: [1, 10, 20, 30, 40, 50, 60]
  neighbours: null  # null keeps the value that each version has.
  models: [wpa_fcm]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper. Here its generations are 5 by default.
  ours: {}  # Settings to change in the version with our defaults.
