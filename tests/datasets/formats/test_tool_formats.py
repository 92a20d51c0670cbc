"""The labelling tools' own formats: their layouts, each kind of shape, and what is refused."""

import base64
import io
import json
import math
import re
import zlib

import pytest
from PIL import Image

from frcnn.datasets.findings import Kind
from frcnn.errors import UserError
from tests.datasets import exports as x
from tests.datasets import tool_files as files
from tests.datasets.exports import ALL, TEST, TRAIN, VAL
from tests.datasets.tool_files import WRITERS

SCENE = x.Scene("p.jpg", 200, 100, ())
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}


def by_split(root, **settings):
    dataset = x.audit(root, **settings)
    assert not dataset.errors()
    return {split: x.contents(catalog) for split, catalog in dataset.splits.items()}


def expected(splits):
    return {split: x.expected(some) for split, some in splits.items()}


def one_image(root, **settings):
    x.put_images(root, [SCENE])
    return x.audit(root, val=".", train=".", **settings)


def objects(dataset):
    return x.contents(dataset.splits["val"])[0][3]


@pytest.mark.parametrize("name", WRITERS)
def test_a_folder_for_each_split(name, tmp_path):
    splits = SPLITS | {"train": [*TRAIN, SCENE]}
    for split, some in splits.items():
        x.put_images(tmp_path / split, some)
        WRITERS[name](tmp_path / split, some)
    assert by_split(tmp_path) == expected(splits)
    assert by_split(None, train=str(tmp_path / "train"), val=str(tmp_path / "val"))["val"] == x.expected(VAL)


@pytest.mark.parametrize("name", WRITERS)
def test_an_export_beside_the_tools_own_files_is_what_is_read(name, tmp_path):
    x.put_voc(tmp_path, tmp_path, ALL)
    WRITERS[name](tmp_path, [scene._replace(objects=scene.objects[:1]) for scene in TRAIN])
    dataset = x.load(tmp_path)
    assert x.contents(*dataset.splits.values()) == x.expected(ALL)
    (kind,) = re.findall(r"data\.format=(\w+)", dataset.describe())
    assert [len(each[3]) for each in x.everything(tmp_path, format=kind)] == [1] * len(TRAIN)


def test_the_format_and_single_files_can_be_named(tmp_path):
    x.put_voc(tmp_path, tmp_path, ALL)
    files.labelme(tmp_path, TRAIN)
    files.retinanet_csv(tmp_path, VAL)
    assert x.everything(tmp_path, format="labelme") == x.expected(TRAIN)
    assert x.everything(tmp_path, train="_annotations.csv") == x.expected(VAL)
    with pytest.raises(UserError, match="only a part of a dataset"):
        x.load(tmp_path, train="a0.json")
    with pytest.raises(UserError, match=r"data\.format=labelmee is not valid.*labelme"):
        x.load(tmp_path, format="labelmee")


@pytest.mark.parametrize("name", ["cvat", "tensorflow_csv", "via_project", "label_studio", "kitti", "labelme"])
def test_a_split_that_was_never_fetched_is_named_and_not_replaced(name, tmp_path):
    for split in ("train", "val"):
        x.put_images(tmp_path / split / "images", SPLITS[split])
        WRITERS[name](tmp_path / split / "labels", SPLITS[split])
    for file in (tmp_path / "val/labels").iterdir():
        x.put(file, x.LFS_POINTER)
    with pytest.raises(UserError, match="git lfs pull"):
        x.load(tmp_path)


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "circle", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "old", "points": [[10, 20], [30, 5], [25, 40]]},
        {"label": "parts", "shape_type": "polygon", "group_id": 1, "points": [[0, 0], [9, 0], [9, 9]]},
        {"label": "parts", "shape_type": "polygon", "group_id": 1, "points": [[20, 20], [29, 20], [29, 39]]},
        {"label": "turned", "shape_type": "rotation", "points": [[5, 0], [9, 4], [4, 9], [0, 5]], "difficult": True},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
        {"label": "_background_", "points": [[10, 20], [30, 5], [25, 40]]},
    ]
    x.put(tmp_path / "p.json", files.labelme_file(SCENE, shapes))
    dataset = one_image(tmp_path)
    wanted = [("circle", 45, 45, 55, 55), ("old", 10, 5, 30, 40), ("parts", 0, 0, 29, 39), ("turned", 0, 0, 9, 9)]
    assert objects(dataset) == wanted
    assert dataset.splits["val"].ignored.tolist() == [False, False, False, True]
    assert x.found(dataset, Kind.SHAPE_WITHOUT_AREA) == x.found(dataset, Kind.ROTATED_BOX) == ["p.json"]


