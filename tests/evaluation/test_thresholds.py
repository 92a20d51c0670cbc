import numpy as np
import pytest

from frcnn.errors import UserError
from frcnn.evaluation.analysis import Verdict, analyse
from frcnn.evaluation.metrics import score, with_details
from frcnn.evaluation.thresholds import chosen_threshold, class_thresholds, default_threshold, threshold_for
from frcnn.reporting.summary import score_warnings, wanted_lines
from tests.evaluation.cases import catalog_of, random_case, results_of

FIRST, SECOND, THIRD, NOWHERE = (0, 0, 50, 50), (100, 0, 150, 50), (200, 0, 250, 50), (300, 300, 350, 350)
# The model is sure of "a" and shy of "b". It gives "a" to nothing at 0.4, and "rare" has one object.
CATALOG = catalog_of([[(0, *FIRST), (1, *SECOND)]] * 11 + [[(0, *FIRST), (2, *THIRD)]], classes=("a", "b", "rare"))
RESULTS = results_of(
    *[(image, 0, *FIRST, 0.9) for image in range(12)],
    *[(image, 0, *NOWHERE, 0.4) for image in range(12)] * 3,
    *[(image, 1, *SECOND, 0.2) for image in range(11)],
    (11, 2, *THIRD, 0.95),
)


def metrics_at(**options):
    return with_details(score(CATALOG, RESULTS, max_detections=100), CATALOG, RESULTS, **options)


def test_a_class_with_enough_objects_gets_its_own_threshold():
    assert class_thresholds(analyse(CATALOG, RESULTS)) == {"a": 0.65, "b": 0.1, "rare": 0.65}


def test_the_default_threshold_finds_a_class_that_the_common_one_would_silence():
    metrics = metrics_at()
    assert metrics["threshold"] == {"a": 0.65, "b": 0.1, "rare": 0.65}
    assert (metrics["precision"], metrics["recall"], metrics["count_error"]) == (1, 1, 0)
    assert score_warnings(metrics) == []


def test_a_class_that_a_given_threshold_silences_is_named_with_its_remedy():
    metrics = metrics_at(threshold=0.65)
    assert metrics["precision"] == 1
    assert (metrics["recall"], metrics["count_error"]) == pytest.approx((13 / 24, 11 / 12))
    [warning] = score_warnings(metrics)
    assert "nothing is found of 'b'" in warning
    assert "threshold={b:0.1}" in warning


@pytest.mark.parametrize(
    ("objects", "found", "false", "expected"),
    [
        (12, [0.9] * 12, [], 0.65),
        (12, [0.9] + [0.2] * 11, [], {"a": 0.65, "b": 0.1}),
        (1, [0.2], [0.1], {"a": 0.65, "b": 0.15}),
        (12, [0.2] * 2, [0.3] * 30, 0.65),
        (2, [0.2], [0.3] * 30, {"a": 0.65, "b": 0.45}),
        (0, [], [0.2] * 30, {"a": 0.65, "b": 0.3}),
        (0, [], [], {"a": 0.65, "b": 0.163}),
    ],
    ids=["served", "all but silenced", "one box", "not learnt", "rare and not learnt", "no box", "no box or detection"],
)
def test_the_default_threshold_is_lowered_only_as_far_as_adds_few_false_boxes(objects, found, false, expected):
    catalog = catalog_of([[(0, *FIRST), (1, *SECOND)]] * objects + [[(0, *FIRST)]] * (30 - objects))
    results = results_of(
        *[(image, 0, *box, each) for image in range(30) for box, each in ((FIRST, 0.9), (NOWHERE, 0.4))],
        *[(image, 1, *SECOND, each) for image, each in enumerate(found)],
        *[(image, 1, *NOWHERE, each) for image, each in enumerate(false)],
    )
    assert default_threshold(analyse(catalog, results)) == expected


def test_a_model_that_has_learnt_nothing_keeps_one_threshold():
    assert default_threshold(analyse(CATALOG, results_of((0, 2, *NOWHERE, 0.1)))) == 0.5


@pytest.mark.parametrize(("figure", "other"), [("recall", "precision"), ("precision", "recall")])
@pytest.mark.parametrize("seed", range(4))
def test_no_threshold_that_reaches_what_is_wanted_is_better_in_the_other_figure(seed, figure, other):
    catalog, results = random_case(seed)

    def at(threshold):
        kept = analyse(catalog, results.select(results.scores >= threshold))
        return {"precision": kept.hits.sum() / max(1, len(kept.hits)), "recall": kept.hits.sum() / kept.objects.sum()}

    points = [at(threshold) for threshold in np.unique(results.scores)]
    least = float(np.median([point[figure] for point in points]))
    found = threshold_for(analyse(catalog, results), figure, least)
    assert found["reached"]
    assert at(found["threshold"]) == {name: found[name] for name in (figure, other)}
    assert found[figure] >= least
    assert found[other] == max(each[other] for each in points if each[figure] >= least)


def test_a_recall_that_is_out_of_reach_is_said_to_be():
    results = RESULTS.select(RESULTS.labels == 0)
    metrics = with_details(score(CATALOG, results, max_detections=100), CATALOG, results, wanted={"recall": 0.9})
    assert "No threshold gives a recall of 0.9. The closest is threshold=0.65" in wanted_lines(metrics)[0]


@pytest.mark.parametrize("threshold", [0.3, 0.7, np.array([0.2, 0.8, 0.5])])
@pytest.mark.parametrize("seed", range(4))
def test_the_counts_of_mistakes_agree_with_the_confusion_matrix(seed, threshold):
    kept = analyse(*random_case(seed)).above(threshold)
    counts, matrix = np.bincount(kept.verdicts, minlength=len(Verdict)), kept.confusion()
    assert counts[Verdict.CORRECT] == matrix[:-1, :-1].trace()
    assert counts[Verdict.WRONG_CLASS] == matrix[:-1, :-1].sum() - matrix[:-1, :-1].trace()
    assert counts[[Verdict.POOR_LOCATION, Verdict.DUPLICATE, Verdict.BACKGROUND]].sum() == matrix[-1].sum()


def test_a_mapping_leaves_the_other_classes_at_the_default():
    assert chosen_threshold({7: "0.2"}, ("7", "cat"), default=0.6, per_class=None) == {"7": 0.2, "cat": 0.6}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"cta": 0.5}, "'cta', which is not a class.\nUse 'cat'"),
        ({"cat": 50}, "of 'cat' must be from 0 to 1"),
        ({"cat": None}, "of 'cat' must be"),
        (float("nan"), "must be from 0 to 1"),
        (True, "must be from 0 to 1"),
        ("best", "per_class"),
        ("per_class", "no threshold for each class"),
    ],
)
def test_a_bad_threshold_is_explained(asked, message):
    with pytest.raises(UserError, match=message):
        chosen_threshold(asked, ("dog", "cat"), default=0.5, per_class=None)
