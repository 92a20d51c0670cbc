# @package _global_
# For a CPU with time to spare: a longer run on larger and more varied pictures, and a detail branch that learns.
defaults:
  - override /data/augment: strong

data:
  batch_size: 4
model:
  min_size: 640
  frozen_stages: 2
  test_flip: true
optim:
  lr: 2.0e-3
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 5
