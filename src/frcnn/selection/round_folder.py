"""What `frcnn select` writes: the chosen images with any draft labels, selected.jsonl and a contact sheet.

The sheet is a page, not an image, so that neither training nor a labelling tool takes it for one of the chosen.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from frcnn import shell, terminal
from frcnn.errors import UserError
from frcnn.files import starts_with
from frcnn.inference.detector import Detector
from frcnn.inference.labelling import LabelWriter
from frcnn.inference.prediction import Prediction, drawn_on
from frcnn.inference.sources import Source
from frcnn.reporting import pages
from frcnn.runs.outputs import OutputFolder
from frcnn.selection.labelled import SELECTED
from frcnn.selection.pool import Candidate

SHEET = "contact-sheet.html"
_MOST_SHOWN, _SHOWN_SIZE = 1000, (360, 270)  # of the images on the sheet

Line = dict[str, Any]


class RoundFolder:
    def __init__(
        self, out: OutputFolder, sources: Sequence[Source], labels: str | None, detector: Detector | None
    ) -> None:
        """Refuses now if `out` is in use."""
        self._out, self._task = out, "Drafting" if detector else "Copying"
        self._earlier_round()
        out.claim(out.path / SELECTED, out.path / SHEET)
        self._writer = LabelWriter(out, sources, labels, detector.card if detector else None)
        self.path = self._writer.path  # of the images, or of the dataset of drafts

    def write(
        self,
        lines: Mapping[Candidate, Line],
        images: Iterable[tuple[Candidate, Image.Image, Prediction | None]],
        about: Mapping[str, str],
    ) -> list[Line]:
        """`lines` are in the order of choosing, and `images` in any. Returns the lines, each with its copy's name."""
        for file in self._earlier_round():  # asked again, since choosing takes a while
            self._out.remove(file)
        copies, shown = {}, dict.fromkeys(list(lines)[:_MOST_SHOWN], "")
        with terminal.Bar(self._task, total=len(lines)) as bar:
            for candidate, image, found in images:
                # Frames that were chosen to differ do not look like one clip. By this word the hold-out knows them.
                file, drafts = self._writer.add(candidate.source, candidate.frame, image, found, word="frame_")
                copies[candidate] = {"file": file.relative_to(self._out.path).as_posix(), "drafts": drafts}
                if candidate in shown:
                    shown[candidate] = _thumbnail(image, None if drafts is None else found)
                bar.advance()
        self._writer.write()
        written = [line | copies[candidate] for candidate, line in lines.items()]
        self._out.write(self._out.path / SELECTED, "".join(json.dumps(line) + "\n" for line in written).encode())
        pages.write_page(
            self._out.path / SHEET,
            "select.html",
            write=self._out.write,
            title=f"{terminal.plural(len(written), 'image')} to label",
            about=about,
            shown=list(zip(written, shown.values(), strict=False)),
            count=len(written),
        )
        return written

    def _earlier_round(self) -> list[Path]:
        """Its files, if it may be replaced. Once anything in it is the user's, not even overwrite=true allows that."""
        out = self._out
        if not starts_with(out.path / SELECTED, b'{"source"'):
            return []
        files = sorted(file for file in out.path.rglob("[!.]*") if not file.is_dir())
        if own := [shell.short_path(file) for file in files if not out.wrote(file)]:
            raise UserError(
                f"{shell.short_path(out.path)} is a round that has been worked on: {terminal.first_few(own, 3)}.\n"
                "It is never replaced. Choose another out."
            )
        for file in files:
            out.guard.check(file, lambda _: False, why="it is of an earlier round, which may be corrected by hand")
        return files


def _thumbnail(image: Image.Image, found: Prediction | None) -> str:
    small = image.copy()
    small.thumbnail(_SHOWN_SIZE)
    if found is not None:
        small = drawn_on(small, replace(found, boxes=found.boxes * (max(small.size) / max(image.size))))
    return pages.picture_uri(small)
