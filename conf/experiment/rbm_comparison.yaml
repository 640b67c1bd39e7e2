# @package _global_
# Error by epoch for the RBM family.
defaults:
  - override /split: random

experiment:
  name: rbm_comparison
  epochs: null  # null is each version's own
  models: [rbm, crbm, s_rbm, r_crbm, r_crbm_trust, tag_r_crbm]
  versions: [paper, ours]
  paper: {}
  ours: {}
