# @package _global_
# Plots the error against the number of hidden units.
defaults:
  - override /split: random

experiment:
  name: rbm_hidden_units
  hidden: [10, 30, 50, 70, 90, 120, 150]
  epochs: 20
  models: [r_crbm]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
