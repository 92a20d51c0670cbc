defaults: [resnet50_fpn, _self_]

name: resnet101_fpn
backbone: resnet101.a1_in1k
