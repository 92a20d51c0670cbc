defaults: [resnet18_lite, _self_]

name: dinov2_lite
vit:
  name: facebook/dinov2-small
  file: null
  cell: auto
  width: 256
  detail_stride: 8
  trainable_blocks: 0
  pretrained_heads: true
refine: false
test_flip: false
score_floor: 0.03
rpn: {object_iou: 0.6}
roi: {context: 1.3, jittered_objects: 4}
edges: {width: 32, samples: 24}
