# @package _global_
# Plots the nDCG and RMSE against group size, for dgd's groups, the baselines LGM and ORM, and random groups.
defaults:
  - override /split: null

split: {}
experiment:
  name: group_size
  split: ${oc.select:split.kind,temporal}  # By time, unless split= or data.test_path says otherwise.
  size: [2, 4, 8, 16, 32]
  strategies: [average, least_misery]
  clusters: null  # The number of groups. null reads it from the density peaks' decision graph.
  models: [dgd]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
