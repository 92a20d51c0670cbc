# What conf/ gave in the first release, whose runs do not record which settings their command chose. Never edit this.
# An option lists how it differs from `defaults`; an experiment, the options that it picks and all that it sets.
defaults: {
  choices.experiment: null, choices.trainer: default, choices.optim: adamw, choices.model: resnet18_lite,
  choices.data/augment: standard, choices.data: default, data.root: null, data.train: null, data.val: null,
  data.test: null, data.images: null, data.format: auto, data.classes: null, data.val_fraction: 0.2,
  data.box_format: auto, data.size_mismatch: stop, data.skip_bad_images: false, data.download: null,
  data.batch_size: 2, data.num_workers: auto, data.worker_timeout: 120, data.augment.flip: 0.5,
  data.augment.vertical_flip: 0.0, data.augment.min_sizes: [], data.augment.zoom: 1.25, data.augment.shift: 0.05,
  data.augment.colour: 0.2, model.name: resnet18_lite, model.backbone: resnet18.a1_in1k, model.pretrained: true,
  model.frozen_stages: auto, model.frozen_norm: true, model.tuned: true, model.min_size: auto, model.max_size: auto,
  model.strides: auto, model.anchor_sizes: auto, model.anchor_ratios: [0.5, 1.0, 2.0], model.refine: true,
  model.test_flip: true, model.score_floor: 0.01, model.nms_iou: 0.5, model.max_detections: 100,
  model.fpn.channels: 96, model.fpn.norm: false, model.rpn.convs: 1, model.rpn.channels: null,
  model.rpn.background_iou: 0.3, model.rpn.object_iou: 0.7, model.rpn.samples: 256, model.rpn.object_fraction: 0.5,
  model.rpn.train_before_nms: 500, model.rpn.train_proposals: 500, model.rpn.test_before_nms: 300,
  model.rpn.test_proposals: 300, model.rpn.nms_iou: 0.7, model.rpn.score_floor: 0.0, model.roi.pooling: align,
  model.roi.size: 7, model.roi.sampling_ratio: 2, model.roi.head: mlp, model.roi.width: 256,
  model.roi.class_agnostic: false, model.roi.object_iou: 0.5, model.roi.samples: 128, model.roi.object_fraction: 0.5,
  model.roi.box_beta: 0.1111111111111111, optim.name: adamw, optim.lr: 0.001, optim.backbone_lr_factor: 0.5,
  optim.weight_decay: 0.05, optim.bias_lr_factor: 1.0, optim.decay_biases: false, optim.warmup_steps: 50,
  optim.schedule: cosine, optim.milestones: [], optim.gamma: 0.1, trainer.accelerator: auto, trainer.devices: 1,
  trainer.num_nodes: 1, trainer.strategy: auto, trainer.precision: 32-true, trainer.max_epochs: auto,
  trainer.max_steps: null, trainer.max_time: null, trainer.accumulate_grad_batches: 1,
  trainer.gradient_clip_val: 10.0, trainer.check_val_every_n_epoch: 1, trainer.limit_train_batches: null,
  trainer.limit_val_batches: null, trainer.log_every_n_steps: 10, trainer.fast_dev_run: false, seed: 0,
  ckpt_path: null, weights: null, runs_dir: runs, run_dir: null, checkpoint.every_n_steps: null,
  checkpoint.every_minutes: 5, checkpoint.monitor: AP, ema.decay: 0.998, early_stopping.patience: null,
  validation.loss: false,
}

data:
  coco2014: {
    data.root: data/coco, data.train: train2014, data.val: val2014,
    data.download: 'Get train2014.zip, val2014.zip and annotations_trainval2014.zip from https://cocodataset.org/#download and unpack all in data/coco/, or set data.root to the folder that holds annotations/.',
  }
  coco2017: {
    data.root: data/coco, data.train: train2017, data.val: val2017,
    data.download: 'Get train2017.zip, val2017.zip and annotations_trainval2017.zip from https://cocodataset.org/#download and unpack all in data/coco/, or set data.root to the folder that holds annotations/.',
  }
  default: {}
  voc0712: {
    data.root: data/VOCdevkit, data.train: [VOC2007/trainval, VOC2012/trainval], data.val: VOC2007/test,
    data.download: 'Get VOCtrainval_06-Nov-2007.tar, VOCtest_06-Nov-2007.tar and VOCtrainval_11-May-2012.tar from http://host.robots.ox.ac.uk/pascal/VOC/ and unpack all in data/, or set data.root to the VOCdevkit folder that you have.',
  }
  voc2007: {
    data.root: data/VOCdevkit, data.train: VOC2007/trainval, data.val: VOC2007/test,
    data.download: 'Get VOCtrainval_06-Nov-2007.tar and VOCtest_06-Nov-2007.tar from http://host.robots.ox.ac.uk/pascal/VOC/voc2007/ and unpack both in data/, or set data.root to the VOCdevkit folder that you have.',
  }

