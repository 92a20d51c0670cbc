defaults: [resnet50_fpn, _self_]

name: mobilenet_v3_fpn
backbone: mobilenetv3_large_100.ra_in1k
frozen_stages: 3
strides: [32, 32]
anchor_sizes: [[32, 64, 128, 256, 512], [32, 64, 128, 256, 512], [32, 64, 128, 256, 512]]
rpn: {score_floor: 0.05}
