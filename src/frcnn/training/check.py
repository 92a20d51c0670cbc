"""The work of `frcnn check`: what training would make of a dataset."""

import json
from typing import Any

from frcnn import shell, terminal
from frcnn.config.dotted import lookup
from frcnn.config.job import Job
from frcnn.config.settings import CheckSettings, Data, TrainSettings
from frcnn.data.object_sizes import cap_misfits, size_misfits
from frcnn.datasets.dataset import audit_dataset
from frcnn.datasets.findings import ERROR, Kind
from frcnn.datasets.formats.writers import LabelFolder
from frcnn.reporting.audit import write_audit
from frcnn.runs.migrations import with_added_keys
from frcnn.runs.outputs import output_folder
from frcnn.training.derive import derive_settings, describe_tiles

_FILES_SHOWN = 20


def check(job: Job[CheckSettings]) -> dict[str, Any]:
    """Returns the content of check.json."""
    settings = job.settings
    out = output_folder(settings, "check")
    report, summary = out.path / "report.html", out.path / "check.json"
    out.claim(report, summary, *(out.path / f"{split}.coco.json" for split in _certain_splits(settings.data)))
    conversion = LabelFolder(out, settings.labels) if settings.labels else None
    dataset, derived = audit_dataset(settings.data.plain), None
    remedies: dict[str, Any] = {}
    train = dataset.splits.get("train")
    if train is not None and train.class_counts().any():
        as_trained = TrainSettings(with_added_keys(settings.plain) | {"weights": None, "trainer": {"max_epochs": None}})
        derived = as_trained.updated(derive_settings(as_trained, train))
        caps = [each for split in dataset.splits.values() for each in cap_misfits(split, derived.model.max_detections)]
        caps.sort(key=lambda misfit: misfit.remedy["model.max_detections"])  # the highest remedy stands
        for misfit in size_misfits(train, derived.model.plain, derived.data.tile) + caps:
            dataset.findings.add(Kind.POOR_FIT, "", str(misfit))
            remedies |= misfit.remedy

    terminal.say(dataset.overview())
    for group in dataset.findings.groups():
        if group.level != ERROR:
            terminal.say(dataset.explain(group, _FILES_SHOWN), style="yellow" if group.level == "warning" else None)
    if train is not None and derived is not None and derived.data.tile is not None:
        terminal.say(describe_tiles(derived, train))
    write_audit(dataset, out, derived)
    terminal.say(f"Report: {report} (every finding is also in {summary})")
    if dataset.errors():
        raise dataset.refusal(_FILES_SHOWN)
    if conversion is not None:
        terminal.say(conversion.write(dataset))
    if train is not None:
        keys = {key: lookup(settings.plain, key) for key in job.typed if key.startswith(("data.", "model."))}
        groups = {group: job.choices[group] for group in ("data", "model") if group in job.typed}
        terminal.say(f"Training can go ahead:\n  {shell.command('train', **groups, **keys | remedies)}", style="green")
    return json.loads(summary.read_bytes())


def _certain_splits(data: Data) -> list[str]:
    """Those that the dataset will have, as far as can be told before reading it."""
    named = [split for split in ("train", "val", "test") if data.plain[split] is not None]
    return [*named, "train", "val"] if data.root or data.train or not named else named
