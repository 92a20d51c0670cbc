"""`frcnn check`: audit a dataset before training on it."""

from typing import TYPE_CHECKING, Any

from frcnn import shell, terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import lookup
from frcnn.config.job import Job
from frcnn.config.settings import CheckSettings, TrainSettings

if TYPE_CHECKING:
    from frcnn.data.object_sizes import Misfit
    from frcnn.datasets.dataset import Dataset

HELP = """Audit a dataset: decode every image, and list what is wrong with images, boxes, classes and splits.

  frcnn check data.root=my-export
  frcnn check data.root=my-export out=audit model=resnet50_fpn
  frcnn check data.root=my-export labels=yolo
  frcnn check data.train=train.json data.val=val.json data.images=photos

Writes report.html, check.json and SPLIT.coco.json (the labels as training reads them) to `out`, by default runs/check.
labels=coco, voc, yolo, labelstudio or labelme also writes the cleaned dataset in that format, with its images.
The exit status is 0 if training can go ahead, else 2. The dataset's own files are never changed.
Other files of yours in `out` are only replaced with overwrite=true.
"""


_FILES_SHOWN = 20


def run(job: Job[CheckSettings]) -> dict[str, Any]:
    """Returns the content of check.json."""
    from frcnn.datasets.dataset import audit_dataset
    from frcnn.datasets.findings import ERROR, WARNING, Kind
    from frcnn.datasets.formats.writers import LabelFolder
    from frcnn.reporting.audit import claim_audit, write_audit
    from frcnn.runs.outputs import output_folder
    from frcnn.training.derive import describe_tiles

    settings = job.settings
    out = output_folder(settings, "check")
    claim_audit(out, settings.data)
    copy = LabelFolder(out, settings.labels) if settings.labels else None
    dataset = audit_dataset(settings.data.plain)
    derived, misfits = _fit_model(settings, dataset)
    for misfit in misfits:
        dataset.findings.add(Kind.POOR_FIT, "", str(misfit))

    terminal.say(dataset.overview())
    for group in dataset.findings.groups():
        if group.level != ERROR:
            terminal.say(dataset.explain(group, _FILES_SHOWN), style="yellow" if group.level == WARNING else None)
    if derived is not None and derived.data.tile is not None:
        terminal.say(describe_tiles(derived, dataset.splits["train"]))
    summary = write_audit(dataset, out, derived)
    terminal.say(f"Report: {out.path / 'report.html'} (every finding is also in {out.path / 'check.json'})")
    if dataset.errors():
        raise dataset.refusal(_FILES_SHOWN)
    if copy is not None:
        terminal.say(copy.write(dataset))
    if "train" in dataset.splits:
        keys: dict[str, Any] = {group: job.choices[group] for group in ("data", "model") if group in job.typed}
        keys |= {key: lookup(settings.plain, key) for key in job.typed if key.startswith(("data.", "model."))}
        keys |= {key: value for misfit in misfits for key, value in misfit.remedy.items()}
        terminal.say(f"Training can go ahead:\n  {shell.command('train', **keys)}", style="green")
    return summary


def _fit_model(settings: CheckSettings, dataset: "Dataset") -> tuple[TrainSettings | None, list["Misfit"]]:
    """The settings that training would derive, and what does not fit them. A later remedy replaces an earlier one."""
    from frcnn.data.object_sizes import cap_misfits, size_misfits
    from frcnn.training.derive import derive_settings

    train = dataset.splits.get("train")
    if train is None or not train.class_counts().any():
        return None, []
    asked = TrainSettings(composed("train")[0] | settings.plain)
    derived = asked.updated(derive_settings(asked, train))
    caps = [each for split in dataset.splits.values() for each in cap_misfits(split, derived.model.max_detections)]
    caps.sort(key=lambda misfit: misfit.remedy["model.max_detections"])
    return derived, size_misfits(train, derived.model.plain, derived.data.tile) + caps
