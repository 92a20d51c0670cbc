defaults: [resnet50_c4, _self_]

name: resnet152_c4
backbone: resnet152.tv_in1k
