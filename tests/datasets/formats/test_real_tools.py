"""Each kind of `labels=` goes into the real tool and out again, and is then read for training."""

import io
import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from frcnn.datasets.formats.writers import LabelFolder
from frcnn.runs.outputs import OutputFolder
from tests.datasets import exports as x
from tests.inference.drafts import write_drafts

pytestmark = pytest.mark.slow

DATUMARO = "datumaro==1.13.12"
WITH_DATUMARO = Path(__file__).with_name("with_datumaro.py")
CLASSES = ("cat", "traffic light", "Möwe")
NAMES = ("a.jpg", "cam.1.2024.jpg", "März (2).jpg", "b+c&d.jpg", "e.jpg", "f.jpg", "whole.jpg", "empty.jpg")


def scenes(digits):
    rng, made = np.random.default_rng(0), []
    for index, name in enumerate(NAMES):
        width, height = 200 + 13 * index, 150 - 7 * index
        boxes = np.hstack([rng.uniform(0, 40, (3, 2)), rng.uniform(50, 100, (3, 2))]).round(digits).tolist()
        objects = tuple((label, *box) for label, box in zip(CLASSES, boxes, strict=True))
        special = {"whole.jpg": (("cat", 0, 0, width, height),), "empty.jpg": ()}
        made.append(x.Scene(name, width, height, special.get(name, objects)))
    return made


def written(how, kind, folder):
    """The folder of labels in `folder`, and what it should hold."""
    truth = scenes(0 if (how, kind) == ("drafts", "voc") else 2)
    data = folder.with_name(f"{folder.name}-data")
    x.put_images(data, truth)
    if how == "drafts":
        return write_drafts(data, folder, kind, truth, CLASSES), truth
    x.put(data / "labels.json", x.coco(truth, classes=CLASSES, first_id=0))
    LabelFolder(OutputFolder(folder), kind).write(x.load(data))
    return folder / kind, truth


def assert_same(found, truth, within=0.01):
    """`found` has each image's stem with its objects."""
    assert sorted(stem for stem, _ in found) == sorted(scene.stem for scene in truth)
    for scene in truth:
        objects, wanted = sorted(map(tuple, dict(found)[scene.stem])), sorted(scene.objects)
        assert [each[0] for each in objects] == [each[0] for each in wanted], scene.name
        np.testing.assert_allclose([each[1:] for each in objects], [each[1:] for each in wanted], atol=within, rtol=0)


def trained_on(root):
    """Label Studio puts a checksum before the names of the images that it exports."""
    return [(re.sub("^[0-9a-f]{8}__", "", stem), objects) for stem, _, _, objects in x.everything(root)]


DATUMARO_CASES = [(how, kind) for how in ("drafts", "converted") for kind in ("coco", "voc", "yolo")]


@pytest.fixture(scope="module")
def through_datumaro(install_tool, tmp_path_factory):
    """For each case, the folder of Datumaro's exports and the truth."""
    top, jobs, results = tmp_path_factory.mktemp("datumaro"), [], {}
    for how, kind in DATUMARO_CASES:
        path, truth = written(how, kind, top / f"{how}-{kind}")
        if (how, kind) == ("drafts", "coco"):  # CVAT takes this file alone, and hands it to Datumaro in such a folder
            (path / "annotations").mkdir()
            path = shutil.move(path / "annotations.json", path / "annotations/default.json")
        results[how, kind] = top / f"{how}-{kind}-out", truth
        jobs.append([str(path), "coco_instances" if kind == "coco" else kind, str(results[how, kind][0])])
    subprocess.run([install_tool(DATUMARO) / "python", "-I", WITH_DATUMARO, json.dumps(jobs)], check=True)
    return results


@pytest.mark.parametrize(("how", "kind"), DATUMARO_CASES)
def test_datumaro_sees_each_box_where_it_is(how, kind, through_datumaro):
    out, truth = through_datumaro[how, kind]
    assert_same([(name, boxes) for name, _, boxes in json.loads((out / "seen.json").read_bytes())], truth)


@pytest.mark.parametrize("export", ["coco_instances", "voc", "yolo", "cvat"])
@pytest.mark.parametrize(("how", "kind"), DATUMARO_CASES)
def test_what_datumaro_exports_again_has_the_same_boxes(how, kind, export, through_datumaro):
    out, truth = through_datumaro[how, kind]
    assert_same(trained_on(out / export), truth)


@pytest.fixture(scope="module", params=["drafts", "converted"])
def project(request, label_studio):
    """Made as the docs say, with each draft accepted as it is. Gives its address, our folder and the truth."""
    call = label_studio.call
    folder, truth = written(request.param, "labelstudio", label_studio.document_root / f"round of {request.param}")
    config = (folder / "label_config.xml").read_text(encoding="utf-8")
    number = call("POST", "/api/projects", json={"title": request.param, "label_config": config}).json()["id"]
    call("POST", "/api/storages/localfiles", json={"project": number, "path": str(folder / "images")})
    for file in folder.glob("*.json"):
        call("POST", f"/api/projects/{number}/import", files={"file": (file.name, file.read_bytes())})
    for prediction in call("GET", f"/api/predictions?project={number}").json():
        call("POST", f"/api/tasks/{prediction['task']}/annotations", json={"result": prediction["result"]})
    return f"/api/projects/{number}", folder, truth


def test_label_studio_shows_each_image(project, label_studio):
    address, _, truth = project
    tasks = label_studio.call("GET", f"{address}/export?exportType=JSON").json()
    shown = [label_studio.call("GET", task["data"]["image"]).content for task in tasks]
    assert sorted(shown) == sorted(map(x.jpeg, truth))


@pytest.mark.parametrize("export", ["JSON", "JSON_MIN"])
def test_label_studios_json_trains_when_it_is_saved_beside_the_images(export, project, label_studio, tmp_path):
    address, folder, truth = project
    copy = shutil.copytree(folder.parent, tmp_path / folder.parent.name)
    for file in [*copy.glob("*/train.json"), *copy.glob("*/val.json")]:  # drafts stay, and give way
        file.unlink()
    x.put(copy / "project-1-at-2026.json", label_studio.call("GET", f"{address}/export?exportType={export}").content)
    assert_same(trained_on(copy), truth)
    assert "has a model's drafts" not in x.load(copy).describe()


@pytest.mark.parametrize("export", ["COCO_WITH_IMAGES", "YOLO_WITH_IMAGES"])
def test_label_studios_other_exports_have_the_same_boxes(export, project, label_studio, tmp_path):
    address, _, truth = project
    archive = label_studio.call("GET", f"{address}/export?exportType={export}").content
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path)
    assert_same(trained_on(tmp_path), truth)
