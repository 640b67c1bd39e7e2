# @package _global_
# The MovieLens data set ml-100k, which is split at random by default.
defaults:
  - override /split: random

data:
  source: ml-100k
