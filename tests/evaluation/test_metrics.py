import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn.evaluation.matching import overlapping_pairs, overlaps, to_xywh
from frcnn.evaluation.metrics import cap_for_results, score, with_details
from frcnn.evaluation.protocols import voc_figures
from frcnn.evaluation.results import Results
from frcnn.model.structures import Detections
from frcnn.reporting.summary import say_scores, score_warnings
from tests.evaluation.cases import catalog_of, random_case, results_of, truth_as_results

TWELVE = ["AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large"]
TWELVE += ["AR1", "AR10", "AR100", "AR_small", "AR_medium", "AR_large"]


def stock_figures(catalog, results, cap=100):
    def boxes(images, labels, corners, **fields):
        return [
            {"image_id": int(catalog.image_ids[image]), "category_id": int(labels[row]), "bbox": box, "id": row + 1}
            | {name: values[row] for name, values in fields.items()}
            for row, (image, box) in enumerate(zip(images, to_xywh(corners).tolist(), strict=True))
        ]

    truth = COCO()
    truth.dataset = {
        "images": [{"id": int(image_id)} for image_id in catalog.image_ids],
        "categories": [{"id": label} for label in range(len(catalog.classes))],
        "annotations": boxes(
            catalog.box_images(), catalog.labels, catalog.boxes, area=catalog.areas, iscrowd=catalog.ignored
        ),
    }
    truth.createIndex()
    found = truth.loadRes(boxes(results.images, results.labels, results.boxes, score=results.scores))
    evaluation = COCOeval(truth, found, "bbox")
    evaluation.params.maxDets = [1, 10, cap]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return [None if value == -1 else value for value in evaluation.stats]


@pytest.mark.parametrize("seed", range(25))
def test_the_twelve_figures_equal_stock_pycocotools(seed):
    catalog, results = random_case(seed, classes=1 + seed % 3)
    metrics = score(catalog, results, max_detections=100)
    assert [metrics[name] for name in TWELVE] == pytest.approx(stock_figures(catalog, results), abs=1e-10)


