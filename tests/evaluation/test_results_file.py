import dataclasses
import json

import numpy as np
import pytest

from frcnn.errors import UserError
from frcnn.evaluation.results_file import read_results, write_results
from tests.evaluation.cases import catalog_of, random_case

CATALOG = catalog_of([[], []], classes=["cat", "dög"], paths=["data/007.jpg", "data/b.jpg"])
RESULT = {"image_id": 2, "category_id": 2, "bbox": [10, 20, 30.5, 40], "score": 0.75}
PREDICTION = {"label": "dög", "score": 0.75, "box": [10, 20, 40.5, 60]}
WITH_OWN_IDS = {
    "images": [{"id": 1, "file_name": "C:\\photos\\b.jpg"}],
    "categories": [{"id": 0, "name": "dög"}],
    "annotations": [RESULT | {"image_id": 1, "category_id": 0}],
}


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8", **options):
        file = tmp_path / "results.json"
        file.write_text(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False), encoding)
        return read_results(file, CATALOG, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        [RESULT],
        [RESULT | {"image_id": "2", "category_id": 2.0, "bbox": ["10", "20", "30,5", "40"], "score": "0.75"}],
        [RESULT | {"image_id": "b", "category_id": "dög"}],
        [RESULT | {"image_id": 99, "file_name": "b.jpg"}],
        json.dumps(RESULT) + "\r\n",
        {"annotations": [RESULT]},
        WITH_OWN_IDS,
        [{"source": "b.jpg", "detections": [PREDICTION | {"label": "do\u0308g"}]}],
        {"source": "elsewhere/b.jpg", "frame": None, "detections": [PREDICTION]},
    ],
)
def test_every_spelling_gives_the_same_detection(read, content, encoding):
    results = read(content, encoding)
    assert (results.images.tolist(), results.labels.tolist()) == ([1], [1])
    assert (results.boxes.tolist(), results.scores.tolist()) == ([[10, 20, 40.5, 60]], [0.75])


def test_a_file_name_of_digits_is_not_taken_for_an_id(read):
    assert read([RESULT | {"image_id": "007"}]).images.tolist() == [0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "empty"),
        ('[{"image_id": 1,\n oops', "line 2"),
        ("[" * 100_000, "nested too deeply"),
        ([[1, 2, 3]], "not a JSON object"),
        ([RESULT, RESULT | {"image_id": 5}], "result number 2: image_id 5 is not among"),
        ([RESULT | {"category_id": 0}], r"category_id 0 is not among the labels' category ids \(1, 2\)"),
        ([RESULT | {"bbox": [1, 2, 3]}], "not four finite numbers"),
        ([RESULT | {"bbox": [9, 9, -3, 3]}], "negative width"),
        ([RESULT | {"bbox": [0.1, 0.2, 0.3, 0.4]}], "fractions and not pixels"),
        ([RESULT | {"score": float("nan")}], "not a finite number"),
        ([RESULT, {key: RESULT[key] for key in ("image_id", "category_id", "bbox")}], "number 2 has no score"),
        ({"hello": "world"}, "no image_id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_name_the_file_and_the_cause(read, content, expected):
    with pytest.raises(UserError, match=f"results.json.*{expected}"):
        read(content)


def test_corners_in_place_of_sizes_are_warned_about(read, capsys):
    read([RESULT | {"bbox": [300, 300, 350, 350]}])
    assert "two corners" in capsys.readouterr().out


def test_a_whole_file_of_corners_is_refused(read):
    with pytest.raises(UserError, match="two corners"):
        read([RESULT | {"bbox": [300, 300, 350, 350]}] * 10)


def test_other_classes_are_left_out_on_request(read):
    assert len(read([RESULT, RESULT | {"category_id": 9}], skip_other_classes=True)) == 1
    assert len(read([])) == 0


def test_written_results_read_back_the_same_under_ids_of_text(tmp_path):
    catalog, results = random_case(0)
    catalog = dataclasses.replace(catalog, image_ids=np.array(["1", "01", "c", "d", "e", "f"]), class_ids=("x", 0, 7))
    write_results(tmp_path / "r.json", catalog, results)
    np.testing.assert_equal(vars(read_results(tmp_path / "r.json", catalog)), vars(results))
