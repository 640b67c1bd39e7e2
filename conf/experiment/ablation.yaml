# @package _global_
# Measures what a model loses when one of its named parts is removed.
defaults:
  - override /split: random

experiment:
  name: ablation
  models: [wpa_fcm, kmeans_svdpp, tag_r_crbm, r_crbm_trust, dgd]
  versions: [ours]
  paper: {}  # Settings to change in the version that follows the paper.
  ours: {}  # Settings to change in the version with our defaults.
