# @package _global_
# What a model loses when one of its named parts is removed.
defaults:
  - override /split: random

experiment:
  name: ablation
  models: [wpa_fcm, kmeans_svdpp, tag_r_crbm, r_crbm_trust, dgd]
  versions: [ours]
  paper: {}
  ours: {}
