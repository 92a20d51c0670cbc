root: null
train: null
val: null
test: null
images: null
classes: null
val_fraction: 0.2
skip_bad_images: false

batch_size: 2
num_workers: auto
