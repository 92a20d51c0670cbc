"""Which images show one scene: copies, and frames of one video. Their thumbnails and their names tell.

The arithmetic is on whole numbers, so that every machine finds the same scenes. Shapes: I images, L links.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from frcnn.datasets.vocabulary import caseless, is_dataset_part

_SIDE = 8  # of the thumbnails that are compared
_UNIT = 2000  # the length of an image's vector; the products of two stay exact in float32
_PANNED = 0.8  # the correlation of details
_MAYBE, _SAME_SCENE, _COPY = 0.5 * _UNIT**2, 0.9 * _UNIT**2, 0.98 * _UNIT**2  # correlations
_LEAF, _ROUNDS = 512, 8  # images that are compared with each other, and how often they are dealt anew
_SHOT_RANK, _CLIP_RANK, _USUAL_RANK, _CUT_RANK = 0.2, 0.35, 0.4, 0.5  # as `_Neighbours.ranks`
_RANK_SPREAD = 0.29  # the standard deviation of unrelated images' ranks
_ROBOFLOW_SUFFIX = re.compile(r"(_[a-z]{3,4})?\.rf\.[0-9a-z]{20,}$")  # its augmented copies differ only here
_VIDEO_WORD = re.compile(r"(?<![a-z])(clip|vid|video|frame|seq|sequence|scene|mp4|mov|avi|mkv)s?(?![a-z])")


class _Neighbours(NamedTuple):
    """The images that follow each other by name."""

    links: np.ndarray  # (L, 2)
    ranks: np.ndarray  # (L,) the share of random pairs that look more alike: 0.5 on average for unrelated images
    heights: np.ndarray  # (L,) the words from the first that differs to the end: 1 for a frame's number
    are_alike: np.ndarray  # (L,) the names that start as these two do look like one clip
    are_named: np.ndarray  # (L,) the names alone say so
    may_be_alike: np.ndarray  # (L,) they nearly do, and such names usually do: few pairs leave room for chance


class Scenes:
    def __init__(self, names: Sequence[str], thumbnails: np.ndarray) -> None:
        """`names` are paths without extensions. `thumbnails` are (I, 16, 16, 3), and black for a missing image."""
        words = [_words(name) for name in names]
        self.order = np.array(sorted(range(len(names)), key=lambda index: (words[index], names[index])), dtype=int)
        cells = thumbnails.reshape(len(names), _SIDE, 16 // _SIDE, _SIDE, 16 // _SIDE, 3)
        pixels = cells.sum(axis=(2, 4), dtype=np.int16).reshape(len(names), -1)
        self._vectors, self._details = _vectors(pixels), _details(thumbnails)
        self._neighbours = _neighbours(names, words, pixels, self.order)
        self._alike = self._link_alike()

    def groups(self) -> np.ndarray:
        """(I,) a number for each image, which its scene shares."""
        return connect(self._singles(), np.concatenate([self._clip_links(), self._alike]))

    def clips(self, largest: float) -> np.ndarray:
        """(I,) a number for each image, which its clip of at most `largest` images shares.

        A few frames from all over a clip may look unrelated, so here they get the benefit of the doubt.
        """
        near, clips = self._neighbours, self._singles()
        namesakes = near.links[(near.heights == 0) & ~near.are_named]  # as each video's frame_000000 in an export
        is_telling = ~np.isin(near.links, namesakes).any(axis=1)
        for is_kept in (np.zeros_like(is_telling), near.are_named, near.are_named | near.may_be_alike):
            wider = connect(self._singles(), near.links[near.are_alike | (is_kept & is_telling)])
            clips = np.where(np.bincount(wider)[wider] <= largest, wider, clips)
        return clips

    def cut(self, groups: np.ndarray, longest: np.ndarray, largest_scene: np.ndarray) -> np.ndarray:
        """The groups in stretches of at most `longest` (I,) images, parted where the images differ most.

        A named clip of up to `largest_scene` images stays whole; or else a film's shot, or a chain of similar images.
        """
        near, stretches = self._neighbours, groups.copy()
        is_cut = np.bincount(groups)[groups] > longest
        is_open = is_cut.copy()
        shots = near.links[near.are_alike & (near.ranks <= _SHOT_RANK)]
        for links in (self._clip_links(), shots, self._alike):
            parts = connect(self._singles(), links[is_open[links].all(axis=1)])
            sizes = np.bincount(parts)[parts]
            stretches[is_open] = np.where(sizes <= largest_scene, parts, self._singles())[is_open]
            is_open &= (sizes == 1) | (sizes > largest_scene)
        correlations = self._correlations(self._alike)
        alike, copies = self._alike[np.argsort(-correlations, kind="stable")], (correlations >= _COPY).sum()
        is_kept = (near.are_alike | near.are_named) & ((near.ranks <= _CUT_RANK) | (near.heights == 0))
        named = near.links[is_kept][np.lexsort((near.ranks[is_kept], near.heights[is_kept]))]
        variants = (near.heights[is_kept] == 0).sum()
        links = np.concatenate([named[:variants], alike[:copies], named[variants:], alike[copies:]])
        return connect(stretches, links[is_cut[links[:, 0]]], longest)

    def shared(self, is_train: np.ndarray, largest_clip: float) -> np.ndarray:
        """(I,) the other images that look like a training image, or are in one clip with it.

        A chain of similar images is not enough, nor is a longer film: its end may be a fair test of its start.
        """
        near, clips = self._neighbours, self.clips(largest_clip)
        is_shared = np.isin(clips, clips[is_train])
        found = self._across(is_train)
        # Two clips may share details, such as the lines of a pitch, and still be two scenes.
        are_clips = (np.bincount(clips)[clips] > 1)[found].all(axis=1)
        found = found[~are_clips | (self._correlations(found) > _SAME_SCENE)]
        links = np.concatenate([found, near.links[near.are_alike & (near.ranks <= _CUT_RANK)]])
        is_shared[links[is_train[links[:, 0]] != is_train[links[:, 1]]]] = True
        return is_shared & ~is_train

    def most_alike(self, among: np.ndarray) -> np.ndarray:
        """(I,) for each image, the most similar of those that the mask marks, if that shows its scene; else -1."""
        links = self._across(among)
        links = links[among[links[:, 1]]]
        links = links[np.argsort(-self._correlations(links), kind="stable")]
        images, firsts = np.unique(links[:, 0], return_index=True)
        found = np.where(among, self._singles(), -1)
        found[images] = links[firsts, 1]
        return found

    def _across(self, is_marked: np.ndarray) -> np.ndarray:
        """(L, 2) links between the marked images and the others that show their scenes."""
        seeds = range(_ROUNDS if len(is_marked) > _LEAF else 1)
        return np.concatenate([self._closest(is_marked, seed) for seed in seeds])

    def _singles(self) -> np.ndarray:
        return np.arange(len(self.order))

    def _correlations(self, links: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", *self._vectors[links.T])

    def _clip_links(self) -> np.ndarray:
        return self._neighbours.links[self._neighbours.are_alike | self._neighbours.are_named]

    def _link_alike(self) -> np.ndarray:
        """(L, 2) enough links to connect the images that look alike. Each round only joins what is still apart."""
        groups, links = self._singles(), []
        for seed in range(_ROUNDS):
            links.append(self._closest(groups, seed))
            groups = connect(groups, links[-1])
        return np.concatenate(links)

    def _closest(self, groups: np.ndarray, seed: int) -> np.ndarray:
        """(L, 2) each image with the most similar one of another group, if that shows its scene."""
        found = []
        for leaf in _leaves(self._vectors, self.order, np.random.RandomState(seed)):
            vectors = self._vectors[leaf]
            correlations = vectors @ vectors.T
            correlations[groups[leaf, None] == groups[leaf]] = 0
            links, best = np.stack([leaf, leaf[correlations.argmax(1)]], axis=1), correlations.max(1)
            doubtful = links[(best > _MAYBE) & (best <= _SAME_SCENE)]
            found += [links[best > _SAME_SCENE], doubtful[_are_panned(*self._details[doubtful.T])]]
        return np.concatenate(found)


def _details(thumbnails: np.ndarray) -> np.ndarray:
    """(I, 14, 14) by how much each grey pixel differs from those around it, less what all images have there."""
    grey = thumbnails.sum(axis=3, dtype=np.int16) // 3
    details = 9 * grey[:, 1:-1, 1:-1] - sum(grey[:, y : y + 14, x : x + 14] for y in range(3) for x in range(3))
    return ((details - details.mean(axis=0).round().astype(np.int16)) // 4).clip(-255, 255)


def _are_panned(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(L,) whether the details of two images agree once one is shifted, by up to a fifth of its side."""
    middles = ones[:, 2:-2, 2:-2].astype(np.float32)
    windows = sliding_window_view(np.pad(others, ((0, 0), (1, 1), (1, 1))).astype(np.float32), (10, 10), axis=(1, 2))
    windows = windows.reshape(len(ones), 49, 100)
    products = (windows @ middles.reshape(-1, 100, 1))[..., 0]
    energies = np.einsum("lsp,lsp->ls", windows, windows) * np.einsum("lyx,lyx->l", middles, middles)[:, None]
    return (products > _PANNED * np.sqrt(energies)).any(axis=1)


