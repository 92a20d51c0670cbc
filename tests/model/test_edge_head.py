import torch

from frcnn.model.boxes import jittered, paired_iou
from frcnn.model.edge_head import EdgeHead
from frcnn.model.matching import BACKGROUND
from frcnn.model.padding import Truth
from frcnn.model.structures import Features, Target


def rectangles(count):
    """Feature maps of one channel and stride 1, each with one lit rectangle; and those rectangles."""
    corners = torch.randint(6, 14, (count, 2)).float()
    boxes = torch.cat([corners, corners + torch.randint(12, 22, (count, 2))], 1)
    at = torch.arange(40)
    across, down = ((at >= boxes[:, [axis]]) & (at < boxes[:, [axis + 2]]) for axis in (0, 1))
    return Features([(down[:, None, :, None] & across[:, None, None]).float()], None, [], (40, 40)), boxes


def test_it_learns_to_place_sides_and_to_rate_them():
    torch.manual_seed(0)
    head = EdgeHead(strides=[1], channels=1, width=8, samples=1, tuned=False)
    optimizer, images = torch.optim.Adam(head.parameters(), 0.01), torch.arange(16)
    matches = torch.where(images < 12, 0, BACKGROUND)

    def attempts():
        features, boxes = rectangles(16)
        given = jittered(boxes, 0.08)
        given[12:] = torch.cat([boxes[12:, :2] + 3, boxes[12:, :2] + 7], 1)  # a small part of the object
        return features, boxes, given

    for _ in range(80):
        features, boxes, given = attempts()
        truth = Truth(boxes[:, None], torch.zeros(16, 1), boxes[:, :0])
        optimizer.zero_grad()
        head.errors(features, given, images, matches, truth).mean().backward()
        optimizer.step()

    features, boxes, given = attempts()
    better, logits = head(features, given, images)
    assert paired_iou(given, boxes)[:12].mean() < 0.85 < 0.92 < paired_iou(better, boxes)[:12].mean()
    assert logits[12:].max() < logits[:12].min()


def test_an_image_without_objects_gives_every_weight_a_finite_gradient(build, batch, tiny_vit):
    model, empty = build("experiment=smoke", *tiny_vit), torch.zeros(0, 4)
    losses = model.losses(batch[0], 2 * [Target(empty, torch.zeros(0, dtype=torch.int64), empty)])
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)


def test_the_mirror_image_can_be_averaged_in(build, batch, tiny_vit):
    (plain,), (both,) = (
        build("experiment=smoke", *tiny_vit, f"model.test_flip={flip}").detections(batch[0][:1], [(96, 131)])
        for flip in (False, True)
    )
    assert len(both.boxes) > 0
    assert both.boxes.isfinite().all()
    assert not torch.equal(plain.scores[:3], both.scores[:3])
