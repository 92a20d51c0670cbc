defaults: [resnet50_fpn, _self_]

name: resnet18_fpn
backbone: resnet18.a1_in1k
