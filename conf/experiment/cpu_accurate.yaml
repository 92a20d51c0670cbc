# @package _global_
# For a CPU with time to spare: larger input, a longer run, and a mirrored pass at test time.
model:
  min_size: 416
  test_flip: true
trainer:
  max_epochs: 24
  check_val_every_n_epoch: 3
