"""What is labelled already: all that a checkpoint has seen, the datasets in `exclude`, and earlier rounds."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, listed
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.formats.table import format_of
from frcnn.datasets.images import is_image_name
from frcnn.datasets.inspection import unpack_keys
from frcnn.datasets.layout.splits import SPLITS
from frcnn.datasets.layout.tree import walk
from frcnn.datasets.reading import READING_KEYS
from frcnn.errors import UserError, first_line
from frcnn.runs.checkpoint import NOT_EXPORTED, RunState, outline_state, peek_state
from frcnn.runs.finding import current_config

SELECTED = "selected.jsonl"
_KEPT_KEYS = ("format", "classes", "val_fraction", "holdout", "unlabelled", "skip_bad_images", *READING_KEYS)


@dataclass
class Labelled:
    files: dict[str, None] = field(default_factory=dict)  # in order, each once
    image_keys: set[int] = field(default_factory=set)  # by which a checkpoint knows its images, even if they are gone
    checksums: set[str] = field(default_factory=set)  # of all that earlier rounds chose, even if it was deleted there
    roots: list[Path] = field(default_factory=list)  # the checkpoint's rounds, if its data is no more than those
    data_keys: Config = field(default_factory=dict)  # that its run needed to read and split those
    _records: set[Path] = field(default_factory=set)  # each selected.jsonl is read once

    def add_checkpoint(self, file: Path) -> None:
        """Its data, and that of the runs whose weights it started from."""
        states = list(_lineage(file))
        for state in states:
            self.image_keys.update(unpack_keys(state.trained_on or ""), unpack_keys(state.validated_on or ""))
        datasets = [current_config(state)["data"] for state in states if _names_data(state)]
        if not datasets:
            terminal.warn(f"{shell.short_path(file)} does not say where its data is. Name that in exclude=FOLDER.")
        elif not any(datasets[0].get(split) for split in SPLITS):
            self.roots = [*map(Path, listed(datasets[0]["root"]))]
            self.data_keys = _changed_keys(datasets[0])
        read: set[str] = set()
        for data in datasets:
            if read and _places(data) <= read:
                continue
            read |= _places(data)
            try:
                self._add_dataset(data)
            except UserError as error:
                terminal.warn(
                    f"the data behind {shell.short_path(file)} cannot be read: {first_line(error)}\n"
                    "Only exact copies of its images are passed over. For near copies too, name it in exclude=FOLDER."
                )

    def add_excluded(self, place: Path) -> None:
        """A dataset's folder or label file. Of a folder without labels that can be read, every image."""
        if not place.exists():
            raise UserError(f"exclude: {place.absolute()} does not exist.\nGive a dataset's folder, or one of images.")
        if place.is_file():
            if is_image_name(place.name):
                self.files[str(place)] = None
            elif place.name == SELECTED:
                self._add_round(place)
            elif format_of(place) or place.suffix == ".txt":
                self._add_dataset({"train": str(place.absolute())})
            else:
                raise UserError(f"exclude: {place} holds no labels.\nGive a dataset's folder, or one of images.")
            return
        try:
            self._add_dataset({"root": str(place.absolute()), "skip_bad_images": True})
        except UserError as error:
            files = [str(folder / name) for folder, names in walk(place).images.items() for name in names]
            if not files and not (place / SELECTED).is_file():
                raise UserError(f"exclude: {place} holds no images.\n{error}") from None
            terminal.say(f"No labels can be read in {place}, so all of its images are excluded.")
            self.files |= dict.fromkeys(files)

    def _add_dataset(self, data: Config) -> None:
        for place in map(Path, _places(data)):
            self._add_round(place / SELECTED)
            self._add_round(place.parent / SELECTED)  # above the drafts' own folder
        catalogs = list(open_dataset(data, as_trained=True).splits.values())
        with suppress(UserError):  # most have none
            catalogs += open_dataset(data, splits=("test",)).splits.values()
        self.files |= dict.fromkeys(file for catalog in catalogs for file in catalog.files())

    def _add_round(self, record: Path) -> None:
        """With the images that were left without labels, which have been looked at all the same."""
        if record in self._records or not record.is_file():
            return
        self._records.add(record)
        damaged = []
        for number, line in enumerate(record.read_bytes().splitlines(), 1):
            try:
                entry = json.loads(line)
                self.checksums.add(entry["checksum"])
                if (file := record.parent.absolute() / entry["file"]).is_file():
                    self.files[str(file)] = None
            except (ValueError, LookupError, TypeError):
                damaged += [f"line {number}"] * bool(line.strip())
        if damaged:
            terminal.warn(
                f"{shell.short_path(record)} cannot be read in {terminal.first_few(damaged, 3)}.\n"
                "The images that were listed there may be chosen again, unless they have labels."
            )


def find_labelled(checkpoint: Path | None, excluded: Sequence[str]) -> Labelled:
    labelled = Labelled()
    if checkpoint is not None:
        labelled.add_checkpoint(checkpoint)
    for place in excluded:
        labelled.add_excluded(Path(place))
    return labelled


def _lineage(file: Path) -> Iterator[RunState]:
    visited = set()
    while file.is_file() and file not in visited and (state := peek_state(file) or outline_state(file)):
        yield state
        visited.add(file)
        file = Path(current_config(state).get("weights") or "")


def _names_data(state: RunState) -> bool:
    """An export has no paths, and an imported model was not trained by us."""
    return bool(state.data_fingerprint) and NOT_EXPORTED not in _places(state.config["data"])


def _changed_keys(data: Config) -> Config:
    defaults = composed("train")[0]["data"]
    return {f"data.{key}": data[key] for key in _KEPT_KEYS if data.get(key, defaults[key]) != defaults[key]}


def _places(data: Config) -> set[str]:
    return {place for key in ("root", *SPLITS) for place in listed(data.get(key))}
