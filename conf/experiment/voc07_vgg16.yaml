# @package _global_
# The recipe for which faster-rcnn.pytorch publishes 70.1 mAP. Its 6 epochs, with a drop after 5, are twice as many here.
defaults:
  - override /data: voc2007
  - override /data/augment: flip
  - override /model: vgg16
  - override /optim: sgd_classic

data:
  batch_size: 1
model:
  score_floor: 0.0
optim:
  lr: 1.0e-3
  weight_decay: 5.0e-4
  bias_lr_factor: 2.0
  milestones: [10]
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 12  # it validates on the test split, which must not choose the best checkpoint
  gradient_clip_val: 10.0
checkpoint:
  monitor: VOC07_mAP
ema:
  decay: null
