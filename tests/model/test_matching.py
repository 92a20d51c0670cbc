import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.detection._utils import Matcher as StockMatcher
from torchvision.ops import box_iou

from frcnn.model.matching import BACKGROUND, UNUSED, Matcher, Sampler
from frcnn.model.padding import Truth
from frcnn.model.structures import Target

NONE = torch.zeros(0, 4)


def random_boxes(count, extent):
    corners = torch.randint(extent, (count, 2)).float()  # whole numbers, so that there are ties
    return torch.cat([corners, corners + torch.randint(8, 40, (count, 2))], 1)


def truth_of(*boxes, ignore=NONE):
    return Truth.of([Target(each, torch.zeros(len(each), dtype=torch.int64), ignore) for each in boxes])


@pytest.mark.parametrize("keep_best", [True, False])
@pytest.mark.parametrize(("anchors", "objects"), [(900, 7), (6000, 300), (1500, 5000)])
def test_matches_are_those_of_the_plain_algorithm(keep_best, anchors, objects):
    torch.manual_seed(0)
    candidates, boxes = random_boxes(anchors, 120), [random_boxes(objects, 100), random_boxes(2, 100), NONE]
    matches = Matcher(background_iou=0.3, object_iou=0.7, keep_best=keep_best)(candidates[None], truth_of(*boxes))
    for row, each in zip(matches[:2], boxes, strict=False):
        assert torch.equal(row, StockMatcher(0.7, 0.3, keep_best)(box_iou(each, candidates)))
    assert (matches[2] == BACKGROUND).all()


def test_thousands_of_objects_need_no_large_matrix():
    class LargestTensor(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    torch.manual_seed(0)
    boxes = random_boxes(5000, 2000).unique(dim=0)
    candidates = torch.cat([boxes, random_boxes(5000, 2000)])
    with LargestTensor() as largest:
        matches = Matcher(background_iou=0.3, object_iou=0.7, keep_best=True)(candidates[None], truth_of(boxes))
    assert largest.elements <= 2**19
    assert torch.equal(matches[0, : len(boxes)], torch.arange(len(boxes)))


def test_what_lies_mostly_on_an_ignored_region_is_not_background():
    candidates = torch.tensor([[[10.0, 10, 20, 20], [94, 0, 104, 10], [96, 0, 106, 10], [50, 50, 70, 70]]])
    truth = truth_of(torch.tensor([[50.0, 50, 70, 70]]), ignore=torch.tensor([[0.0, 0, 100, 100]]))
    matches = Matcher(background_iou=0.5, object_iou=0.5, keep_best=False)(candidates, truth)
    assert matches.tolist() == [[UNUSED, UNUSED, BACKGROUND, 0]]


@pytest.mark.parametrize(
    ("objects", "background", "expected"), [(50, 50, (4, 12)), (2, 50, (2, 14)), (0, 50, (0, 16)), (50, 3, (4, 3))]
)
def test_sampling_fills_up_with_background(objects, background, expected):
    matches = torch.tensor([[3] * objects + [UNUSED] * 20 + [BACKGROUND] * background])
    drawn, drawn_matches = Sampler(count=16, object_fraction=0.25)(matches)
    used = drawn_matches != UNUSED
    assert ((drawn_matches == 3).sum(), (drawn_matches == BACKGROUND).sum()) == expected
    assert torch.equal(matches[0, drawn[used]], drawn_matches[used])
    assert len(drawn.unique()) == 16


def test_sampling_favours_nobody():
    torch.manual_seed(0)
    drawn, _ = Sampler(count=4, object_fraction=0.5)(torch.tensor([[0] * 8 + [BACKGROUND] * 8]).expand(4000, -1))
    torch.testing.assert_close(drawn.flatten().bincount() / 4000, torch.full((16,), 0.25), atol=0.03, rtol=0)
