defaults: [resnet50_fpn, _self_]

name: resnet34_fpn
backbone: resnet34.a1_in1k
