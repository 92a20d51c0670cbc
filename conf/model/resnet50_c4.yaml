defaults: [resnet50_fpn, _self_]

name: resnet50_c4
min_size: 600
max_size: 1000
strides: [16]
anchor_sizes: [[128, 256, 512]]
nms_iou: 0.3
fpn: null
rpn: {channels: 512, train_before_nms: 12000, test_before_nms: 6000, test_proposals: 300}
roi: {head: backbone, sampling_ratio: 0, samples: 128, box_beta: 1.0}
