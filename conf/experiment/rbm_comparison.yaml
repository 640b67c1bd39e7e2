# @package _global_
# Plots the error by epoch for the RBM family.
defaults:
  - override /split: random

experiment:
  name: rbm_comparison
  epochs: null  # null keeps the value that each version has.
  models: [rbm, crbm, s_rbm, r_crbm, r_crbm_trust, tag_r_crbm]
  versions: [paper, ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
