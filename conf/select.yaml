source: null
count: 30
exclude: null
out: null
overwrite: false
every_n_frames: null
retries: 5

ckpt_path: null
runs_dir: runs
run_dir: null
labels: null
threshold: null
agnostic_nms: true

# null keeps the model's own
tile: null
tile_overlap: null
size: null
proposals: null

model:
  vit:
    name: facebook/dinov2-small
    file: null
  # null keeps the checkpoint's own
  max_detections: null
  score_floor: null
  nms_iou: null
  test_flip: null

cache:
  dir: null
  max_gb: 16

trainer:
  accelerator: auto
