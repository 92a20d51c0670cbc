"""Joining rounds of labelling into one dataset. A later round changes an image's labels, but never its side.

So a model of the first rounds and one of all can be scored on the same images. Shapes: I images of all rounds.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.findings import Findings, Kind
from frcnn.datasets.holdout import LARGEST_SCENE
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.tree import stem_of
from frcnn.datasets.scenes import Scenes, connect


class Side(IntEnum):
    """An image that was on several sides keeps the highest."""

    LEFT_OUT = 0
    TRAIN = 1
    HELD_OUT = 2  # validation that we chose
    VAL = 3  # validation that the user chose
    TEST = 4

    @property
    def split(self) -> str:
        return "val" if self is Side.HELD_OUT else self.name.lower()


Round = Mapping[Side, Catalog]  # as it would be split alone


def join_rounds(rounds: Sequence[Round], drafts: Collection[str], inspector: Inspector, findings: Findings) -> Round:
    """All rounds as one, of which a side may be empty. The catalogs have the same classes.

    `drafts` are the images with a model's unchecked boxes. In a later round they replace no labels, and are not scored.
    """
    rounds = [each for each in rounds if each]  # naming a split elsewhere may leave nothing of one
    parts = [(side, catalog) for each in _with_distinct_ids(rounds) for side, catalog in each.items()]
    wholes = [join(list(each.values())) for each in rounds]
    files = [file for whole in wholes for file in whole.files()]
    names = [stem_of(name) for whole in wholes for name in whole.names()]  # a clip may go on in the next round
    numbers = np.repeat(np.arange(len(rounds)), list(map(len, wholes)))
    sides = np.concatenate([np.full(len(catalog), side) for side, catalog in parts])
    thumbnails = inspector.thumbnails(files)
    is_draft = np.array([file in drafts for file in files], bool)

    for number in range(1, len(rounds)):  # no step looks at a later round
        is_new = numbers == number
        if (sides[numbers < number] > Side.TRAIN).any():
            sides[is_new & is_draft & (sides == Side.HELD_OUT)] = Side.TRAIN
        rows = np.flatnonzero((numbers <= number) & (sides != Side.LEFT_OUT))
        sides[rows], is_copy = _replace_copies(
            [files[row] for row in rows], sides[rows], is_new[rows], is_draft[rows], inspector, findings
        )
        is_new[rows[is_copy]] = False  # it stands for the earlier image now
        rows = rows[sides[rows] != Side.LEFT_OUT]
        if is_new[rows].any() and not is_new[rows].all():
            scenes = Scenes([names[row] for row in rows], thumbnails[rows])
            sides[rows] = _follow_scenes(
                [files[row] for row in rows], sides[rows], is_new[rows], is_draft[rows], scenes, findings
            )

    by_part = np.split(sides, np.cumsum([len(catalog) for _, catalog in parts])[:-1])

    def members(side: Side) -> Catalog:
        chosen = [catalog.select(np.flatnonzero(own == side)) for (_, catalog), own in zip(parts, by_part, strict=True)]
        return join([each for each in chosen if len(each)] or chosen[:1])

    return {side: members(side) for side in sorted({side for side, _ in parts})}


def by_split(sides: Round) -> dict[str, Catalog]:
    splits = defaultdict(list)
    for side, catalog in sides.items():
        splits[side.split].append(catalog)
    return {split: join(catalogs) for split, catalogs in splits.items()}


def _replace_copies(
    files: Sequence[str],
    sides: np.ndarray,
    is_new: np.ndarray,
    is_draft: np.ndarray,
    inspector: Inspector,
    findings: Findings,
) -> tuple[np.ndarray, np.ndarray]:
    """The sides once each new copy has taken the place of the earlier image, and which images are such copies."""
    groups = connect(np.arange(len(files)), np.array(inspector.same_images(files), int).reshape(-1, 2))
    earlier = np.zeros(len(files), int)
    np.maximum.at(earlier, groups[~is_new], sides[~is_new])
    is_copy = is_new & (earlier[groups] != Side.LEFT_OUT)
    is_dropped = is_copy & is_draft
    for row in np.flatnonzero(is_dropped).tolist():
        findings.add(Kind.NEEDLESS_DRAFT, files[row])
    copies = {groups[row]: files[row] for row in np.flatnonzero(is_copy & ~is_draft).tolist()}
    is_replaced = ~is_new & np.isin(groups, list(copies))
    for row in np.flatnonzero(is_replaced).tolist():
        findings.add(Kind.RELABELLED_IMAGE, copies[groups[row]], f"replaces {files[row]} in {Side(sides[row]).split}")
    return np.select([is_replaced | is_dropped, is_copy], [Side.LEFT_OUT, earlier[groups]], sides), is_copy


def _follow_scenes(
    files: Sequence[str],
    sides: np.ndarray,
    is_new: np.ndarray,
    is_draft: np.ndarray,
    scenes: Scenes,
    findings: Findings,
) -> np.ndarray:
    """The sides once the new images have joined the earlier ones whose scene they show.

    A split that the user chose gets no more images, and no drafts are scored: those that would leak are left out.
    """
    leaders = _earlier_of_scene(sides, is_new, scenes)
    followed = sides.copy()
    for row in np.flatnonzero(is_new & (leaders >= 0) & (sides <= Side.HELD_OUT)).tolist():
        side = Side(sides[leaders[row]])
        detail = f"like {files[leaders[row]]} in {side.split}"
        followed[row] = side if side <= (Side.TRAIN if is_draft[row] else Side.HELD_OUT) else Side.LEFT_OUT
        if followed[row] == Side.LEFT_OUT:
            findings.add(Kind.WITHHELD_IMAGE, files[row], detail)
        elif side != sides[row]:
            findings.add(Kind.EARLIER_SCENE, files[row], detail)
    return followed


def _earlier_of_scene(sides: np.ndarray, is_new: np.ndarray, scenes: Scenes) -> np.ndarray:
    """(I,) for each new image, an earlier one of its scene that decides its side; -1 if there is none."""
    is_train = ~is_new & (sides == Side.TRAIN)
    is_scored = ~is_new & ~is_train
    is_clean = is_scored & (scenes.most_alike(is_train) < 0)
    endangered, largest = scenes.most_alike(is_clean), LARGEST_SCENE * len(sides)
    whole, clips = scenes.groups(), scenes.clips(largest)
    stretches = scenes.cut(whole, np.ones(len(sides)), np.full(len(sides), largest))

    leaders = _member(clips, is_train)  # a clip on both sides gives validation no more images than it must
    for found in (  # the last that finds one decides
        # In a scene that lies on both sides, as a fixed camera's does, only the most similar image counts.
        scenes.most_alike(is_train | is_clean | (is_scored & (sides == Side.HELD_OUT))),
        _member_if_on_one_side(stretches, ~is_new, sides),  # a chain of clips may lie on both sides
        _member_if_on_one_side(whole, ~is_new, sides),
        endangered,
        _member_if_on_one_side(clips, ~is_new, sides),  # two clips may look alike, as two matches on one pitch do
        np.where(sides[endangered] > Side.HELD_OUT, endangered, -1),
    ):
        leaders = np.where(found >= 0, found, leaders)
    return leaders


def _member(groups: np.ndarray, among: np.ndarray) -> np.ndarray:
    """(I,) for each image, one of its group that the mask marks; -1 if there is none."""
    members = np.full(len(groups), -1)
    members[groups[among]] = np.flatnonzero(among)
    return members[groups]


def _member_if_on_one_side(groups: np.ndarray, among: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """As `_member`, but -1 also if the marked ones lie on several sides, or the group is too large for one."""
    members = _member(groups, among)
    is_mixed = np.isin(groups, groups[among & (sides != sides[members])])
    is_small = np.bincount(groups)[groups] <= LARGEST_SCENE * len(groups)
    return np.where(is_small & ~is_mixed, members, -1)


def _with_distinct_ids(rounds: Sequence[Round]) -> list[Round]:
    """A round whose image ids are taken is numbered on from the highest. So the earlier rounds keep theirs."""
    distinct: list[Round] = []
    taken: set[str] = set()
    for each in rounds:
        parts = dict(each)
        if not taken.isdisjoint(str(name) for catalog in parts.values() for name in catalog.image_ids.tolist()):
            start = 1 + max((int(name) for name in taken if name.isdecimal() and len(name) < 19), default=0)
            for side, catalog in each.items():
                parts[side] = replace(catalog, image_ids=np.arange(start, start + len(catalog)))
                start += len(catalog)
        taken.update(str(name) for catalog in parts.values() for name in catalog.image_ids.tolist())
        distinct.append(parts)
    return distinct
