defaults:
  - data: default
  - _self_

ckpt_path: null
runs_dir: runs
run_dir: null
detections: null
split: val
out: null
overwrite: false

threshold: null
min_recall: null
min_precision: null
agnostic_nms: false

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
