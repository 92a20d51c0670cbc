import dataclasses

import numpy as np
import pytest

from benchmarks.intervals import WORLDS, coverage, simulate
from frcnn.evaluation.comparison import ComparedModel, compare
from frcnn.evaluation.intervals import ap_interval, resampled_ap
from frcnn.evaluation.metrics import score
from frcnn.evaluation.results import Results
from frcnn.reporting.summary import unknown_class_warnings, verdict
from tests.evaluation.cases import catalog_of, random_case, results_of, truth_as_results

BOX = (0, 0, 50, 50)


@pytest.mark.parametrize("cap", [2, 100])
@pytest.mark.parametrize("seed", range(4))
def test_the_images_as_they_are_give_cocos_figures(seed, cap):
    catalog, results = random_case(seed)
    (figures,) = resampled_ap(catalog, [results], max_detections=cap, resamples=0)
    metrics = score(catalog, results, max_detections=cap)
    assert {name: np.nanmean(each[0]) for name, each in figures.items()} == pytest.approx(
        {name: metrics[name] for name in figures}
    )


def test_a_resample_scores_as_a_split_with_those_images_repeated():
    catalog, (results, _) = simulate(WORLDS["5 uneven classes"], np.random.default_rng(1))
    (figures,) = resampled_ap(catalog, [results], max_detections=100, resamples=1)
    weights = np.random.default_rng(0).multinomial(len(catalog), np.full(len(catalog), 1 / len(catalog)), 2)[1]
    drawn = np.repeat(np.arange(len(catalog)), weights)
    copies, rows = np.nonzero(drawn[:, None] == results.images)
    repeated = dataclasses.replace(catalog.select(drawn), image_ids=np.arange(len(drawn)))
    metrics = score(repeated, dataclasses.replace(results.select(rows), images=copies), max_detections=100)
    assert np.nanmean(figures["AP"][1]) == pytest.approx(metrics["AP"])


def test_finding_a_few_objects_is_less_certain_than_finding_many():
    def low(images):
        catalog = catalog_of([[(0, *BOX)]] * images)
        (figures,) = resampled_ap(catalog, [truth_as_results(catalog)], max_detections=100)
        return ap_interval(figures["AP"], catalog, images)["low"]

    assert low(1) is None
    assert low(3) < 0.7
    assert 0.95 < low(100) < 1


def compared(catalog, first: Results, second: Results):
    return compare(catalog, ComparedModel("first", first), ComparedModel("second", second), max_detections=100)


def test_a_model_does_not_differ_from_itself():
    catalog, results = random_case(0)
    comparison = compared(catalog, results, results)
    assert comparison["difference"]["AP"] == {"value": 0, "low": 0, "high": 0}
    assert comparison["most_changed"] == []
    assert "may be noise" in verdict(comparison)


def test_the_difference_is_b_less_a_and_pairing_sees_what_overlapping_intervals_hide():
    catalog = catalog_of([[(0, *BOX)]] * 40)
    first, second = (results_of(*[(image, 0, *BOX, 0.9) for image in range(found)]) for found in (20, 28))
    comparison = compared(catalog, first, second)
    difference = comparison["difference"]["AP50"]
    a, b = (score(catalog, each, max_detections=100)["AP50"] for each in (first, second))
    assert difference["value"] == pytest.approx(b - a)
    assert 0 < difference["low"] < b - a < difference["high"]
    assert comparison["A"]["AP50"]["high"] > comparison["B"]["AP50"]["low"]
    assert verdict(comparison).startswith("B has")
    assert verdict(compared(catalog, second, first)).startswith("A has")
    assert [each["index"] for each in comparison["most_changed"]] == list(range(20, 28))
    assert comparison["per_class"]["b"]["AP"] == dict.fromkeys(("A", "B", "value", "low", "high"))


def test_a_lead_on_the_frames_of_two_clips_may_be_noise():
    first, second = (results_of(*[(image, 0, *BOX, 0.9) for image in range(found)]) for found in (20, 30))
    truth = [[(0, *BOX)]] * 40
    frames = catalog_of(truth, paths=[f"clip{image // 5}_frame{image % 5}.png" for image in range(40)])
    assert verdict(compared(catalog_of(truth), first, second)).startswith("B has")
    assert "may be noise. With only 8 different scenes" in verdict(compared(frames, first, second))


def test_one_image_more_may_be_noise():
    catalog = catalog_of([[(0, *BOX)]] * 40)
    first, second = (results_of(*[(image, 0, *BOX, 0.9) for image in range(found)]) for found in (20, 21))
    assert "may be noise" in verdict(compared(catalog, first, second))


def test_a_class_that_one_model_never_had_is_named_and_the_others_are_compared_without_it():
    catalog = catalog_of([[(0, *BOX), (1, 100, 100, 150, 150)]] * 30)
    both = truth_as_results(catalog)
    only_a = ComparedModel("old", both.select(both.labels == 0), classes=["a"])
    comparison = compare(catalog, only_a, ComparedModel("new", both, classes=["b", "a"]), max_detections=100)
    assert [comparison[side]["unknown_classes"] for side in "AB"] == [["b"], []]
    assert comparison["difference"]["AP"]["value"] == 0.5
    assert comparison["shared_classes"]["AP"]["value"] == 0
    [warning] = unknown_class_warnings(comparison)
    assert "A never detects 'b'" in warning
    assert "On the 1 class that both have, B less A is +0.000" in warning


@pytest.mark.parametrize("truth", [[[(0, *BOX)]], [[], []]], ids=["one image", "no object"])
def test_too_little_gives_no_interval(truth):
    comparison = compared(catalog_of(truth), results_of(), results_of((0, 0, *BOX, 0.9)))
    assert comparison["difference"]["AP"]["low"] is None
    assert "too few" in verdict(comparison)


@pytest.mark.slow
def test_the_intervals_hold_the_truth_in_most_simulated_splits():
    held = coverage(WORLDS["5 uneven classes"], 100, objects_in_truth=20_000)
    assert min(share for name, share in held.items() if name != "true AP") >= 0.88
