"""The work of `frcnn trainval_net`: from the old flags to the equal command of ours."""

import shutil
import sys
from pathlib import Path

from frcnn import shell, terminal
from frcnn.errors import UserError
from frcnn.legacy.flags import parse_flags
from frcnn.legacy.translation import translate


def train_overrides(arguments: list[str]) -> list[str] | None:
    """Prints the command. None after --dry-run."""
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
