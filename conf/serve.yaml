ckpt_path: null
runs_dir: runs
run_dir: null

host: 127.0.0.1
port: 8000
token: null
label_studio_url: null

threshold: null
classes: null
agnostic_nms: null  # true for Label Studio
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
