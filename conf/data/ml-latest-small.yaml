# @package _global_
# The MovieLens data set ml-latest-small, which is split at random by default.
defaults:
  - override /split: random

data:
  source: ml-latest-small
