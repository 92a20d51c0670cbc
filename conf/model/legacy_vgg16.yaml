# The vgg16 of faster-rcnn.pytorch, with its conventions: see docs/migration.md.
defaults: [vgg16, _self_]

name: legacy_vgg16
branch: pytorch-1.0
pretrained: data/pretrained_model/vgg16_caffe.pth
max_size: 10000
score_floor: 0.0
max_detections: 100
