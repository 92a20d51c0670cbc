"""From a pool and what is labelled to the chosen images, with what there is to say of them and of the others."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from frcnn import terminal
from frcnn.config.settings import SelectSettings
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.inspection import Inspector
from frcnn.errors import UserError
from frcnn.selection.coverage import choose
from frcnn.selection.descriptions import Describer, one_torch_thread
from frcnn.selection.labelled import Labelled
from frcnn.selection.pool import Candidate, Pool
from frcnn.terminal import plural

_FAULTS_SHOWN = 5


class Chosen(NamedTuple):
    lines: dict[Candidate, dict[str, Any]]  # for selected.jsonl, in the order of choosing
    passed_over: dict[str, int]
    about: dict[str, str]  # for the head of the contact sheet
    pixel_range: PixelRange | None


def choose_images(pool: Pool, labelled: Labelled, settings: SelectSettings) -> Chosen:
    inspector = Inspector(decode=False)
    inspector.inspect([*labelled.files, *pool.files()])
    describer, length = Describer(settings, inspector), pool.length()
    with terminal.Bar("Describing", total=length and length + len(labelled.files)) as bar:
        known, _ = describer.add(((file, Path(file)) for file in labelled.files), bar)
        candidates, image_faults = describer.add(pool.read(), bar)
    faults = [*image_faults.values(), *pool.faults.values()]
    if not candidates:
        raise UserError(f"nothing in the source can be read.{_listed(faults)}\nGive other images or videos.")
    if faults:
        terminal.warn(f"passed over {plural(len(faults), 'file')} that cannot be read:{_listed(faults)}")

    descriptions = describer.descriptions()
    checksums = descriptions.checksums[len(known) :]
    places = [str(candidate.source.place) for candidate in candidates]
    keys = inspector.keys(places).tolist()
    seen = labelled.checksums.union(descriptions.checksums[: len(known)])
    is_seen = [each in seen or (key and key in labelled.image_keys) for each, key in zip(checksums, keys, strict=True)]
    headers = map(inspector.headers.get, [*known, *places])
    areas = np.array([header.height * header.width if header else 0 for header in headers])
    with one_torch_thread():
        choice = choose(descriptions, np.array([True] * len(known) + is_seen, bool), areas, settings.count)

    passed_over = {
        "labelled": sum(map(bool, is_seen)) + choice.copies_of_labelled,
        "copies": choice.copies_of_chosen,
        "unreadable": len(faults),
    }
    if not choice.rows:
        raise UserError(
            f"all {len(candidates):,} images of the source are labelled already, or near copies of labelled ones.\n"
            "Give a source with new images."
        )
    about = {"Chose": f"{len(choice.rows):,} of {plural(len(candidates), 'image')}", "Passed over": _words(passed_over)}
    cached = f" Descriptions from the cache: {describer.reused:,}." if describer.reused else ""
    terminal.say(f"Chose {about['Chose']}.{cached}\nPassed over {about['Passed over']}.")
    if len(choice.rows) < settings.count:
        terminal.warn(f"count={settings.count}, but the source has no more images that are new and different.")
    rows = [row - len(known) for row in choice.rows]
    lines = {
        candidates[row]: _line(candidates[row], checksums[row], n) for row, n in zip(rows, choice.covers, strict=True)
    }
    return Chosen(lines, passed_over, about, describer.pixel_range)


def _line(candidate: Candidate, checksum: str, covers: int) -> dict[str, Any]:
    reason = f"the closest match for {plural(covers - 1, 'other image')}" if covers > 1 else "unlike the other images"
    place = {"source": str(candidate.source.place), "frame": candidate.frame, "time": candidate.time}
    return place | {"reason": f"coverage: {reason}", "checksum": checksum}


def _words(passed_over: dict[str, int]) -> str:
    labelled, copies, unreadable = passed_over.values()
    parts = [f"{copies:,} near {'copy' if copies == 1 else 'copies'} of the chosen"]
    if labelled:
        parts.append(f"{labelled:,} labelled already or near copies of those")
    if unreadable:
        parts.append(plural(unreadable, "unreadable file"))
    return "; ".join(parts)


def _listed(faults: list[str]) -> str:
    more = [f"and {len(faults) - _FAULTS_SHOWN:,} more"] * (len(faults) > _FAULTS_SHOWN)
    return "".join(f"\n  {fault}" for fault in faults[:_FAULTS_SHOWN] + more)
