# @package _global_
# torchvision's reference recipe, published at 37.0 AP on val2017. It ran on 8 GPUs with 2 images each.
defaults:
  - override /data: coco2017
  - override /data/augment: flip
  - override /model: resnet50_fpn
  - override /optim: sgd

model:
  max_detections: 100
  backbone: resnet50.tv_in1k
data:
  batch_size: 16
optim:
  lr: 0.02
  momentum: 0.9
  weight_decay: 1.0e-4
  warmup_steps: 1000
  schedule: step
  milestones: [16, 22]
  gamma: 0.1
ema:
  decay: null
trainer:
  max_epochs: 26
  gradient_clip_val: null
