"""Cross-validation: detections in every image by a model that never saw it. Each fold is an ordinary run."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from frcnn import shell, terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, within
from frcnn.config.job import Job
from frcnn.config.keys import LENGTH_KEYS, flatten, is_identity
from frcnn.config.settings import Data, ReviewSettings, RunsModel, TrainSettings
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.formats.label_files import write_coco
from frcnn.datasets.holdout import deal_folds
from frcnn.errors import UserError
from frcnn.evaluation.results import Results, joined
from frcnn.evaluation.results_file import read_results, write_results
from frcnn.inference.evaluator import detect_in_catalog
from frcnn.inference.loading import load_detector
from frcnn.runs.finding import FOLDS, with_found_weights
from frcnn.runs.identity import as_requested
from frcnn.runs.outputs import OutputFolder
from frcnn.training.derive import SCALE_KEYS, derive_settings
from frcnn.training.parts import Parts
from frcnn.training.summary import Run

# A model that was picked by its scores on the held-out images would have seen them.
_NO_VALIDATION: Config = {"trainer.limit_val_batches": 0, "early_stopping.patience": None}
_REFUSED_KEYS = (*_NO_VALIDATION, "trainer.fast_dev_run", "trainer.enable_checkpointing", "trainer.max_time", "run_dir")
_OUR_COCO_FILES: Config = {"format": "coco", "box_format": "xywh", "iscrowd": "crowd", "boxes_drawn_on": "upright"}

Train = Callable[[Job[TrainSettings], Parts], Run]  # the command's function


def cross_validate(
    job: Job[ReviewSettings], train: Train, parts: Parts, catalog: Catalog, image_keys: np.ndarray, parent: Path
) -> Results:
    """The folds lie in a folder below `parent` that the data and settings name, so the same command resumes."""
    count = job.settings.folds
    assert count is not None
    if refused := [key for key in job.given if key in _REFUSED_KEYS]:
        raise UserError(
            f"{refused[0]} does not go with folds=: each fold trains to its end, unvalidated.\nLeave it out."
        )
    training = _training_job(with_found_weights(job), catalog)
    folds = deal_folds(catalog, count)
    out = OutputFolder(
        parent / FOLDS / _folder_name(job, training, catalog, image_keys, folds), overwrite=job.settings.overwrite
    )

    found = []
    for fold in range(count):
        held = np.flatnonzero(folds == fold)
        unseen, file = catalog.select(held), out.path / f"{fold + 1}.detections.json"
        title = f"\nFold {fold + 1} of {count}, with {terminal.plural(len(held), 'image')} held out"
        if out.wrote(file):
            terminal.say(f"{title}: finished earlier.")
        else:
            terminal.say(title, style="bold")
            out.claim(file)
            splits = {"train": catalog.select(np.flatnonzero(folds != fold)), "val": unseen}
            checkpoint = _train_fold(train, training, parts, splits, out, str(fold + 1))
            write_results(file, unseen, _detect(job, checkpoint, parts.backbone, unseen), write=out.write)
        results = read_results(file, unseen)
        found.append(replace(results, images=held[results.images]))
    terminal.say(f"\nThe folds are in {shell.short_path(out.path)}. The same command uses them again.")
    return joined(found)


def _training_job(job: Job[ReviewSettings], catalog: Catalog) -> Job[TrainSettings]:
    """What all folds share. They read the labels that we write, as they stand after cleaning and `data.classes`."""
    defaults = composed("train")[0]
    own_keys = job.settings.plain.keys() - defaults.keys() - {"callbacks", "module"}
    settings = TrainSettings({key: value for key, value in job.settings.plain.items() if key not in own_keys})
    reading = {key: defaults["data"][key] for key in vars(Data) if key in defaults["data"]}
    reading |= _OUR_COCO_FILES | {"duplicate_boxes": "keep", "pixel_range": list(catalog.pixel_range or ()) or "full"}
    kept = ("tile", "batch_size", "num_workers", "worker_timeout")
    changes = {f"data.{key}": value for key, value in reading.items() if key not in kept}
    # One input size, since frozen features are stored by the resized image.
    changes |= {key: size for key, size in derive_settings(settings, catalog).items() if key in SCALE_KEYS}
    changes |= _NO_VALIDATION | {"ckpt_path": "auto"}
    typed = [key for key in job.typed if not within(key, *own_keys)]
    # As a sweep's job, it suggests no next steps.
    return replace(job, settings=settings.updated(changes), typed=(*typed, *changes), swept=())  # type: ignore[arg-type]


def _folder_name(
    job: Job[ReviewSettings], training: Job[TrainSettings], catalog: Catalog, image_keys: np.ndarray, folds: np.ndarray
) -> str:
    """It changes with whatever would change the detections."""
    requested = flatten(as_requested(training).settings.plain)
    identity = {key: value for key, value in requested.items() if is_identity(key) or key in LENGTH_KEYS}
    detection = [folds.tolist(), job.settings.tile, job.settings.tile_overlap]
    content = [catalog.fingerprint(), catalog.image_ids.tolist(), catalog.class_ids, image_keys.tolist()]
    return hashlib.sha256(json.dumps([identity, detection, content], sort_keys=True).encode()).hexdigest()[:12]


def _train_fold(
    train: Train, job: Job[TrainSettings], parts: Parts, splits: dict[str, Catalog], out: OutputFolder, name: str
) -> Path:
    changes = {"run_dir": str(out.path / name)}
    for split, catalog in splits.items():
        file = out.path / f"{name}.{split}.json"
        paths = [os.fsdecode(catalog.path(index).absolute()) for index in range(len(catalog))]
        write_coco(catalog, file, paths, write=out.write)
        changes[f"data.{split}"] = str(file.absolute())
    run = train(replace(job, settings=job.settings.updated(changes)), parts)
    if run.last is None or run.state == "stopped":
        raise UserError(
            f"the run of fold {name} did not finish.\n"
            "Leave trainer.max_time, trainer.fast_dev_run and trainer.enable_checkpointing out of the experiment."
        )
    return run.last


def _detect(job: Job[ReviewSettings], checkpoint: Path, backbone: nn.Module | None, catalog: Catalog) -> Results:
    settings = job.settings
    detector = load_detector(checkpoint, RunsModel({"model": {}, "trainer": settings.trainer.plain}), backbone)
    return detect_in_catalog(detector, catalog, tile=settings.tile, tile_overlap=settings.tile_overlap)
