# @package _global_
# The recipe for which faster-rcnn.pytorch publishes 75.2 mAP. Its 7 epochs, with a drop after 5, are twice as many here.
defaults:
  - override /data: voc2007
  - override /data/augment: flip
  - override /model: resnet101_c4
  - override /optim: sgd_classic

data:
  batch_size: 1
model:
  score_floor: 0.0
optim:
  lr: 1.0e-3
  milestones: [10]
trainer:
  max_epochs: 14
  check_val_every_n_epoch: 14  # it validates on the test split, which must not choose the best checkpoint
  gradient_clip_val: null
checkpoint:
  monitor: VOC07_mAP
ema:
  decay: null
