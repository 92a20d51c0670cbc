"""frcnn import"""

from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.dotted import within
from frcnn.config.job import Job
from frcnn.config.settings import ImportSettings
from frcnn.errors import UserError

HELP = """
Convert a ResNet-101 or VGG-16 checkpoint of faster-rcnn.pytorch.

Examples:
  frcnn import source=models/res101/coco/faster_rcnn_1_2_234531.pth out=coco.ckpt
  frcnn import source=old.pth out=pets.ckpt 'classes=[cat,dog]' model.branch=master

Keys:
  source, out       the file to read, and the one to write (default: beside it, as .ckpt)
  overwrite         true lets it replace a file that is not an earlier import
  classes           a list, or a text file with a name a line (default: from data.root, else VOC's or COCO's)
  data.root         the dataset that eval and further training then use
  model.branch      pytorch-1.0 (default) or master: their RoIAlign differs
  model.min_size    the short side, 600; for --ls give 800 and model.rpn.test_proposals=1000
  model.anchor_sizes, model.anchor_ratios, model.frozen_stages   if they were changed

docs/migration.md says what differs.
"""


def run(job: Job[ImportSettings]) -> None:
    from frcnn.legacy.convert import imported_checkpoint, is_untrained_import, listed_classes
    from frcnn.legacy.source import parse_source
    from frcnn.model.tensor_file import read_tensor_file
    from frcnn.runs.checkpoint import write_checkpoint
    from frcnn.runs.outputs import Guard, output_file

    settings = job.settings
    if settings.source is None:
        raise UserError("no file is given.\nAdd source=FILE.pth, a checkpoint of faster-rcnn.pytorch.")
    file = Path(settings.source)
    source = parse_source(read_tensor_file(file), file)
    target = output_file(settings.out, file.with_suffix(".ckpt"))
    guard = Guard(overwrite=settings.overwrite)
    guard.add_inputs([file, *([Path(settings.classes)] if isinstance(settings.classes, str) else [])])
    guard.check(target, is_untrained_import)

    keys = {key: value for key, value in job.given.items() if within(key, "data", "model") and value is not None}
    checkpoint = imported_checkpoint(source, keys, listed=listed_classes(settings.classes), guard=guard)
    guard.check(target, is_untrained_import)  # again, now that the data is known
    write_checkpoint(checkpoint, target)

    data = {} if keys.keys() & {"data.root", "data.train"} else {"data.root": "DIR"}
    terminal.say(f"Wrote {shell.short_path(target)}. Next:")
    for command, more in {"predict": {"source": "IMAGES"}, "eval": data, "train": data}.items():
        terminal.say(f"  {shell.command(command, ckpt_path=target, **more)}")
