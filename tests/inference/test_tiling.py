import pytest
import torch
from torchvision.ops import batched_nms, masks_to_boxes

from frcnn.inference.tiling import detect_in_tiles, grid_nms
from frcnn.model.structures import Detections


def painted(boxes, size):
    image = torch.zeros(3, *size, dtype=torch.uint8)
    for value, (x1, y1, x2, y2) in enumerate(boxes, 1):
        image[:, y1:y2, x1:x2] = value
    return image


def short_sighted(image):
    """Finds each painted box, or the part of it in view, but sees nothing in a picture larger than a tile."""
    values = image.unique()[:, None, None]
    masks = (image[0] == values)[values.flatten() > 0][: 0 if max(image.shape) > 100 else None]
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    return Detections(boxes, torch.full((len(boxes),), 0.9), torch.zeros(len(boxes), dtype=torch.int64), boxes)


def tiled(boxes, size, detect=short_sighted, overlap=0.25):
    return detect_in_tiles(
        lambda parts: map(detect, parts), painted(boxes, size), tile=100, overlap=overlap, nms_iou=0.5
    )


@pytest.mark.parametrize("side", [6, 24, 60, 130])
def test_an_object_is_found_once_and_whole_wherever_the_seams_cut_it(side):
    for start in range(0, 250 - side, 7):
        box = [start, 250 - side - start, start + side, 250 - start]
        assert tiled([box], (250, 250)).boxes.tolist() == [pytest.approx(box, abs=1)]


def test_touching_objects_stay_apart_in_a_strip_lower_than_a_tile():
    boxes = [[x, 10, x + 20, 30] for x in range(0, 400, 20)]
    assert sorted(tiled(boxes, (40, 400)).boxes.round().tolist()) == boxes


def test_an_object_that_only_the_whole_image_shows_is_kept():
    def far_sighted(image):
        count = int(max(image.shape) > 100)
        box = torch.tensor([[10.0, 10, 240, 240]])[:count]
        return Detections(box, torch.ones(count), torch.zeros(count, dtype=torch.int64), box)

    assert tiled([], (250, 250), far_sighted).boxes.tolist() == [[10, 10, 240, 240]]


def test_an_empty_image_and_one_smaller_than_a_tile():
    assert tiled([], (250, 250), overlap=0).boxes.shape == (0, 4)
    assert tiled([[5, 5, 20, 20]], (50, 80)).boxes.tolist() == [[5, 5, 20, 20]]


@pytest.mark.parametrize("seed", range(5))
def test_comparing_only_neighbours_is_the_same_nms(seed):
    torch.manual_seed(seed)
    corners, sides = torch.rand(600, 2) * 200, 5 + torch.rand(600, 1) ** 3 * 150
    boxes, scores, labels = torch.cat([corners, corners + sides], 1), torch.rand(600), torch.randint(2, (600,))
    kept = grid_nms(Detections(boxes, scores, labels, boxes), 0.3, cell=40)
    assert torch.equal(kept.boxes, boxes[batched_nms(boxes, scores, labels, 0.3)])
