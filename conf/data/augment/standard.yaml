defaults: [flip, _self_]

zoom: 1.25
shift: 0.05
colour: 0.2
