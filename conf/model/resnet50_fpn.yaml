# torchvision's fasterrcnn_resnet50_fpn. The other presets say how they differ from it.
name: resnet50_fpn
backbone: resnet50.a1_in1k
pretrained: true
frozen_stages: 2
frozen_norm: true
tuned: true
vit: null

min_size: 800
max_size: 1333
strides: [4, 8, 16, 32]
anchor_sizes: [[32], [64], [128], [256], [512]]
anchor_ratios: [0.5, 1.0, 2.0]

refine: false
test_flip: false
score_floor: 0.05
nms_iou: 0.5
max_detections: auto

fpn:
  channels: 256
  norm: false

rpn:
  convs: 1
  channels: null
  background_iou: 0.3
  object_iou: 0.7
  samples: 256
  object_fraction: 0.5
  train_before_nms: 2000
  train_proposals: 2000
  test_before_nms: 1000
  test_proposals: 1000
  nms_iou: 0.7
  score_floor: 0.0

roi:
  pooling: align
  size: 7
  sampling_ratio: 2
  context: 1.0
  head: mlp
  width: 1024
  class_agnostic: false
  object_iou: 0.5
  samples: 512
  object_fraction: 0.25
  jittered_objects: 0
  box_beta: 0.1111111111111111

edges: null