def test_cvat_shapes(tmp_path):
    shapes = """
        <box label="box" xtl="20" ytl="25" xbr="40" ybr="35" rotation="90.00"/>
        <ellipse label="ellipse" cx="50" cy="50" rx="20" ry="10" rotation="90.00"/>
        <mask label="mask" rle="0, 12" left="7" top="8" width="3" height="4"/>
        <polygon label="polygon" points="1.5,2;9,3;4,8" group_id="3"/>
        <polygon label="polygon" points="20,20;30,20;30,25" group_id="3"/>
        <polyline label="lane" points="1,2;9,3"/><tag label="night"/>"""
    x.put(tmp_path / "annotations.xml", files.cvat_file(files.cvat_image(SCENE, shapes=shapes)))
    wanted = [("box", 25, 20, 35, 40), ("ellipse", 40, 30, 60, 70), ("mask", 7, 8, 10, 12), ("polygon", 1.5, 2, 30, 25)]
    assert objects(one_image(tmp_path)) == wanted


def test_a_cvat_project_has_its_splits_in_one_file(tmp_path):
    splits = {split: [each.named(f"{n}.jpg") for n, each in enumerate(some)] for split, some in SPLITS.items()}
    images = ""
    for subset, some in zip(("Train", "Validation", "Test"), splits.values(), strict=True):
        x.put_images(tmp_path / "images" / subset, some)
        images += "".join(files.cvat_image(scene, f'subset="{subset}"') for scene in some)
    x.put(tmp_path / "annotations.xml", files.cvat_file(images))
    assert by_split(tmp_path) == by_split(tmp_path, train="annotations.xml") == expected(splits)
    assert by_split(tmp_path, val="Test")["val"] == x.expected(splits["test"])


def test_label_studio_shapes(tmp_path):
    def result(kind, **value):
        return files.studio_result(SCENE, value, kind)

    results = [
        result("rectanglelabels", x=25, y=20, width=20, height=10, rotation=90, rectanglelabels=["turned"]),
        result("polygonlabels", points=[[5, 10], [10, 40], [15, 20]], polygonlabels=["polygon"]),
        result("ellipselabels", x=50, y=50, radiusX=10, radiusY=5, rotation=0, ellipselabels=["ellipse"]),
        result("rectangle", x=0, y=0, width=10, height=10) | {"id": "r"},
        result("labels", x=0, y=0, width=10, height=10, labels=["apart"]) | {"id": "r"},
        result("keypointlabels", x=5, y=5, width=0.3, keypointlabels=["nose"]),
        result("choices", choices=["night"]),
    ]
    x.put(tmp_path / "export.json", [files.studio_task(SCENE, results)])
    wanted = [("apart", 0, 0, 20, 10), ("ellipse", 80, 45, 120, 55), ("polygon", 10, 10, 30, 40)]
    assert objects(one_image(tmp_path)) == [*wanted, ("turned", 40, 20, 50, 60)]


