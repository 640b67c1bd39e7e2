# @package _global_
# Error and the time of the neighbour search against the number of fuzzy clusters.
defaults:
  - override /split: random

experiment:
  name: cluster_count
  clusters: [1, 10, 20, 30, 40, 50, 60]
  neighbours: null  # null is each version's own
  models: [wpa_fcm]
  versions: [paper, ours]
  paper:
    generations: 5  # with the paper's 300, this grid takes minutes
  ours: {}
