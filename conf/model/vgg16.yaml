defaults: [resnet50_c4, _self_]

name: vgg16
backbone: vgg16.tv_in1k
roi: {samples: 256}
