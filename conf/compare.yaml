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

agnostic_nms: false

tile: null
tile_overlap: null
size: null
proposals: null

# null keeps each checkpoint's own
model:
  max_detections: null
  score_floor: null
  nms_iou: null
  test_flip: null

trainer:
  accelerator: auto
