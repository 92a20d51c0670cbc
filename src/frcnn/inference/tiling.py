"""Detecting in overlapping tiles of a large image, and merging what they see of each object. Shapes: D detections."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from frcnn.data.tiles import check_tile_count, tile_starts
from frcnn.model.structures import Detections
from frcnn.terminal import Bar

_SAME_OBJECT = 0.5  # IoU of two boxes, within the area that both their views cover
_EDGE_MARGIN = 0.01  # of a tile's side: a box that ends this near a seam may go on beyond it


class _Span(NamedTuple):
    """A tile along one axis. From `own_start` to `own_end`, no other tile along that axis reaches."""

    start: int
    end: int
    own_start: int
    own_end: int


class _View(NamedTuple):
    frame: Tensor  # (4,) the part of the image that was looked at
    found: Detections  # in the image's pixels
    cut: Tensor  # (D, 4) which edges of each box lie on a seam


def detect_in_tiles(
    detect: Callable[[list[Tensor]], Iterable[Detections]], image: Tensor, *, tile: int, overlap: float, nms_iou: float
) -> Detections:
    """Run `detect` on squares of `tile` pixels that share at least `overlap` of their side, and on the whole image."""
    height, width = image.shape[1:]
    check_tile_count(height, width, tile, overlap)
    [whole] = detect([image])
    if max(height, width) <= tile:
        return whole
    places = list(itertools.product(_spans(height, tile, overlap), _spans(width, tile, overlap)))
    tiles = [image[:, row.start : row.end, column.start : column.end] for row, column in places]
    views = []
    with Bar(f"In an image of {width}×{height}:", total=len(tiles), unit="tiles", inner=True) as bar:
        for (row, column), found in zip(places, detect(tiles), strict=True):
            if len((view := _view_of_tile(found, image, row, column, margin=_EDGE_MARGIN * tile)).cut):
                views.append(view)
            bar.advance()
    # The whole image speaks only for objects so large that no tile shows most of them.
    whole = _select(whole, (whole.boxes[:, 2:] - whole.boxes[:, :2]).amax(dim=1) > tile)
    views.append(_View(torch.tensor([0.0, 0, width, height]), whole, torch.zeros_like(whole.boxes, dtype=torch.bool)))
    return grid_nms(_merge(views, tile), nms_iou, cell=tile)


def grid_nms(found: Detections, nms_iou: float, *, cell: int, agnostic: bool = False) -> Detections:
    """What NMS leaves, best first: within each class, unless `agnostic`.

    Only boxes that touch one square of `cell` pixels are compared.
    """
    found = _select(found, found.scores.argsort(descending=True, stable=True))
    pairs = []
    for rows in map(torch.tensor, _by_cell(found.boxes, cell)):
        boxes, labels = found.boxes[rows], found.labels[rows]
        rivals = ((box_iou(boxes, boxes) > nms_iou) & ((labels[:, None] == labels) | agnostic)).triu(diagonal=1)
        pairs += rows[rivals.nonzero()].tolist()
    kept = [True] * len(found.scores)
    for better, worse in sorted(pairs):
        kept[worse] = kept[worse] and not kept[better]
    return _select(found, torch.tensor(kept, dtype=torch.bool))


def _by_cell(boxes: Tensor, cell: int) -> list[list[int]]:
    """For each square of a grid that several boxes touch, their rows in order."""
    members = defaultdict(list)
    for row, (left, top, right, bottom) in enumerate((boxes // cell).long().tolist()):
        for square in itertools.product(range(left, right + 1), range(top, bottom + 1)):
            members[square].append(row)
    return [rows for rows in members.values() if len(rows) > 1]


def _spans(length: int, tile: int, overlap: float) -> list[_Span]:
    starts = tile_starts(length, tile, overlap)
    ends = [min(start + tile, length) for start in starts]
    return list(map(_Span, starts, ends, [0, *ends[:-1]], [*starts[1:], length]))


def _view_of_tile(found: Detections, image: Tensor, row: _Span, column: _Span, *, margin: float) -> _View:
    frame = torch.tensor([column.start, row.start, column.end, row.end], dtype=torch.float32)
    boxes = found.boxes + frame[:2].repeat(2)
    seams = frame != torch.tensor([0, 0, image.shape[2], image.shape[1]])
    cut = seams & ((boxes - frame).abs() <= margin)
    # A cut box that lies within the overlap is a sliver of something that the neighbouring tile sees better.
    before_own = boxes[:, 2:] < torch.tensor([column.own_start, row.own_start]) - margin
    after_own = boxes[:, :2] > torch.tensor([column.own_end, row.own_end]) + margin
    kept = ~(cut & torch.cat([before_own, after_own], dim=1)).any(dim=1)
    return _View(frame, _select(found._replace(boxes=boxes), kept), cut[kept])


def _merge(views: list[_View], tile: int) -> Detections:
    """One detection an object, with its best score. Each edge is the mean, by score, of the views that see it uncut."""
    found = Detections(*map(torch.cat, zip(*(view.found for view in views), strict=True)))
    cut = torch.cat([view.cut for view in views])
    groups = _same_objects(views, found.scores.tolist(), tile)
    leaders, members = groups.unique(return_inverse=True)

    weights = found.scores[:, None] * ~cut
    blank, index = found.boxes.new_zeros(len(leaders), 4), members[:, None].expand(-1, 4)
    total = blank.scatter_add(0, index, weights)
    mean = blank.scatter_add(0, index, weights * found.boxes) / total
    outward = torch.tensor([-1, -1, 1, 1])
    outermost = blank.scatter_reduce(0, index, found.boxes * outward, "amax", include_self=False) * outward
    boxes = torch.where(total > 0, mean, outermost).clamp(min=0).minimum(views[-1].frame[2:].repeat(2))
    return _select(found, leaders)._replace(boxes=boxes)


def _same_objects(views: list[_View], scores: list[float], tile: int) -> Tensor:
    """(D,) for each detection, the best one of its object. An object has at most one detection in each view."""
    view_of = [number for number, view in enumerate(views) for _ in range(len(view.found.scores))]
    group_of = [[row] for row in range(len(scores))]
    for first, second in sorted(_agreeing_pairs(views, tile), key=lambda pair: -scores[pair[0]] * scores[pair[1]]):
        joined = group_of[first] + group_of[second]
        if len({view_of[row] for row in joined}) == len(joined):
            for row in joined:
                group_of[row] = joined
    return torch.tensor([max(group, key=scores.__getitem__) for group in group_of], dtype=torch.int64)


def _agreeing_pairs(views: list[_View], tile: int) -> list[list[int]]:
    offsets = [0, *itertools.accumulate(len(view.found.scores) for view in views)]
    frames = torch.stack([view.frame for view in views])
    near = {pair for numbers in _by_cell(frames, tile) for pair in itertools.combinations(numbers, 2)}
    corners, pairs = frames.tolist(), []
    for a, b in sorted(near):
        low, high = [*map(max, corners[a][:2], corners[b][:2])], [*map(min, corners[a][2:], corners[b][2:])]
        if low[0] < high[0] and low[1] < high[1]:
            first, second, shared = views[a].found, views[b].found, torch.tensor([2 * low, 2 * high])
            agree = box_iou(first.boxes.clamp(*shared), second.boxes.clamp(*shared)) > _SAME_OBJECT
            agree &= first.labels[:, None] == second.labels
            pairs += (agree.nonzero() + torch.tensor([offsets[a], offsets[b]])).tolist()
    return pairs


def _select(found: Detections, rows: Tensor) -> Detections:
    return Detections(*(field[rows] for field in found))
