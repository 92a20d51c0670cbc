defaults:
  - data: default
  - data/augment: standard
  - model: dinov2_lite
  - optim: muon
  - trainer: default
  - logger: tensorboard
  - _self_
  - experiment: null

seed: 0
ckpt_path: null
weights: null
runs_dir: runs
run_dir: null
overwrite: false

cache:
  dir: null
  max_gb: 16

checkpoint:
  every_n_steps: null
  every_minutes: 5
  monitor: AP
  prefer_last: true

derive:
  size_limit: 448
  epochs_factor: 1

ema:
  decay: 0.998

early_stopping:
  patience: null

validation:
  loss: false
