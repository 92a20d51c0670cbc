defaults: [flip, _self_]

min_sizes: [640, 672, 704, 736, 768, 800]
