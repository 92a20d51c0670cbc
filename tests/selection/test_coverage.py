import numpy as np
import pytest

from frcnn.selection import coverage
from frcnn.selection.descriptions import Descriptions


def described(kinds, views=None):
    """Images of one kind have like features, and those of one view are copies."""
    random = np.random.default_rng(0)
    views = np.arange(len(kinds)) if views is None else np.array(views)
    features = random.normal(size=(max(kinds) + 1, 32))[kinds] + 0.2 * random.normal(size=(len(kinds), 32))[views]
    blotches = random.integers(0, 256, (len(kinds), 6, 6, 3), np.uint8)[views]
    return Descriptions([], features.astype(np.float16), blotches.repeat(8, 1).repeat(8, 2))


def choose(descriptions, count, labelled=(), areas=None):
    total = len(descriptions.features)
    areas = np.ones(total, int) if areas is None else np.array(areas)
    return coverage.choose(descriptions, np.isin(np.arange(total), labelled), areas, count)


KINDS = np.repeat([0, 1, 2, 3], [40, 12, 6, 3])


def test_each_kind_gets_an_image_and_the_commonest_comes_first():
    choice = choose(described(KINDS), 4)
    assert KINDS[choice.rows].tolist() == [0, 1, 2, 3]
    assert choice.covers == [40, 12, 6, 3]


def test_kinds_that_are_labelled_wait():
    assert KINDS[choose(described(KINDS), 2, labelled=[0, 40]).rows].tolist() == [2, 3]


def test_it_equals_plain_greedy_facility_location():
    descriptions = described(np.arange(60) % 20)
    vectors = descriptions.features.astype(float) - descriptions.features.astype(float).mean(0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness, covered, expected = vectors @ vectors.T, np.zeros(60), []
    for _ in range(12):
        expected.append(np.maximum(likeness, covered).sum(1).argmax())
        covered = np.maximum(covered, likeness[expected[-1]])
    assert choose(descriptions, 12).rows == expected


@pytest.mark.parametrize("sample", [4096, 4], ids=["whole", "in samples"])
def test_only_one_of_each_view_is_chosen_and_none_of_a_labelled_one(sample, monkeypatch):
    monkeypatch.setattr(coverage, "_SAMPLE", sample)
    views = np.arange(18) % 6
    choice = choose(described(views % 2, views), 10, labelled=[0])
    assert sorted(views[choice.rows]) == [1, 2, 3, 4, 5]
    assert (choice.copies_of_labelled, choice.copies_of_chosen) == (2, 10)


def test_the_largest_copy_is_chosen():
    views = [0, 0, 0, 1, 1]
    assert choose(described(views, views), 2, areas=[1, 9, 4, 1, 2]).rows == [1, 4]


def test_a_single_image_is_chosen():
    assert choose(described([0]), 3).rows == [0]
