# The res101 of faster-rcnn.pytorch, with its conventions: see docs/migration.md.
defaults: [resnet101_c4, _self_]

name: legacy_resnet101
branch: pytorch-1.0
pretrained: data/pretrained_model/resnet101_caffe.pth
max_size: 10000
score_floor: 0.0
max_detections: 100
