"""frcnn trainval_net"""

import shutil
import sys
from pathlib import Path

from frcnn import shell, terminal
from frcnn.errors import UserError
from frcnn.legacy.flags import parse_flags, translate

HELP = """
Take the flags of faster-rcnn.pytorch's trainval_net.py, print the equal train.py command, and run it.

Examples:
  frcnn trainval_net --dataset pascal_voc --net res101 --bs 4 --lr 4e-3 --lr_decay_step 8 --epochs 10 --cuda
  frcnn trainval_net --dataset coco --net res101 --r true --checkepoch 2 --checkpoint 234531 --dry-run

Flags:
  --dataset pascal_voc|pascal_voc_0712|coco   --net vgg16|res101   --ls   --cag
  --bs N   --nw N   --cuda (without it: the CPU)   --mGPUs
  --o sgd|adam   --lr R   --lr_decay_step N   --lr_decay_gamma G   --start_epoch N   --epochs N
  --r true   --checksession N   --checkepoch N   --checkpoint N
  --save_dir DIR   --s N   --disp_interval N   --checkpoint_interval N   --use_tfb
  --dry-run    only print the command
  KEY=VALUE    any setting of `frcnn train`; it wins over the flags

Data and Caffe backbones are looked for under data/, checkpoints under models/. docs/migration.md says more.
"""


def train_overrides(arguments: list[str]) -> list[str] | None:
    """Prints the equal command, and returns its arguments for `frcnn train`; None after --dry-run."""
    flags = parse_flags(arguments)
    translation = translate(flags)
    overridden = {shell.key_of(override) for override in flags.overrides}
    if "trainer.max_steps" in overridden:
        overridden.add("trainer.max_epochs")
    keys = {key: value for key, value in translation.keys.items() if key not in overridden}
    overrides = [*(shell.override(key, value) for key, value in keys.items()), *flags.overrides]
    for note in translation.notes:
        terminal.say(f"# {note}")
    terminal.say(_command(overrides))
    if flags.dry_run:
        return None
    if "ckpt_path" in keys and not keys["ckpt_path"].is_file():
        raise UserError(
            f"--r: {keys['ckpt_path']} does not exist.\nCheck --save_dir, --checksession, --checkepoch and "
            f"--checkpoint. A run that frcnn began goes on with: {shell.command('train', ckpt_path='last')}"
        )
    if "data.root" in keys and not keys["data.root"].is_dir():
        raise UserError(
            f"--dataset {flags.dataset}: {keys['data.root']} is not a folder.\n"
            "Run this where data/ is, or add data.root=DIR."
        )
    return overrides


def _command(overrides: list[str]) -> str:
    """train.py is part of a checkout only, so an installed package prints the same command as `frcnn train`."""
    script = Path(__file__).parents[3] / "train.py"
    if not script.is_file():
        return f"{shell.command('train', *overrides)}  # the same as train.py"
    on_path = shutil.which("python")
    python = "python" if on_path and Path(on_path).parent == Path(sys.executable).parent else sys.executable
    return shell.join(python, shell.short_path(script), *overrides)
