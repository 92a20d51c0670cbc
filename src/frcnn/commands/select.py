"""frcnn select"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from frcnn import shell, terminal
from frcnn.config.dotted import listed
from frcnn.config.job import Job
from frcnn.config.settings import SelectSettings
from frcnn.errors import UserError

if TYPE_CHECKING:
    from PIL import Image
    from torch import nn

    from frcnn.inference.prediction import Prediction
    from frcnn.selection.labelled import Labelled
    from frcnn.selection.pool import Candidate

HELP = """
Choose the images to label next: those that best cover a folder, without near copies of each other or of labelled ones.
Writes copies of them, selected.jsonl and contact-sheet.html. Once it is labelled, `out` is a dataset to train on.

Examples:
  frcnn select source=photos count=30 out=round1
  frcnn select source=photos count=30 ckpt_path=best labels=yolo out=round2
  frcnn select source=clip.mp4 count=10 'exclude=[round1,my/data]'

Keys:
  source          an image, a video, a folder tree, a glob, an address, a list [a,b] of these, or a camera's index
  count           how many to choose (30)
  out             the folder to write (default: a new one, runs/select)
  ckpt_path       best, last or a file: pass over the images that it has seen; runs_dir and run_dir say where to look
  labels          yolo, coco, voc, labelstudio or labelme: write that model's boxes as drafts to correct
  exclude         datasets or folders of images to pass over as well
  overwrite       true lets it replace an earlier choice in out, unless that has been labelled or changed
  every_n_frames  of a video, look at every Nth frame (default: two a second, and more of a short one)
  model.vit.name, model.vit.file   the transformer that describes the images (facebook/dinov2-small)
  cache.dir, cache.max_gb          where the descriptions are kept for later rounds, as in training
  threshold, agnostic_nms, tile, size, proposals, model.*   for the drafts, as in `frcnn predict`
  retries, trainer.accelerator     as in `frcnn predict`
"""


class Selection(NamedTuple):
    """What `frcnn.select` returns."""

    folder: Path
    selected: list[dict[str, Any]]  # the lines of selected.jsonl, in the order of choosing
    passed_over: dict[str, int]  # how many were "labelled", "copies" of the chosen, or "unreadable"


def run(job: Job[SelectSettings], backbone: "nn.Module | None" = None) -> Selection:
    from frcnn.inference.loading import load_detector
    from frcnn.inference.outputs import earlier_outputs
    from frcnn.inference.sources import find_sources
    from frcnn.runs.description import announced_checkpoint
    from frcnn.runs.outputs import output_folder
    from frcnn.selection.choosing import choose_images
    from frcnn.selection.labelled import find_labelled
    from frcnn.selection.pool import Pool
    from frcnn.selection.round_folder import SHEET, RoundFolder

    settings = job.settings
    _check_keys(job)
    out = output_folder(settings, "select")
    sources = find_sources(listed(settings.source), leave_out=earlier_outputs)
    file = announced_checkpoint(settings, job.run_keys) if settings.ckpt_path else None
    labelled = find_labelled(file, listed(settings.exclude))
    inputs = (file, *(source.place for source in sources), *map(Path, labelled.files))
    out.guard.add_inputs([place for place in inputs if isinstance(place, Path)])
    detector = load_detector(file, settings, backbone) if file and settings.labels else None
    options = detector and detector.check_options(
        threshold=settings.threshold, tile=settings.tile, tile_overlap=settings.tile_overlap
    )
    folder = RoundFolder(out, sources, settings.labels, detector)

    def with_drafts() -> Iterator[tuple["Candidate", "Image.Image", "Prediction | None"]]:
        pixel_range = detector.card.pixel_range if detector else chosen.pixel_range
        for candidate, image in pool.read_again(chosen.lines, pixel_range):
            yield candidate, image, detector.predict_batch([image], options)[0] if detector and options else None

    with TemporaryDirectory() as scratch:
        pool = Pool(sources, settings, Path(scratch))
        chosen = choose_images(pool, labelled, settings)
        lines = folder.write(chosen.lines, with_drafts(), chosen.about)

    drafts = f", with {terminal.plural(sum(line['drafts'] or 0 for line in lines), 'drafted box')}" if detector else ""
    terminal.say(f"Wrote {terminal.plural(len(lines), 'image')} to {shell.short_path(folder.path)}{drafts}.")
    terminal.say(f"Contact sheet: {shell.short_path(out.path / SHEET)}, beside selected.jsonl")
    task = "correct the drafts" if detector else "label them in any tool"
    train = _next_training(labelled, out.path, file)
    terminal.say(f"Next: {task}, save or export the labels into {shell.short_path(out.path)}, and run\n  {train}")
    return Selection(out.path, lines, chosen.passed_over)


def _check_keys(job: Job[SelectSettings]) -> None:
    settings = job.settings
    if settings.source is None:
        raise UserError("no source is given.\nAdd source=PATH for a folder of images, or for a video.")
    if settings.ckpt_path is None and (settings.labels or settings.run_dir):
        key = "labels" if settings.labels else "run_dir"
        raise UserError(f"{key} needs a model.\nAdd ckpt_path=best, or leave {key} out for the first round.")
    if settings.labels is None and "threshold" in job.given:
        raise UserError("threshold is for draft labels.\nAdd ckpt_path=best labels=yolo, or leave it out.")


def _next_training(labelled: "Labelled", out: Path, weights: Path | None) -> str:
    if not labelled.roots:
        return shell.command("train", **{"data.root": out})
    return shell.command("train", **{"data.root": [*labelled.roots, out]}, **labelled.data_keys, weights=weights)