data/augment:
  flip: {
    data.augment.zoom: 1.0, data.augment.shift: 0.0, data.augment.colour: 0.0,
  }
  multiscale: {
    data.augment.min_sizes: [640, 672, 704, 736, 768, 800], data.augment.zoom: 1.0, data.augment.shift: 0.0,
    data.augment.colour: 0.0,
  }
  none: {
    data.augment.flip: 0.0, data.augment.zoom: 1.0, data.augment.shift: 0.0, data.augment.colour: 0.0,
  }
  standard: {}
  strong: {
    data.augment.zoom: 1.8, data.augment.shift: 0.15, data.augment.colour: 0.4,
  }

model:
  legacy_resnet101: {
    model.name: legacy_resnet101, model.backbone: resnet101.tv_in1k,
    model.pretrained: data/pretrained_model/resnet101_caffe.pth, model.frozen_stages: 2, model.min_size: 600,
    model.max_size: 10000, model.strides: [16], model.anchor_sizes: [[128, 256, 512]], model.refine: false,
    model.test_flip: false, model.score_floor: 0.0, model.nms_iou: 0.3, model.fpn: null, model.rpn.channels: 512,
    model.rpn.train_before_nms: 12000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 6000,
    model.roi.sampling_ratio: 0, model.roi.head: backbone, model.roi.width: 1024, model.roi.object_fraction: 0.25,
    model.roi.box_beta: 1.0, model.branch: pytorch-1.0,
  }
  legacy_vgg16: {
    model.name: legacy_vgg16, model.backbone: vgg16.tv_in1k, model.pretrained: data/pretrained_model/vgg16_caffe.pth,
    model.frozen_stages: 2, model.min_size: 600, model.max_size: 10000, model.strides: [16],
    model.anchor_sizes: [[128, 256, 512]], model.refine: false, model.test_flip: false, model.score_floor: 0.0,
    model.nms_iou: 0.3, model.fpn: null, model.rpn.channels: 512, model.rpn.train_before_nms: 12000,
    model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 6000, model.roi.sampling_ratio: 0,
    model.roi.head: backbone, model.roi.width: 1024, model.roi.samples: 256, model.roi.object_fraction: 0.25,
    model.roi.box_beta: 1.0, model.branch: pytorch-1.0,
  }
  mobilenet_v3_fpn: {
    model.name: mobilenet_v3_fpn, model.backbone: mobilenetv3_large_100.ra_in1k, model.frozen_stages: 3,
    model.min_size: 800, model.max_size: 1333, model.strides: [32, 32],
    model.anchor_sizes: [[32, 64, 128, 256, 512], [32, 64, 128, 256, 512], [32, 64, 128, 256, 512]],
    model.refine: false, model.test_flip: false, model.score_floor: 0.05, model.fpn.channels: 256,
    model.rpn.train_before_nms: 2000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 1000,
    model.rpn.test_proposals: 1000, model.rpn.score_floor: 0.05, model.roi.width: 1024, model.roi.samples: 512,
    model.roi.object_fraction: 0.25,
  }
  resnet101_c4: {
    model.name: resnet101_c4, model.backbone: resnet101.tv_in1k, model.frozen_stages: 2, model.min_size: 600,
    model.max_size: 1000, model.strides: [16], model.anchor_sizes: [[128, 256, 512]], model.refine: false,
    model.test_flip: false, model.score_floor: 0.05, model.nms_iou: 0.3, model.fpn: null, model.rpn.channels: 512,
    model.rpn.train_before_nms: 12000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 6000,
    model.roi.sampling_ratio: 0, model.roi.head: backbone, model.roi.width: 1024, model.roi.object_fraction: 0.25,
    model.roi.box_beta: 1.0,
  }
  resnet101_fpn: {
    model.name: resnet101_fpn, model.backbone: resnet101.a1_in1k, model.frozen_stages: 2, model.min_size: 800,
    model.max_size: 1333, model.strides: [4, 8, 16, 32], model.anchor_sizes: [[32], [64], [128], [256], [512]],
    model.refine: false, model.test_flip: false, model.score_floor: 0.05, model.fpn.channels: 256,
    model.rpn.train_before_nms: 2000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 1000,
    model.rpn.test_proposals: 1000, model.roi.width: 1024, model.roi.samples: 512, model.roi.object_fraction: 0.25,
  }
  resnet152_c4: {
    model.name: resnet152_c4, model.backbone: resnet152.tv_in1k, model.frozen_stages: 2, model.min_size: 600,
    model.max_size: 1000, model.strides: [16], model.anchor_sizes: [[128, 256, 512]], model.refine: false,
    model.test_flip: false, model.score_floor: 0.05, model.nms_iou: 0.3, model.fpn: null, model.rpn.channels: 512,
    model.rpn.train_before_nms: 12000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 6000,
    model.roi.sampling_ratio: 0, model.roi.head: backbone, model.roi.width: 1024, model.roi.object_fraction: 0.25,
    model.roi.box_beta: 1.0,
  }
  resnet152_fpn: {
    model.name: resnet152_fpn, model.backbone: resnet152.a1_in1k, model.frozen_stages: 2, model.min_size: 800,
    model.max_size: 1333, model.strides: [4, 8, 16, 32], model.anchor_sizes: [[32], [64], [128], [256], [512]],
    model.refine: false, model.test_flip: false, model.score_floor: 0.05, model.fpn.channels: 256,
    model.rpn.train_before_nms: 2000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 1000,
    model.rpn.test_proposals: 1000, model.roi.width: 1024, model.roi.samples: 512, model.roi.object_fraction: 0.25,
  }
  resnet18_fpn: {
    model.name: resnet18_fpn, model.frozen_stages: 2, model.min_size: 800, model.max_size: 1333,
    model.strides: [4, 8, 16, 32], model.anchor_sizes: [[32], [64], [128], [256], [512]], model.refine: false,
    model.test_flip: false, model.score_floor: 0.05, model.fpn.channels: 256, model.rpn.train_before_nms: 2000,
    model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 1000, model.rpn.test_proposals: 1000,
    model.roi.width: 1024, model.roi.samples: 512, model.roi.object_fraction: 0.25,
  }
  resnet18_lite: {}
  resnet34_fpn: {
    model.name: resnet34_fpn, model.backbone: resnet34.a1_in1k, model.frozen_stages: 2, model.min_size: 800,
    model.max_size: 1333, model.strides: [4, 8, 16, 32], model.anchor_sizes: [[32], [64], [128], [256], [512]],
    model.refine: false, model.test_flip: false, model.score_floor: 0.05, model.fpn.channels: 256,
    model.rpn.train_before_nms: 2000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 1000,
    model.rpn.test_proposals: 1000, model.roi.width: 1024, model.roi.samples: 512, model.roi.object_fraction: 0.25,
  }
  resnet50_c4: {
    model.name: resnet50_c4, model.backbone: resnet50.a1_in1k, model.frozen_stages: 2, model.min_size: 600,
    model.max_size: 1000, model.strides: [16], model.anchor_sizes: [[128, 256, 512]], model.refine: false,
    model.test_flip: false, model.score_floor: 0.05, model.nms_iou: 0.3, model.fpn: null, model.rpn.channels: 512,
    model.rpn.train_before_nms: 12000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 6000,
    model.roi.sampling_ratio: 0, model.roi.head: backbone, model.roi.width: 1024, model.roi.object_fraction: 0.25,
    model.roi.box_beta: 1.0,
  }
  resnet50_fpn: {
    model.name: resnet50_fpn, model.backbone: resnet50.a1_in1k, model.frozen_stages: 2, model.min_size: 800,
    model.max_size: 1333, model.strides: [4, 8, 16, 32], model.anchor_sizes: [[32], [64], [128], [256], [512]],
    model.refine: false, model.test_flip: false, model.score_floor: 0.05, model.fpn.channels: 256,
    model.rpn.train_before_nms: 2000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 1000,
    model.rpn.test_proposals: 1000, model.roi.width: 1024, model.roi.samples: 512, model.roi.object_fraction: 0.25,
  }
  resnet50_fpn_v2: {
    model.name: resnet50_fpn_v2, model.backbone: resnet50.a1_in1k, model.frozen_stages: 2, model.frozen_norm: false,
    model.min_size: 800, model.max_size: 1333, model.strides: [4, 8, 16, 32],
    model.anchor_sizes: [[32], [64], [128], [256], [512]], model.refine: false, model.test_flip: false,
    model.score_floor: 0.05, model.fpn.channels: 256, model.fpn.norm: true, model.rpn.convs: 2,
    model.rpn.train_before_nms: 2000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 1000,
    model.rpn.test_proposals: 1000, model.roi.head: conv, model.roi.width: 1024, model.roi.samples: 512,
    model.roi.object_fraction: 0.25,
  }
  vgg16: {
    model.name: vgg16, model.backbone: vgg16.tv_in1k, model.frozen_stages: 2, model.min_size: 600,
    model.max_size: 1000, model.strides: [16], model.anchor_sizes: [[128, 256, 512]], model.refine: false,
    model.test_flip: false, model.score_floor: 0.05, model.nms_iou: 0.3, model.fpn: null, model.rpn.channels: 512,
    model.rpn.train_before_nms: 12000, model.rpn.train_proposals: 2000, model.rpn.test_before_nms: 6000,
    model.roi.sampling_ratio: 0, model.roi.head: backbone, model.roi.width: 1024, model.roi.samples: 256,
    model.roi.object_fraction: 0.25, model.roi.box_beta: 1.0,
  }

