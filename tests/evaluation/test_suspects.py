import numpy as np
import pytest

from benchmarks.label_errors import plant, shares
from frcnn.evaluation.suspects import Kind, corrected, find_suspects
from tests.evaluation.cases import catalog_of, random_case, results_of, truth_as_results

FIRST, SECOND, THIRD = (0, 0, 50, 50), (100, 0, 150, 50), (200, 0, 250, 50)
SHIFTED = (125, 0, 175, 50)
TRUTH = catalog_of([[(0, *FIRST), (0, *SECOND)], [(0, *FIRST), (1, *SECOND)]])
SECOND_PICTURE = [(0, *FIRST), (1, *SECOND)]


def objects(catalog):
    return sorted(zip(catalog.box_images().tolist(), catalog.labels.tolist(), catalog.boxes.tolist(), strict=True))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([], (Kind.MISSING, SECOND, None, "a")),
        ([(1, *SECOND)], (Kind.WRONG_CLASS, SECOND, "b", "a")),
        ([(0, *SHIFTED)], (Kind.BAD_BOX, SHIFTED, "a", "a")),
        ([(0, *SECOND), (0, *THIRD)], (Kind.SPURIOUS, THIRD, "a", None)),
    ],
)
def test_each_kind_of_error_is_one_suspect_whose_suggestion_mends_it(labels, expected):
    catalog = catalog_of([[(0, *FIRST), *labels], SECOND_PICTURE])
    (suspect,) = find_suspects(catalog, truth_as_results(TRUTH))
    assert (suspect.kind, suspect.box, suspect.label, suspect.suggestion) == expected
    assert suspect.source == catalog.path(0)
    assert objects(corrected(catalog, [suspect])) == objects(TRUTH)


def test_right_labels_and_crowds_are_no_suspects():
    assert find_suspects(TRUTH, truth_as_results(TRUTH)) == []
    crowd = catalog_of([[(0, 0, 0, 400, 400, 1)]])
    assert find_suspects(crowd, results_of((0, 0, *FIRST, 0.9))) == find_suspects(crowd, results_of()) == []


def test_an_object_that_is_seen_as_two_classes_is_missing_once():
    (suspect,) = find_suspects(catalog_of([[]]), results_of((0, 0, *FIRST, 0.6), (0, 1, *FIRST, 0.8)))
    assert suspect.suggestion == "b"


def test_an_unlabelled_neighbour_is_missing_and_no_better_box():
    results = results_of((0, 0, *SECOND, 0.8), (0, 0, *SHIFTED, 0.9))
    (suspect,) = find_suspects(catalog_of([[(0, *SECOND)]]), results)
    assert (suspect.kind, suspect.box) == (Kind.MISSING, SHIFTED)


def test_an_object_of_a_size_that_is_seldom_labelled_ranks_below_one_of_a_size_that_always_is():
    catalog = catalog_of([[(0, *FIRST)]] * 9 + [[]])
    large = [(image, 0, *FIRST, 0.8) for image in range(10)]
    suspects = find_suspects(catalog, results_of(*large, *[(image, 0, 300, 0, 308, 8, 0.9) for image in range(10)]))
    assert len(suspects) == 11
    assert suspects[0].box == FIRST


def test_a_class_that_the_model_never_finds_does_not_fill_the_list():
    catalog = catalog_of([[(0, *FIRST), (1, *SECOND)]] * 30)
    suspects = find_suspects(catalog, results_of(*[(image, 0, *FIRST, 0.9) for image in range(1, 30)]))
    assert (suspects[0].kind, suspects[0].source) == (Kind.SPURIOUS, catalog.path(0))
    assert all(suspect.score < 0.1 for suspect in suspects[1:])


@pytest.mark.parametrize("seed", range(4))
def test_suspects_are_in_order_and_every_suggestion_applies(seed):
    catalog, results = random_case(seed)
    suspects = find_suspects(catalog, results)
    scores, kinds = [each.score for each in suspects], [each.kind for each in suspects]
    assert scores == sorted(scores, reverse=True)
    assert 0 < scores[-1] <= scores[0] <= 1
    mended = corrected(catalog, suspects)
    assert len(mended.boxes) == len(catalog.boxes) + kinds.count(Kind.MISSING) - kinds.count(Kind.SPURIOUS)
    np.testing.assert_array_equal(mended.boxes[mended.ignored], catalog.boxes[catalog.ignored])


def test_the_benchmark_finds_its_errors_with_a_perfect_model_and_not_with_a_blind_one():
    truth = catalog_of([[(0, *FIRST), (1, *SECOND)]] * 60)
    spoiled, errors = plant(truth, 0)
    assert len(errors) == 6
    assert len(spoiled.boxes) == 117
    suspects = [each.as_json() for each in find_suspects(spoiled, truth_as_results(truth))]
    assert set(shares(errors, suspects).values()) == {1}
    assert set(shares(errors, []).values()) == {0}
