"""Run folders."""

from pathlib import Path

from frcnn.dotted import Config
from frcnn.errors import UserError


def find_checkpoint(config: Config) -> Path:
    wanted = config["ckpt_path"]
    if wanted not in ("last", "best"):
        if wanted is None or not Path(wanted).is_file():
            raise UserError(f"ckpt_path={wanted} is not a file.")
        return Path(wanted)
    folder = Path(config.get("run_dir") or config["runs_dir"])
    saved = sorted(folder.glob("**/checkpoints/last.ckpt"), key=lambda file: file.stat().st_mtime)
    if not saved:
        raise UserError(f"ckpt_path={wanted} finds no run in {folder}.")
    return saved[-1].with_name(f"{wanted}.ckpt")