def test_label_studio_takes_one_finished_annotation_of_each_image(tmp_path):
    x.put_images(tmp_path, ALL)
    tasks = [files.studio_task(scene) for scene in ALL]
    tasks[0]["predictions"] = tasks[0].pop("annotations")
    tasks[1]["annotations"][0]["was_cancelled"] = True
    tasks[2]["annotations"] = [tasks[2]["annotations"][0] | {"ground_truth": True}, {"result": []}]
    tasks[3]["data"]["image"] = f"/data/upload/1/0a1b2c3d-{ALL[3].name}"
    x.put(tmp_path / "export.json", tasks)
    assert x.everything(tmp_path) == x.expected(ALL[2:])
    assert x.found(x.load(tmp_path), Kind.SEVERAL_ANNOTATIONS) == ["a2.jpg"]


def test_via_shapes_and_the_attribute_that_is_the_class(tmp_path):
    shapes = [
        {"name": "circle", "cx": 50, "cy": 50, "r": 5},
        {"name": "ellipse", "cx": 50, "cy": 50, "rx": 20, "ry": 10, "theta": math.pi / 2},
        {"name": "polygon", "all_points_x": [1, 9, 4], "all_points_y": [2, 3, 8]},
    ]

    def put(attributes):
        regions = [{"shape_attributes": shape, "region_attributes": attributes} for shape in shapes]
        x.put(tmp_path / "via.json", {"p.jpg1": {"filename": "p.jpg", "regions": regions}})

    put({})
    assert objects(one_image(tmp_path)) == [
        ("object", 1, 2, 9, 8),
        ("object", 40, 30, 60, 70),
        ("object", 45, 45, 55, 55),
    ]
    put({"name": "Socrates", "type": {"human": True, "cup": False}})
    with pytest.raises(UserError, match=r"data\.class_field=name .* or data\.class_field=type"):
        one_image(tmp_path)
    assert one_image(tmp_path, class_field="type").classes == ("human",)


@pytest.mark.parametrize(
    "text",
    [
        "p.jpg,200,100,cat,10,20,50.5,60\n",
        "Boxes of May\n\nFile Name;Label;X Min;Y Min;X Max;Y Max\np.jpg;cat;10;20;50,5;60\n;;;;;\n",
        "p.jpg;10,0;20,0;50,5;60,0;cat\r",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,10,20,40.5,40,p.jpg,200,100",
        '"image"\t"xmin"\t"ymin"\t"xmax"\t"ymax"\t"label"\n"p.jpg"\t10\t20\t50.5\t60\t"cat"',
        ",image, x, y, width, height, class\n0,p.jpg, 10, 20, 40.5, 40, cat",
    ],
)
def test_tables(text, tmp_path):
    x.put(tmp_path / "boxes.csv", text, "utf-8-sig")
    assert objects(one_image(tmp_path)) == [("cat", 10, 20, 50.5, 60)]


def test_five_numbers_without_a_header_get_a_warning(tmp_path):
    x.put(tmp_path / "boxes.csv", "p.jpg,10,20,50,60,3")
    dataset = one_image(tmp_path)
    assert objects(dataset) == [("3", 10, 20, 50, 60)]
    assert x.found(dataset, Kind.OPEN_CONVENTION) == ["boxes.csv"]


def test_a_tables_splits_and_class_column(tmp_path):
    x.put_images(tmp_path, ALL + TEST)
    rows = [(each.name, split, *box) for split, some in SPLITS.items() for each, *box in files.boxes(some)]
    x.put(tmp_path / "boxes.csv", "image,split,species,x1,y1,x2,y2\n" + files.table(rows))
    with pytest.raises(UserError, match=r"data\.class_field=species"):
        x.load(tmp_path)
    assert by_split(tmp_path, class_field="species") == expected(SPLITS)