def _vectors(pixels: np.ndarray) -> np.ndarray:
    """Without the image's own brightness, and without what all images have in common, such as sky above ground."""
    vectors = pixels - pixels.mean(axis=1, keepdims=True).round().astype(np.int16)
    vectors = (vectors - vectors.mean(axis=0).round().astype(np.int16)).astype(np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
    vectors *= (_UNIT / lengths.clip(1) * pixels.any(axis=1)).astype(np.float32)[:, None]
    return vectors.round(out=vectors)


def _leaves(vectors: np.ndarray, indices: np.ndarray, random: np.random.RandomState) -> Iterator[np.ndarray]:
    """A random projection tree: small sets of similar images, since comparing all pairs would take quadratic time."""
    if len(indices) <= _LEAF:
        yield indices
        return
    one, other = vectors[indices[random.randint(len(indices), size=2)]]
    for half in np.array_split(indices[np.argsort(vectors[indices] @ (one - other), kind="stable")], 2):
        yield from _leaves(vectors, half, random)


def _words(name: str) -> list[str]:
    """`images/train/Clip3_frame12` gives clip3, frame and 12, with numbers padded so that they sort by value."""
    *folders, stem = name.split("/")
    stem = re.sub(r"(?<=\D)(?=\d+$)", " ", _ROBOFLOW_SUFFIX.sub("", caseless(stem)))
    words = re.findall(r"[^\W_]+", " ".join([*(caseless(each) for each in folders if not is_dataset_part(each)), stem]))
    return [word.zfill(20) if word.isdigit() else word for word in words]


def _neighbours(names: Sequence[str], words: list[list[str]], pixels: np.ndarray, order: np.ndarray) -> _Neighbours:
    """Names that start alike may be a clip's frames, or just `IMG_1` and `IMG_2`: how alike they look tells which."""

    def distances(pairs: np.ndarray) -> np.ndarray:
        return np.abs(pixels[pairs[:, 0]] - pixels[pairs[:, 1]]).sum(axis=1)

    links = np.stack([order[:-1], order[1:]], axis=1)
    pairs = order[np.random.RandomState(0).randint(len(order), size=(4096, 2))]
    chance, actual = np.sort(distances(pairs[pairs[:, 0] != pairs[:, 1]])), distances(links)
    ranks = np.searchsorted(chance, actual, side="right") / max(len(chance), 1)

    numbers: dict[tuple[str, ...], int] = {}
    starts, heights, are_named = (np.zeros(len(links), kind) for kind in (int, int, bool))
    for row, (one, other) in enumerate(links.tolist()):
        word_pairs = enumerate(zip(words[one], words[other], strict=False))
        shared = next((place for place, (a, b) in word_pairs if a != b), len(words[one]))
        starts[row] = numbers.setdefault(tuple(words[one][:shared]), len(numbers))
        heights[row] = max(len(words[one]), len(words[other])) - shared
        if heights[row] == 0:
            are_named[row] = all(_ROBOFLOW_SUFFIX.search(caseless(names[each])) for each in (one, other))
        elif heights[row] == 1:
            are_named[row] = bool(_VIDEO_WORD.search(" ".join(words[one][:shared])))
    # A short clip has few pairs to go by, so it leans on the others that are named in its way.
    usual = _mean_by(heights, ranks, prior=0.5, weight=4)
    means = _mean_by(starts, ranks, prior=usual, weight=20)
    errors = _RANK_SPREAD / np.sqrt(np.bincount(starts)[starts] + 20)
    may_be_alike = (means - errors < _CLIP_RANK) & (usual < _USUAL_RANK)
    return _Neighbours(links, ranks, heights, means < _CLIP_RANK, are_named, may_be_alike)


def _mean_by(keys: np.ndarray, values: np.ndarray, *, prior: float | np.ndarray, weight: int) -> np.ndarray:
    """For each value the mean of those with its key, and of `weight` more that equal `prior`."""
    return (np.bincount(keys, values)[keys] + weight * prior) / (np.bincount(keys)[keys] + weight)


def connect(groups: np.ndarray, links: np.ndarray, longest: np.ndarray | None = None) -> np.ndarray:
    """The groups after the links, in their order, have joined them, up to `longest`. A group's number is a member's."""
    parents, sizes = groups.tolist(), np.bincount(groups, minlength=len(groups)).tolist()

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for link in links.tolist():
        one, other = map(root, link)
        if one != other and (longest is None or sizes[one] + sizes[other] <= longest[one]):
            parents[other] = one
            sizes[one] += sizes[other]
    return np.array([root(index) for index in range(len(groups))], dtype=int)
