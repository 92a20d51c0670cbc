"""First classifier rows for the classes that pre-trained heads do not know, from a few of their labelled boxes.

Shapes: R boxes, F features, C classes that get a row.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from frcnn.data.samples import EvalSamples, Sample
from frcnn.model.detector import FasterRCNN

_IMAGES_OF_A_CLASS, _MOST_IMAGES = 5, 32
_LEAD = 1.0  # of a class's logit over all others, at its prototype


@torch.no_grad()
def start_from_prototypes(model: FasterRCNN, samples: EvalSamples, labels: Sequence[int]) -> None:
    """Move each label's row towards its prototype, the mean vector of its boxes, until it is the best class there."""
    shown = [(_vectors(model, each), each.target.labels) for each in _examples(samples, labels)]
    if not shown:
        return
    vectors, owners = map(torch.cat, zip(*shown, strict=True))
    seen = torch.tensor([label for label in labels if label in owners], device=owners.device)
    prototypes = torch.stack([vectors[owners == label].mean(0) for label in seen])  # (C, F)
    classifier, rows = model.roi_heads.box_predictor.cls_score, seen + 1  # row 0 is the background
    logits = classifier(prototypes)
    gaps = logits.amax(1, keepdim=True) + _LEAD - logits.gather(1, rows[:, None])
    classifier.weight[rows] += F.normalize(prototypes) * gaps / prototypes.norm(dim=1, keepdim=True).clamp(min=1)


def _examples(samples: EvalSamples, labels: Sequence[int]) -> Iterator[Sample]:
    """The classes take turns, so that the limit leaves out as few as it can."""
    catalog, random = samples.catalog, np.random.default_rng(0)  # neighbouring files tend to be alike
    images = catalog.box_images()
    of_each = [random.permutation(np.unique(images[(catalog.labels == each) & ~catalog.ignored])) for each in labels]
    turns = (int(own[turn]) for turn in range(_IMAGES_OF_A_CLASS) for own in of_each if turn < len(own))
    for index in list(dict.fromkeys(turns))[:_MOST_IMAGES]:
        sample = samples[index]
        if any(label in labels for label in sample.target.labels.tolist()):  # a tile may show none
            yield sample


def _vectors(model: FasterRCNN, sample: Sample) -> Tensor:
    """(R, F)"""
    boxes = sample.target.boxes
    return model.roi_heads.vectors(model.features([sample.image]), boxes, boxes.new_zeros(len(boxes), dtype=torch.long))
