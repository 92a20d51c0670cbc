# SGD as the single-scale detectors were published with: no warm-up, no decay of biases, a drop at each milestone.
defaults: [sgd, _self_]

lr: 1.0e-3
weight_decay: 1.0e-4
decay_biases: false
warmup_steps: 0
schedule: step