def test_kittis_own_layout_and_unlabelled_regions(tmp_path):
    x.put_images(tmp_path / "training/image_2", ALL)
    x.put_images(tmp_path / "testing/image_2", [TEST[0].named("a0.jpg")])
    files.kitti(tmp_path / "training/label_2", ALL)
    for scene in ALL:
        x.put(tmp_path / f"training/calib/{scene.stem}.txt", "P0: 7.07e+02 0 6.04e+02 0 0 7.07e+02 1.8e+02 0 0 0 1 0")
    for split, some in {"train": TRAIN, "val": VAL, "test": TRAIN[:1]}.items():
        x.put_list(tmp_path / f"ImageSets/{split}.txt", some)
    assert by_split(tmp_path) == expected({"train": TRAIN, "val": VAL})
    with (tmp_path / "training/label_2/b0.txt").open("a") as file:
        file.write("DontCare -1 -1 -10 5 6 20 30 -1 -1 -1 -1000 -1000 -1000 -10\n")
    val = x.load(tmp_path).splits["val"]
    assert val.classes == x.CLASSES
    assert sorted(val.labels[val.ignored]) == [0, 1, 2]
    assert val.boxes[val.ignored].tolist() == [[5, 6, 20, 30]] * 3


def test_dota_rows(tmp_path):
    x.put(tmp_path / "labelTxt/p.txt", "50 10 90 50 50 90 10 50 storage tank 1\n1.0, 1, 9, 1, 9, 9, 1, 9, ship")
    dataset = one_image(tmp_path)
    assert objects(dataset) == [("ship", 1, 1, 9, 9), ("storage tank", 10, 10, 90, 90)]
    assert dataset.splits["val"].ignored.tolist() == [True, False]


def test_a_supervisely_project_joins_its_datasets_and_reads_bitmaps(tmp_path):
    x.put(tmp_path / "meta.json", {"classes": [{"title": "cat", "shape": "any"}], "tags": []})
    for name, some in (("ds0", TRAIN), ("ds1", [*VAL, SCENE])):
        x.put_images(tmp_path / name / "img", some)
        files.supervisely(tmp_path / name / "ann", some)
    Image.new("1", (30, 20), 1).save(png := io.BytesIO(), "PNG")
    bitmap = {"data": base64.b64encode(zlib.compress(png.getvalue())).decode(), "origin": [100, 7]}
    figure = {"classTitle": "cat", "geometryType": "bitmap", "bitmap": bitmap}
    x.put(tmp_path / "ds1/ann/p.jpg.json", files.supervisely_file(SCENE, [figure]))
    assert x.everything(tmp_path) == x.expected([*ALL, SCENE._replace(objects=(("cat", 100, 7, 130, 27),))])


BRUSH = files.studio_result(SCENE, {"rle": [0, 1], "brushlabels": ["cat"]})
ENTITY = '<!DOCTYPE a [<!ENTITY a "ha">]><annotations><version>&a;</version></annotations>'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", files.labelme_file(SCENE, [{"points": []}]), "shape number 1: it has no 'label'"),
        ("p.json", json.dumps(files.labelme_file(SCENE, []))[:-1] + ', "a": ' + "[" * 99_999, "nested too deeply"),
        ("export.json", [files.studio_task(SCENE, [BRUSH])], "region number 1: it is a brush mask"),
        ("annotations.xml", ENTITY, "entities"),
        ("annotations.xml", files.cvat_file("<a>" * 200), "nested deeper"),
        ("boxes.csv", "p.jpg,1,2,30,40,cat\np.jpg,1,2,x,40,cat", "line 2: 'x' is not a number"),
        ("boxes.csv", "p.jpg,1,2,30,40,cat\np.jpg,1,2,30,40,cat, big", "line 2: it has 7 cells"),
        ("boxes.csv", "p.jpg,n/a,2,30,40,cat\np.jpg,1,2,30,40,cat", "line 1: 'n/a' is not a number"),
        (
            "via.json",
            {"p": {"filename": "p.jpg", "regions": [{"shape_attributes": {"name": "star"}}]}},
            "'star' is not",
        ),
        ("p.txt", "gsd:1\n1 2 3 4 ship", "line 2: it has 5 fields, not DOTA's"),
    ],
    ids=range(10),
)
def test_what_cannot_be_understood_is_placed(name, content, message, tmp_path):
    x.put_images(tmp_path, [SCENE])
    x.put(tmp_path / name, content)
    with pytest.raises(UserError, match=rf"(?s){name}.*{message}"):
        x.load(tmp_path)
