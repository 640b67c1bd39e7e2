# @package _global_
# Plots the error by epoch, with and without the tagged flags in the condition.
defaults:
  - override /split: random

experiment:
  name: rbm_condition
  epochs: null  # null keeps the value that each version has.
  models: [r_crbm, r_crbm_c]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
