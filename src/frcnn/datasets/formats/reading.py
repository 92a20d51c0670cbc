"""What a format's reader is given, and how it leaves a convention to be settled for the whole dataset."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from frcnn.datasets.findings import Findings
from frcnn.datasets.formats.names import ClassNames
from frcnn.datasets.formats.text import Decoder

Evidence = Counter[str]  # what a reader saw that bears on a convention; it is added up over a dataset's splits
DRAWN_UPRIGHT = "drawn upright"  # evidence that the tool applied the EXIF orientation, whatever size it recorded


class Conventions(NamedTuple):
    """The `data` keys that say what files leave open. None is `auto`."""

    box_format: str | None = None
    boxes_drawn_on: str | None = None
    class_field: str | None = None
    iscrowd: str | None = None
    voc_origin: int | None = None
    yolo_rows: str | None = None


class Verdict(NamedTuple):
    """The value that the evidence gives one of the conventions."""

    key: str
    value: object
    reason: str
    otherwise: object  # the value to offer to a user who knows better
    is_sure: bool = False  # then it is only a notice, not a warning


@dataclass(frozen=True, kw_only=True)
class Reading:
    file: Path  # that holds many images; or the place of `image_files`
    image_files: Sequence[str | None] = ()  # a label file for each image; None stands for an image without one
    part: str | None = None  # the split to take from a file that has several
    decoder: Decoder
    class_names: Callable[[Path], ClassNames]  # for the class numbers in a folder's files
    conventions: Conventions
    findings: Findings = field(default_factory=Findings)
    evidence: Evidence = field(default_factory=Counter)
