# @package _global_
# Fine-tuning on a GPU: torchvision's best COCO detector, with a new predictor for the classes that COCO lacks.
defaults:
  - override /data/augment: standard
  - override /model: resnet50_fpn_v2
  - override /optim: adamw

weights: coco
model:
  frozen_norm: true
data:
  batch_size: 4
optim:
  lr: 1.0e-4
  warmup_steps: 100
trainer:
  max_epochs: 24
