"""The work of `frcnn import`: gives a checkpoint of faster-rcnn.pytorch the training config that it lacks."""

from collections.abc import Sequence
from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, lookup, updated, within
from frcnn.config.job import Job
from frcnn.config.settings import ImportSettings
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.formats.text import Decoder
from frcnn.errors import UserError
from frcnn.legacy.classes import choose_classes
from frcnn.legacy.convert import convert
from frcnn.legacy.optimizer import SavedOptimizer
from frcnn.legacy.schedule import DEFAULT_DECAY_STEP, DEFAULT_EPOCHS, PASSES, milestones
from frcnn.legacy.source import Source, parse_source
from frcnn.legacy.summary import summary
from frcnn.model.tensor_file import read_tensor_file
from frcnn.runs.checkpoint import Checkpoint, RunState, peek_state, write_checkpoint
from frcnn.runs.identity import normalised
from frcnn.runs.outputs import Guard, output_file


def import_checkpoint(job: Job[ImportSettings]) -> None:
    settings = job.settings
    if settings.source is None:
        raise UserError("no file is given.\nAdd source=FILE.pth, a checkpoint of faster-rcnn.pytorch.")
    file = Path(settings.source)
    source = parse_source(read_tensor_file(file), file)
    target = output_file(settings.out, file.with_suffix(".ckpt"))
    guard = Guard(overwrite=settings.overwrite)
    guard.add_inputs([file, *([Path(settings.classes)] if isinstance(settings.classes, str) else [])])
    guard.check(target, _is_import)
    keys = {key: value for key, value in job.given.items() if within(key, "data", "model") and value is not None}
    checkpoint = imported_checkpoint(source, keys, listed=_listed(settings.classes), guard=guard)
    guard.check(target, _is_import)  # again, now that the data is known
    write_checkpoint(checkpoint, target)
    terminal.say(_closing(RunState.of(checkpoint).config, target))


def imported_checkpoint(
    source: Source, keys: Config, *, listed: Sequence[str] | None = None, guard: Guard | None = None
) -> Checkpoint:
    """Its config is the old defaults, then what the file says, then `keys`. `guard` learns of the data read."""
    config = _config(source, keys)
    data = config["data"]
    has_data = data["root"] is not None or data["train"] is not None
    if listed is None and not has_data and isinstance(data["classes"], list):
        listed = [str(name) for name in data["classes"]]
    train = None
    if has_data:
        dataset = open_dataset(data, splits=("train",))
        train = dataset.splits["train"]
        if guard is not None:
            guard.add_inputs(dataset.inputs())
    classes = choose_classes(source, listed=listed, data=train)
    checkpoint = convert(source, config, classes)
    terminal.say(summary(source, config, classes))
    return checkpoint


def _config(source: Source, keys: Config) -> Config:
    groups = {"data": "default", "data/augment": "flip", "model": source.preset, "optim": "sgd_classic"}
    config, _ = composed("train", *(f"{group}={option}" for group, option in groups.items()))
    config = config | {
        "choices": groups | {"trainer": "default", "experiment": None},
        "started_in": str(Path.cwd().resolve()),
    }
    last_epoch, saved = max(DEFAULT_EPOCHS, source.next_epoch), SavedOptimizer.of(source)
    defaults = {
        "data.batch_size": 1,
        "data.tile": None,
        "ema.decay": None,
        "trainer.max_epochs": PASSES * last_epoch,
        "optim.milestones": milestones(
            first_epoch=source.next_epoch, last_epoch=last_epoch, decay_step=DEFAULT_DECAY_STEP
        ),
    }
    config = updated(config, defaults | source.model_keys | (saved.keys if saved else {}) | keys)
    if config["optim"]["name"] != "sgd":
        del config["optim"]["momentum"]
    return normalised(config, keys)


def _is_import(file: Path) -> bool:
    """One that has not been trained further."""
    state = peek_state(file)
    return state is not None and not state.data_fingerprint


def _listed(classes: list[str | float] | str | None) -> list[str] | None:
    if isinstance(classes, str):
        if not Path(classes).is_file():
            raise UserError(f"classes={classes} is not a file.\nGive a file of names, or a list: 'classes=[cat,dog]'.")
        decoder = Decoder()
        names = [line for line in decoder.lines(classes) if line]
        if decoder.guessed_from:
            terminal.warn(f"{classes} was read as {decoder.encoding}: {', '.join(names)}. If wrong, save it as UTF-8.")
        return names
    return None if classes is None else [str(name) for name in classes]


def _closing(config: Config, target: Path) -> str:
    data = {} if any(lookup(config, f"data.{key}") for key in ("root", "train")) else {"data.root": "DIR"}
    return (
        f"Wrote {shell.short_path(target)}. Next:\n"
        f"  {shell.command('predict', ckpt_path=target, source='IMAGES')}\n"
        f"  {shell.command('eval', ckpt_path=target, **data)}\n"
        f"  {shell.command('train', ckpt_path=target, **data)}"
    )