def crowd(objects, seed=0):
    """One image whose objects overlap, with a crowd region, and two detections for each object."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 30 * objects**0.5, (objects, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 110, (objects, 2))])
    catalog = catalog_of([[*((0, *box) for box in boxes), (0, 0, 0, 150, 150, 1)]])
    return catalog, results_of(*((0, 0, *(box + rng.normal(0, 2, 4)), rng.random()) for box in [*boxes, *boxes]))


def test_the_search_for_overlaps_finds_every_pair_that_comparing_all_would():
    catalog, results = crowd(600)
    everything = [(np.arange(len(results)), np.arange(len(catalog.boxes)))]
    pairs = overlapping_pairs(results.boxes, catalog.boxes, everything, 0.1, catalog.ignored)
    ious = overlaps(results.boxes, catalog.boxes, catalog.ignored)
    found = np.zeros_like(ious)
    np.add.at(found, (pairs.preds, pairs.gts), pairs.ious)
    np.testing.assert_array_equal(found, ious * (ious >= 0.1))


def test_a_crowded_image_scores_as_in_stock_pycocotools_with_the_same_cap():
    catalog, results = crowd(110)
    metrics = score(catalog, results, max_detections=200)
    names = [name.replace("AR100", "AR200") for name in TWELVE[1:]]  # its summary has no AP for another cap
    assert [metrics[name] for name in names] == pytest.approx(stock_figures(catalog, results, 200)[1:], abs=1e-10)


@pytest.mark.parametrize(("objects", "cap"), [(100, 100), (101, 300), (300, 600)])
def test_a_results_file_gets_cocos_cap_unless_the_labels_are_crowded(objects, cap):
    assert cap_for_results(*crowd(objects)) == cap


@pytest.mark.parametrize(
    ("objects", "scores", "at_cap"),
    [(4, [0.9] * 3, 1), (3, [0.9] * 3, 1), (3, [0.9, 0.9, 0.1], 0), (2, [0.9] * 4, 1)],
    ids=["more objects", "full of confident ones", "filled up with a weak one", "cut by scoring"],
)
def test_scoring_says_when_an_image_reaches_the_cap(objects, scores, at_cap):
    catalog = catalog_of([[(0, 60 * place, 0, 60 * place + 50, 50) for place in range(objects)]])
    results = results_of(*((0, 0, 0, 0, 50, 50, each) for each in scores))
    metrics = with_details(score(catalog, results, max_detections=3), catalog, results, threshold=0.5)
    assert metrics["images_at_cap"] == at_cap
    assert sum("reached model.max_detections=3" in each for each in score_warnings(metrics)) == at_cap


def test_300_objects_an_image_score_1_when_the_cap_allows_it():
    grid = [(0, x, y, x + 10, y + 10) for x in range(0, 400, 20) for y in range(0, 300, 20)]
    catalog = catalog_of([grid], is_voc=True)
    raised = score(catalog, truth_as_results(catalog), max_detections=300)
    assert [raised[name] for name in ("AP", "AP50", "AR300", "AR_small", "VOC07_mAP", "VOC_mAP")] == [1.0] * 6
    assert raised["AR100"] == pytest.approx(1 / 3)
    assert score(catalog, truth_as_results(catalog), max_detections=100)["AP"] == pytest.approx(34 / 101)
    assert score(catalog, truth_as_results(catalog), max_detections=3)["AR100"] == pytest.approx(0.01)


def test_no_detections_is_ap_0_with_a_hint_and_undefined_figures_are_null(capsys):
    catalog = catalog_of([[(0, 0, 0, 10, 10)]])
    metrics = with_details(score(catalog, results_of(), max_detections=100), catalog, results_of())
    assert (metrics["AP"], metrics["AP_large"], metrics["per_class"]["b"]["AP"]) == (0, None, None)
    assert "VOC_mAP" not in metrics
    json.dumps(metrics, allow_nan=False)
    say_scores(metrics, [])
    text = capsys.readouterr().out
    assert "AP_large n/a" in text
    assert "no detections" in text
    assert "-1" not in text


def test_images_without_objects_leave_ap_undefined():
    metrics = score(catalog_of([[], []], is_voc=True), results_of((0, 0, 0, 0, 9, 9, 0.9)), max_detections=100)
    assert metrics["AP"] is None
    assert metrics["VOC_mAP"] is None
    assert "no labelled objects" in score_warnings(metrics)[0]


def test_voc_ignores_detections_on_difficult_boxes_and_counts_a_second_on_one_object_as_false():
    catalog = catalog_of([[(0, 0, 0, 50, 50), (0, 100, 0, 150, 50, 1), (0, 200, 0, 250, 50)]], is_voc=True)
    results = results_of(
        (0, 0, 100, 0, 150, 50, 0.9),
        (0, 0, 100, 0, 150, 50, 0.85),
        (0, 0, 0, 0, 50, 50, 0.8),
        (0, 0, 0, 0, 50, 50, 0.7),
        (0, 0, 200, 0, 250, 50, 0.6),
    )
    metrics = score(catalog, results, max_detections=100)
    assert metrics["VOC_mAP"] == pytest.approx((1 + 2 / 3) / 2)
    assert metrics["VOC07_mAP"] == pytest.approx((6 + 5 * 2 / 3) / 11)


def test_voc_gives_a_detection_no_second_choice_as_coco_does():
    catalog = catalog_of([[(0, 0, 0, 100, 100), (0, 10, 0, 110, 100)]], is_voc=True)
    results = results_of((0, 0, 0, 0, 100, 100, 0.9), (0, 0, 1, 0, 101, 100, 0.8))
    metrics = score(catalog, results, max_detections=100)
    assert (metrics["AP50"], metrics["VOC_mAP"]) == (1.0, 0.5)


@pytest.mark.parametrize(
    ("iou", "all_point", "eleven_point"), [(0.3, 0.2456866804, 0.2683982683), (0.5, 0.0222222222, 0.0303030303)]
)
def test_voc_figures_equal_the_published_ones(real_data, iou, all_point, eleven_point):
    def lines(folder):
        files = sorted((real_data / "metrics" / "voc" / folder).iterdir())
        return [[[*map(float, line.split()[1:])] for line in file.read_text().strip().splitlines()] for file in files]

    catalog = catalog_of([[(0, x, y, x + w + 1, y + h + 1) for x, y, w, h in image] for image in lines("gts")])
    results = results_of(
        *((at, 0, x, y, x + w + 1, y + h + 1, s) for at, image in enumerate(lines("dets")) for s, x, y, w, h in image)
    )
    figures = voc_figures(catalog, results, iou)
    assert (figures["VOC_AP"][0], figures["VOC07_AP"][0]) == pytest.approx((all_point, eleven_point), abs=1e-9)


def test_results_do_not_depend_on_the_order_in_which_images_arrive():
    def found(count):
        return Detections(torch.rand(count, 4), torch.rand(count), torch.arange(count), torch.zeros(count, 0))

    results = Results.from_detections({5: found(2), 0: found(0), 3: found(1)})
    np.testing.assert_array_equal(results.images, [3, 5, 5])
    np.testing.assert_array_equal(results.labels, [0, 0, 1])
