"""Everything that can be wrong with a dataset, and how we say it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from frcnn.terminal import plural

ERROR, WARNING, NOTE = LEVELS = ("error", "warning", "note")


class Kind(Enum):
    """Level, headline, and what was done or is to do. An error stops training."""

    MISSING_IMAGE = ERROR, "Missing images", "Restore them, or name their folder with data.images=FOLDER."
    AMBIGUOUS_IMAGE = ERROR, "Ambiguous image names", "Rename the files, or name one folder with data.images=FOLDER."
    UNREADABLE_IMAGE = ERROR, "Truncated or unreadable images", "Copy or export them again."
    UNREADABLE_LABELS = ERROR, "Labels that cannot be read", "Correct them, or export them again."
    SIZE_MISMATCH = (
        ERROR,
        "Size mismatch between image and labels",
        "If the images were resized after labelling, use data.size_mismatch=scale; "
        "if only the recorded size is wrong, data.size_mismatch=keep.",
    )
    SWAPPED_SIZE = (
        ERROR,
        "Width and height are swapped between image and labels",
        "These images were probably turned after labelling, or lost their EXIF orientation. "
        "Turn them back, or restore the originals.",
    )
    WRONG_BOX_FORMAT = ERROR, "Boxes that look normalised or in the wrong corner format", ""
    UNUSABLE_SPLIT = ERROR, "Splits that cannot be used", ""

    OPEN_CONVENTION = WARNING, "Labels that can be read in two ways", ""
    GUESSED_ENCODING = WARNING, "Text that is not Unicode", "If these names are garbled, give the right data.encoding."
    EMPTY_BOX = WARNING, "Degenerate boxes (empty, or a side of 1 px or less)", "They are dropped."
    INVERTED_BOX = WARNING, "Inverted boxes (negative width or height)", "They are dropped."
    NON_FINITE_BOX = WARNING, "Boxes with missing or non-finite coordinates", "They are dropped."
    NORMALISED_BOX = WARNING, "Boxes that look normalised (0 to 1) where pixels belong", "They are dropped."
    OUTSIDE_BOX = WARNING, "Out-of-frame boxes with nothing inside the image", "They are dropped."
    CLIPPED_BOX = WARNING, "Out-of-frame boxes", "They are clipped to the image."
    DUPLICATE_BOX = WARNING, "Duplicate boxes", "Each counts once, unless data.duplicate_boxes=keep."
    ROTATED_BOX = WARNING, "Rotated boxes", "The upright box around each is used."
    SHAPE_WITHOUT_AREA = WARNING, "Points, lines and other labels that have no box", "They are left out."
    UNUSED_IMAGE = WARNING, "Images that the labels leave unfinished", "They are left out."
    REPEATED_IMAGE = WARNING, "Images that a label file lists more than once", "Each is used once, with all its boxes."
    MERGED_CLASSES = WARNING, "Class ids that share a name", "They are one class. To keep them apart, rename one."
    SEVERAL_ANNOTATIONS = WARNING, "Images annotated more than once", "Only one annotation of each is used."
    ORPHAN_ANNOTATION = WARNING, "Orphan annotations, for an image id that is not listed", "They are dropped."
    WRONG_RECORDED_SIZE = WARNING, "Size mismatch between image and labels", ""
    UNCERTAIN_ORIENTATION = (
        WARNING,
        "EXIF-rotated images whose labels may have been drawn unrotated, as others were",
        "Their size cannot tell, so they are read as upright. Look at them in the report of `frcnn check`; "
        "data.boxes_drawn_on=stored turns them too.",
    )
    UNLISTED_IMAGE = WARNING, "Labelled images that no split list names", "They are not used."
    STALE_LIST_ENTRY = WARNING, "Names in a split list that match no file", "They are left out."
    NO_LABEL_FILE = WARNING, "Images without a label file", "They count as showing no object."
    SKIPPED_IMAGE = (
        WARNING,
        "Unlabelled images",
        "They are left out. If they show no object, add data.unlabelled=background.",
    )
    SEVERAL_PAGES = (
        WARNING,
        "Images with several pages or frames",
        "Only the first page of each is read. If the labels belong to others, save each page as an image.",
    )
    SHARED_SCENE = (
        WARNING,
        "Leak between splits: images whose scene is also in train",
        "Scores on them will be too good. With 'data.train=[train,val]', whole scenes are held out instead.",
    )
    DUPLICATE_IMAGE = WARNING, "Duplicate images", ""
    CONFLICTING_LABELS = (
        WARNING,
        "Conflicting labels: the same image labelled twice, differently",
        "Both are used. Delete the wrong one, or move the right one to a later round of data.root.",
    )
    WITHHELD_IMAGE = (
        WARNING,
        "Images that show a scene of an earlier round's val or test",
        "They are left out, since training on them would make its scores too good.",
    )
    LEAK = WARNING, "Leak between splits: the same image in both", "Scores on these images will be too good."
    SIMILAR_CLASSES = WARNING, "Class names that differ only by case", ""
    CONFLICTING_NAMES = WARNING, "Files of class names that disagree", ""
    RARE_CLASS = WARNING, "Rare classes", "Label more of them, or merge or drop them with data.classes."
    ABSENT_CLASS = WARNING, "Classes absent from a split", "They cannot be learnt or scored there."
    POOR_FIT = WARNING, "Objects that do not fit the model's settings", ""

    RELABELLED_IMAGE = NOTE, "Images labelled twice", "The later round wins, and the image stays in its split."
    NEEDLESS_DRAFT = NOTE, "Uncorrected drafts for images of an earlier round", "The earlier labels are used."
    ORPHAN_DRAFT = NOTE, "Drafts whose image was deleted", "They are left out."
    EARLIER_SCENE = NOTE, "Images that show a scene of an earlier round", "They join its split."
    NOT_AN_OBJECT = NOTE, "Rows and shapes that are no object", "They are left out."
    UNROTATED_LABELS = NOTE, "Labels drawn without the image's EXIF rotation", "The boxes are turned with the image."
    UNLABELLED_IMAGE = NOTE, "Images that the labels do not mention", "They are not used."
    UNUSED_CLASS = NOTE, "Classes without any box", ""

    def __init__(self, level: str, headline: str, remedy: str) -> None:
        self.level, self.headline, self.remedy = level, headline, remedy

    @property
    def concerns_one_image(self) -> bool:
        """Whether leaving the image out gets past this error."""
        return self.level == ERROR and self not in (Kind.WRONG_BOX_FORMAT, Kind.UNUSABLE_SPLIT)


class Finding(NamedTuple):
    kind: Kind
    file: str  # empty if it concerns no one file
    detail: str = ""
    boxes: int = 0


class Group(NamedTuple):
    """The findings of one kind."""

    level: str
    title: str
    remedy: str
    findings: list[Finding]


@dataclass
class Findings:
    skipping: bool = False  # whether the user allows bad images to be left out
    items: list[Finding] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # decisions about the layout

    def add(self, kind: Kind, file: object, detail: str = "", *, boxes: int = 0) -> None:
        self.items.append(Finding(kind, str(file), detail, boxes))

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Forgets what is found meanwhile."""
        items, notices = len(self.items), len(self.notices)
        try:
            yield
        finally:
            del self.items[items:], self.notices[notices:]

    def level(self, kind: Kind) -> str:
        return WARNING if self.skipping and kind.concerns_one_image else kind.level

    def groups(self) -> Iterator[Group]:
        """The gravest first."""
        by_kind = defaultdict(list)
        for finding in dict.fromkeys(self.items):
            by_kind[finding.kind].append(finding)
        for kind in sorted((kind for kind in Kind if kind in by_kind), key=lambda kind: LEVELS.index(self.level(kind))):
            found, level = by_kind[kind], self.level(kind)
            boxes, files = sum(each.boxes for each in found), len({each.file for each in found})
            count = f"{plural(boxes, 'box')} in {plural(files, 'file')}" if boxes else f"{len(found):,}"
            remedy = kind.remedy if level == kind.level else "These images are skipped."
            yield Group(level, f"{kind.headline}: {count}", remedy, found)


def abridged(names: list[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
