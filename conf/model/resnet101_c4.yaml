defaults: [resnet50_c4, _self_]

name: resnet101_c4
backbone: resnet101.tv_in1k
