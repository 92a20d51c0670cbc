defaults: [resnet50_fpn, _self_]

name: resnet152_fpn
backbone: resnet152.a1_in1k
