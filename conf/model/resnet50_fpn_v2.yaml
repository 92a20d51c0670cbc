defaults: [resnet50_fpn, _self_]

name: resnet50_fpn_v2
frozen_norm: false
fpn: {norm: true}
rpn: {convs: 2}
roi: {head: conv}
