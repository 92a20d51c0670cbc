"""The rules for the keys that several commands share. A command adds its own in RULES."""

from frcnn.commands.rules import AUTO, FLAG, FRACTION, NULL, PATH, list_of, number, whole

_PATHS = PATH | list_of(PATH) | NULL

SHARED_RULES = {
    "ckpt_path": PATH | NULL,
    "runs_dir": PATH,
    "run_dir": PATH | NULL,
    "out": PATH | NULL,
    "data.root": PATH | NULL,
    "data.train": _PATHS,
    "data.val": _PATHS,
    "data.test": _PATHS,
    "data.images": _PATHS,
    "data.val_fraction": number(0, 1, strictly=True),
    "data.batch_size": whole(1),
    "data.num_workers": whole(0) | AUTO,
    "model.pretrained": FLAG | PATH,
    "model.max_detections": whole(1) | AUTO | NULL,
    "model.score_floor": FRACTION | NULL,
    "model.nms_iou": FRACTION | NULL,
}
