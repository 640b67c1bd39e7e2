# @package _global_
defaults:
  - override /split: random

data:
  source: ml-10m
