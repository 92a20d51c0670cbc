# @package _global_
# For a CPU with time to spare: larger input, a longer run, and a backbone that adapts more.
model:
  min_size: 416
optim:
  backbone_lr_factor: 2
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 2
