defaults: [flip, _self_]

zoom: 1.8
shift: 0.15
colour: 0.4
