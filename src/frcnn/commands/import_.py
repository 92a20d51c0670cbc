"""frcnn import"""

from pathlib import Path

from frcnn import console, shell
from frcnn.commands.job import Job
from frcnn.commands.rules import NULL, NUMBER, PATH, TEXT, list_of, whole
from frcnn.dotted import Config, lookup, within
from frcnn.errors import UserError

HELP = """
Convert a ResNet-101 or VGG-16 checkpoint of faster-rcnn.pytorch.

Examples:
  frcnn import source=models/res101/coco/faster_rcnn_1_2_234531.pth out=coco.ckpt
  frcnn import source=old.pth out=pets.ckpt 'classes=[cat,dog]' model.branch=master

Keys:
  source, out       the file to read, and the one to write (default: beside it, as .ckpt)
  classes           a list, or a text file with a name a line (default: from data.root, else VOC's or COCO's)
  data.root         the dataset that eval and further training then use
  model.branch      pytorch-1.0 (default) or master: their RoIAlign differs
  model.min_size    the short side, 600; for --ls give 800 and model.rpn.test_proposals=1000
  model.anchor_sizes, model.anchor_ratios, model.frozen_stages   if they were changed

docs/migration.md says what differs.
"""

RULES = {
    "source": PATH | NULL,
    "classes": list_of(TEXT | NUMBER) | PATH | NULL,
    "model.frozen_stages": whole(0) | NULL,
    "model.min_size": whole(32) | NULL,
    "model.max_size": whole(32) | NULL,
    "model.rpn.test_proposals": whole(1) | NULL,
}


def run(job: Job) -> None:
    config = job.config
    if config["source"] is None:
        raise UserError("no file is given.\nAdd source=FILE.pth, a checkpoint of faster-rcnn.pytorch.")
    file = Path(config["source"])

    from frcnn.checkpoint import read_tensor_file, write_checkpoint
    from frcnn.commands.imported import imported_checkpoint
    from frcnn.legacy.source import parse_source

    source = parse_source(read_tensor_file(file), file)
    target = _target(file, config["out"])
    keys = {key: value for key, value in job.given.items() if within(key, "data", "model") and value is not None}
    checkpoint = imported_checkpoint(source, keys, listed=_listed(config["classes"]))
    target.parent.mkdir(parents=True, exist_ok=True)
    write_checkpoint(checkpoint, target)
    console.say(_closing(checkpoint["frcnn"]["config"], target))


def _target(source: Path, out: str | None) -> Path:
    from frcnn.checkpoint import BEST, LAST, PREVIOUS

    usual = source.with_suffix(".ckpt")
    target = usual if out is None else Path(out)
    if target.is_dir() or (out or "").endswith(("/", "\\")):
        target /= usual.name
    of_a_run = target.resolve().parent.name == "checkpoints" and target.name in (BEST, LAST, PREVIOUS)
    if target.exists() and (target.samefile(source) or target.suffix == ".pth" or of_a_run):
        raise UserError(f"out={target} would overwrite a checkpoint.\nChoose another name that ends in .ckpt.")
    return target


def _listed(classes: list[object] | str | None) -> list[str] | None:
    if isinstance(classes, str):
        from frcnn.data.formats.text import read_lines

        if not Path(classes).is_file():
            raise UserError(f"classes={classes} is not a file.\nGive a file of names, or a list: 'classes=[cat,dog]'.")
        return [line for line in read_lines(Path(classes)) if line]
    return None if classes is None else [str(name) for name in classes]


def _closing(config: Config, target: Path) -> str:
    data = {} if any(lookup(config, f"data.{key}") for key in ("root", "train")) else {"data.root": "DIR"}
    return (
        f"Wrote {shell.short_path(target)}. Next:\n"
        f"  {shell.command('predict', ckpt_path=target, source='IMAGES')}\n"
        f"  {shell.command('eval', ckpt_path=target, **data)}\n"
        f"  {shell.command('train', ckpt_path=target, **data)}"
    )
