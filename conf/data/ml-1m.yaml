# @package _global_
# The MovieLens data set ml-1m, which is split at random by default.
defaults:
  - override /split: random

data:
  source: ml-1m
