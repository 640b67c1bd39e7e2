# @package _global_
# nDCG and RMSE against group size, for dgd's groups, LGM, ORM and random groups.
defaults:
  - override /split: null

split: {}
experiment:
  name: group_size
  split: ${oc.select:split.kind,temporal}  # by time, unless split= or data.test_path says otherwise
  size: [2, 4, 8, 16, 32]
  strategies: [average, least_misery]
  clusters: null  # the number of groups; null reads it from the decision graph
  models: [dgd]
  versions: [paper, ours]
  paper: {}
  ours: {}
