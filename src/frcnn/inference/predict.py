"""The work of `frcnn predict`."""

import functools
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from frcnn import shell, terminal
from frcnn.config.job import Job
from frcnn.config.settings import PredictSettings
from frcnn.errors import UserError
from frcnn.evaluation.thresholds import by_label
from frcnn.inference.loading import load_detector
from frcnn.inference.outputs import Outputs, earlier_outputs
from frcnn.inference.prediction import Prediction
from frcnn.inference.sources import find_sources
from frcnn.inference.streaming import Shot, Stream
from frcnn.inference.threads import write_behind
from frcnn.runs.description import announced_checkpoint
from frcnn.runs.outputs import output_folder
from frcnn.terminal import Bar


def predict(job: Job[PredictSettings]) -> None:
    settings = job.settings
    if settings.source is None:
        raise UserError(
            "no source is given.\nAdd source=PATH for an image, a video or a folder, or source=0 for a camera."
        )
    out = output_folder(settings, "predict")
    patterns = settings.source if isinstance(settings.source, list) else [settings.source]
    sources = find_sources(patterns, leave_out=earlier_outputs)
    file = announced_checkpoint(settings, job.run_keys)
    out.guard.add_inputs([file, *(source.place for source in sources if isinstance(source.place, Path))])
    detector = load_detector(file, settings)
    threshold = detector.card.chosen_threshold(settings.threshold)
    outputs = Outputs(out, sources, detector.card, draw=settings.draw, labels=settings.labels)
    terminal.say(f"Detecting with {shell.short_path(file)} at threshold {shell.literal(threshold)}.")
    if any(0 < each < detector.card.score_floor for each in by_label(threshold, detector.classes)):
        terminal.warn(f"this model gives no scores below {detector.card.score_floor}; model.score_floor changes that.")

    if settings.batch_size:
        detector.batch_size = settings.batch_size
    detect = functools.partial[Any](
        detector, threshold=threshold, classes=settings.classes, tile=settings.tile, tile_overlap=settings.tile_overlap
    )
    stream = Stream(
        sources,
        detect,
        batch_size=detector.batch_size,
        every_n_frames=settings.every_n_frames,
        retries=settings.retries,
        track=settings.track,
        pixel_range=detector.card.pixel_range,
    )
    try:
        with closing(_with_progress(stream)) as results:
            write_behind(outputs.write, results, depth=detector.batch_size + 1)
    except (KeyboardInterrupt, SystemExit):  # which is how a live source is stopped
        terminal.say(outputs.summary())
        raise
    terminal.say(outputs.summary())
    if settings.labels and outputs.pictures:
        check = shell.command("check", **{"data.root": out.path / settings.labels})
        terminal.say(f"Once the labels are corrected, check them with: {check}")
    stream.check_complete()


def _with_progress(stream: Stream) -> Generator[tuple[Shot, Prediction], None, None]:
    with Bar("Detecting", total=stream.total) as bar, closing(stream.results()) as results:
        for result in results:
            yield result
            bar.total = stream.total
            bar.advance()
