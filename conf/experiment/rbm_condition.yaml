# @package _global_
# Error by epoch, with and without the tagged flags in the condition.
defaults:
  - override /split: random

experiment:
  name: rbm_condition
  epochs: null  # null is each version's own
  models: [r_crbm, r_crbm_c]
  versions: [paper, ours]
  paper: {}
  ours: {}
