# @package _global_
# A few seconds that try every part of a run, without the network. It learns nothing useful.
defaults:
  - override /model: resnet18_lite
  - override /optim: adamw

model:
  pretrained: false
  frozen_stages: 0
  min_size: 64
  max_size: 96
  max_detections: 100
  strides: [8]
  anchor_sizes: [[16], [32]]
  anchor_ratios: [0.5, 1.0, 2.0]
  fpn: {channels: 16}
  rpn: {samples: 32, train_before_nms: 50, train_proposals: 50, test_before_nms: 30, test_proposals: 20}
  roi: {width: 32, samples: 16}
optim:
  warmup_steps: 2
trainer:
  max_epochs: 2
ema:
  decay: null
