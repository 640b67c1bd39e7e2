# @package _global_
# Plots the nDCG and RMSE of the users who are in several groups, with those groups and with only their own.
defaults:
  - override /split: null

split: {}
experiment:
  name: group_overlap
  split: ${oc.select:split.kind,temporal}  # By time, unless split= or data.test_path says otherwise.
  size: [2, 4, 8, 16, 32]
  strategies: [average]
  clusters: null  # The number of groups. null reads it from the density peaks' decision graph.
  models: [dgd]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
