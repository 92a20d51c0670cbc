ckpt_path: null
runs_dir: runs
run_dir: null
source: null
out: null
overwrite: false

threshold: null
draw: true
labels: null
agnostic_nms: null  # true with labels
every_n_frames: 1
classes: null
track: false
retries: 5
batch_size: null

# null keeps the model's own
tile: null
tile_overlap: null
size: null
proposals: null

# null keeps the checkpoint's own
model:
  max_detections: null
  score_floor: null
  nms_iou: null
  test_flip: null

trainer:
  accelerator: auto
