# @package _global_
# The recipe for which faster-rcnn.pytorch publishes 36.2 AP. Its 6 epochs, with a drop after 4, are twice as many here.
# train2017 and val2017 hold the images of its trainval35k and minival. It ran on 8 GPUs.
defaults:
  - override /data: coco2017
  - override /data/augment: flip
  - override /model: resnet101_c4
  - override /optim: sgd_classic

data:
  batch_size: 16
model:
  max_detections: 100
  min_size: 800
  max_size: 1200
  anchor_sizes: [[64, 128, 256, 512]]
  score_floor: 0.0
  rpn: {test_proposals: 1000}
optim:
  lr: 1.0e-2
  milestones: [8]
trainer:
  max_epochs: 12
  gradient_clip_val: null
ema:
  decay: null
