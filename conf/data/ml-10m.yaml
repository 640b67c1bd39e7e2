# @package _global_
# The MovieLens data set ml-10m, which is split at random by default.
defaults:
  - override /split: random

data:
  source: ml-10m