optim:
  adamw: {}
  sgd: {
    optim.name: sgd, optim.lr: 0.005, optim.momentum: 0.9, optim.backbone_lr_factor: 1.0, optim.weight_decay: 0.0005,
    optim.decay_biases: true, optim.warmup_steps: 100,
  }
  sgd_classic: {
    optim.name: sgd, optim.momentum: 0.9, optim.backbone_lr_factor: 1.0, optim.weight_decay: 0.0001,
    optim.warmup_steps: 0, optim.schedule: step,
  }

trainer:
  default: {}

experiment:
  coco_resnet101_c4: {
    choices.optim: sgd_classic, choices.model: resnet101_c4, choices.data/augment: flip, choices.data: coco2017,
    data.batch_size: 16, model.min_size: 800, model.max_size: 1200, model.anchor_sizes: [[64, 128, 256, 512]],
    model.score_floor: 0.0, model.rpn.test_proposals: 1000, optim.lr: 0.01, optim.milestones: [8],
    trainer.max_epochs: 12, trainer.gradient_clip_val: null, ema.decay: null,
  }
  coco_resnet50_fpn: {
    choices.optim: sgd, choices.model: resnet50_fpn, choices.data/augment: flip, choices.data: coco2017,
    model.backbone: resnet50.tv_in1k, data.batch_size: 16, optim.lr: 0.02, optim.momentum: 0.9,
    optim.weight_decay: 0.0001, optim.warmup_steps: 1000, optim.schedule: step, optim.milestones: [16, 22],
    optim.gamma: 0.1, ema.decay: null, trainer.max_epochs: 26, trainer.gradient_clip_val: null,
  }
  cpu_accurate: {
    model.min_size: 416, optim.backbone_lr_factor: 2, trainer.max_epochs: 16, trainer.check_val_every_n_epoch: 2,
  }
  gpu_finetune: {
    choices.model: resnet50_fpn_v2, weights: coco, model.frozen_norm: true, data.batch_size: 4, optim.lr: 0.0001,
    optim.warmup_steps: 100, trainer.precision: 16-mixed, trainer.max_epochs: 24,
  }
  smoke: {
    model.pretrained: false, model.frozen_stages: 0, model.min_size: 64, model.max_size: 96, model.strides: [8],
    model.anchor_sizes: [[16], [32]], model.fpn.channels: 16, model.rpn.samples: 32, model.rpn.train_before_nms: 50,
    model.rpn.train_proposals: 50, model.rpn.test_before_nms: 30, model.rpn.test_proposals: 20, model.roi.width: 32,
    model.roi.samples: 16, optim.warmup_steps: 2, trainer.max_epochs: 2, ema.decay: null,
  }
  voc07_resnet101_c4: {
    choices.optim: sgd_classic, choices.model: resnet101_c4, choices.data/augment: flip, choices.data: voc2007,
    data.batch_size: 1, model.score_floor: 0.0, optim.lr: 0.001, optim.milestones: [10], trainer.max_epochs: 14,
    trainer.gradient_clip_val: null, checkpoint.monitor: VOC07_mAP, ema.decay: null,
  }
  voc07_vgg16: {
    choices.optim: sgd_classic, choices.model: vgg16, choices.data/augment: flip, choices.data: voc2007,
    data.batch_size: 1, model.score_floor: 0.0, optim.lr: 0.001, optim.weight_decay: 0.0005,
    optim.bias_lr_factor: 2.0, optim.milestones: [10], trainer.max_epochs: 12, trainer.gradient_clip_val: 10.0,
    checkpoint.monitor: VOC07_mAP, ema.decay: null,
  }
