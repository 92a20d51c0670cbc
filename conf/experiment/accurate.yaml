# @package _global_
# For a GPU or hours of a CPU: a larger transformer, larger images where objects are small, and a longer, more varied run.
defaults:
  - override /data/augment: strong

data:
  batch_size: 4
derive:
  size_limit: 640
  epochs_factor: 1.5
model:
  vit:
    name: facebook/dinov2-base
  frozen_stages: 2
  test_flip: true
