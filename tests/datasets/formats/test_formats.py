"""An untidy label file gives the boxes of its clean twin, or a message that names the cause."""

import json
import re

import numpy as np
import pytest
from pycocotools import mask as masks

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.findings import Kind
from frcnn.datasets.formats import text
from frcnn.errors import UserError
from tests.datasets import exports as x
from tests.datasets.exports import ALL, CLASSES, TRAIN, VAL


def each(table, **changes):
    """Sets fields in every row of a COCO table, from the row; None removes the field."""

    def change(labels):
        for row in labels[table]:
            row.update({key: value(row) if callable(value) else value for key, value in changes.items()})
            for key in [key for key in changes if changes[key] is None]:
                del row[key]

    return change


def outline(row):
    left, top, width, height = row["bbox"]
    return [[left, top, left + 1, top, left, top + 1], [left + width, top + height, left + 2, top + 2, left, top + 2]]


def packed_mask(row):
    left, top, width, height = row["bbox"]
    pixels = np.zeros((130, 140), np.uint8, order="F")
    pixels[top : top + height, left : left + width] = 1
    return {"size": [130, 140], "counts": masks.encode(pixels)["counts"].decode()}


def plain_mask(row):
    left, top, width, height = row["bbox"]
    runs = [130 * left + top, *[height, 130 - height] * width]
    return {"size": [130, 140], "counts": [*runs, 0, 130 * 140 - sum(runs)]}


UNTIDY_COCO = {
    "no area or iscrowd": [each("annotations", area=None, iscrowd=None)],
    "no sizes": [each("images", width=None, height=None)],
    "sizes of 0": [each("images", width=0, height=0)],
    "sizes as text": [each("images", width=lambda row: str(row["width"]), height=lambda row: f"{row['height']}.0")],
    "repeated annotation ids": [each("annotations", id=0)],
    "ids as text on one side": [each("annotations", image_id=lambda row: str(row["image_id"]))],
    "ids as floats": [each("categories", id=lambda row: float(row["id"]))],
    "ids as words": [
        each("images", id=lambda row: f"img-{row['id']}"),
        each("annotations", image_id=lambda row: f"img-{row['image_id']}"),
    ],
    "huge ids": [
        each("images", id=lambda row: row["id"] + 2**70),
        each("annotations", image_id=lambda row: row["image_id"] + 2**70),
    ],
    "numbers as text": [each("annotations", bbox=lambda row: [f"{v},0" for v in row["bbox"]], iscrowd="0", area="9")],
    "bbox as one text": [each("annotations", bbox=lambda row: str(row["bbox"]))],
    "polygons only": [each("annotations", segmentation=outline, bbox=None)],
    "polygons and an empty bbox": [each("annotations", segmentation=outline, bbox=[])],
    "masks only": [each("annotations", segmentation=packed_mask, bbox=None)],
    "plain masks only": [each("annotations", segmentation=plain_mask, bbox=None)],
    "backslashes": [each("images", file_name=lambda row: f"..\\images\\{row['file_name']}")],
    "another machine": [each("images", file_name=lambda row: f"C:\\Users\\jo\\train\\{row['file_name']}")],
    "another case": [each("images", file_name=lambda row: row["file_name"].upper())],
    "another extension": [each("images", file_name=lambda row: row["file_name"].replace("jpg", "png"))],
    "no extension": [each("images", file_name=lambda row: row["file_name"][:-4])],
    "spaces around names": [each("categories", name=lambda row: f" {row['name']} ")],
    "shuffled": [lambda labels: [table.reverse() for table in labels.values()]],
    "repeated rows": [lambda labels: [labels[key].extend(labels[key][:2]) for key in ("images", "categories")]],
    "unused background": [lambda labels: labels["categories"].append({"id": 0, "name": "_background_"})],
    "unused category 0": [lambda labels: labels["categories"].append({"id": 0, "name": "objects"})],
    "placeholder named as a class": [
        each("categories", supercategory="cat"),
        lambda labels: labels["categories"].insert(0, {"id": 0, "name": "cat", "supercategory": "none"}),
    ],
}


@pytest.fixture
def root(tmp_path):
    x.put_images(tmp_path / "images", ALL)
    return tmp_path


@pytest.mark.parametrize("name", UNTIDY_COCO)
def test_untidy_coco(name, root):
    labels = x.coco(ALL)
    for change in UNTIDY_COCO[name]:
        change(labels)
    x.put(root / "labels.json", labels)
    dataset = x.load(root)
    assert x.contents(*dataset.splits.values()) == x.expected(ALL)
    assert (dataset.classes, dataset.splits["val"].class_ids) == (CLASSES, (1, 2, 3))
    assert not dataset.splits["train"].ignored.any()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_coco_encodings(encoding, root):
    x.put(root / "pets.json", json.dumps(x.coco(ALL)).replace('cat"', 'Käfer"'), encoding)
    assert x.load(root).classes == ("Käfer", "dog", "traffic light")


def test_each_split_keeps_its_own_ids_and_classes_match_by_name(root):
    x.put(root / "train.json", x.coco(TRAIN, first_id=0))
    x.put(root / "val.json", x.coco(VAL, classes=("bird", *CLASSES[::-1]), first_id=10))
    train, val = x.load(root).splits.values()
    assert (x.contents(train), x.contents(val)) == (x.expected(TRAIN), x.expected(VAL))
    assert train.classes == val.classes == (*CLASSES, "bird")
    assert (train.class_ids, val.class_ids) == ((0, 1, 2, 10), (13, 12, 11, 10))
    assert val.image_ids.tolist() == [10, 11, 12]


def test_crowd_flags_and_areas_are_kept_without_images(tmp_path):
    labels = x.coco(VAL)
    labels["annotations"][0] |= {"iscrowd": 1, "area": 12.5}
    labels["annotations"][1] |= {"iscrowd": "true"}
    config = {"val": str(x.put(tmp_path / "truth.json", labels))}
    val = open_dataset(config, splits=("val",), need_images=False).splits["val"]
    assert x.contents(val) == x.expected(VAL)
    assert val.ignored.tolist() == [True, True, False, False, False, False]
    assert val.areas[0] == 12.5


def test_a_rotated_box_becomes_the_box_around_it(root):
    labels = x.coco(ALL)
    labels["annotations"][0] |= {"bbox": [20, 25, 20, 10], "attributes": {"occluded": False, "rotation": 90.0}}
    x.put(root / "labels.json", labels)
    assert ("cat", 25, 20, 35, 40) in x.everything(root)[0][3]
    assert x.found(x.load(root), Kind.ROTATED_BOX) == ["a0.jpg"]

    turn = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
    put_voc(root)
    xml = x.voc(ALL[0]._replace(objects=(("cat", 20, 25, 40, 35),)))
    x.put(root / "annotations/a0.xml", xml.replace("</object>", turn))
    assert x.everything(root, format="voc")[0][3] == [("cat", 25, 20, 35, 40)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (each("images", id=1), "image id 1 stands for both"),
        (each("categories", id=1), "category id 1 stands for both"),
        (each("annotations", category_id=lambda row: row["category_id"] - 1), "category_id 0 is not among"),
        (each("annotations", image_id=99), "no annotation's image_id"),
        (each("annotations", bbox=[1, 2, 3]), "not a list of four numbers"),
        (each("annotations", bbox=[1, 2, "wide", 4]), "'wide' is not a number"),
        (each("images", id=None), "image number 1: an id is missing"),
        (lambda labels: labels.update(images=[1]), r"not COCO JSON.*images\[0\]"),
        (lambda labels: labels.update(annotations=[]), "no object to learn from"),
    ],
)
def test_coco_that_cannot_be_understood(change, message, root):
    labels = x.coco(ALL)
    change(labels)
    x.put(root / "labels.json", labels)
    with pytest.raises(UserError, match=message):
        x.load(root)


@pytest.mark.parametrize("damaged", ["", "not json", '{"info": {', '{"images": [{"id": 1},\n]}', "[" * 100_000])
def test_a_damaged_split_is_named_and_not_replaced_by_a_held_out_one(damaged, root):
    x.put(root / "train.json", x.coco(TRAIN))
    x.put(root / "val.json", damaged)
    with pytest.raises(UserError, match=r"val\.json: "):
        x.load(root)


def test_deep_nesting_and_huge_files_are_refused(root):
    x.put(root / "labels.json", json.dumps(x.coco(ALL))[:-1] + ', "info": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(UserError, match="nested too deeply"):
        x.load(root)
    with (root / "labels.json").open("ab") as file:
        file.truncate(text.MAX_DATASET_FILE_BYTES + 1)  # sparse
    with pytest.raises(UserError, match="larger than the limit of 16,384 MiB"):
        x.load(root)


PART = "<part><name>head</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>"
UNTIDY_VOC = {
    "decimal point": (r"(\d)</([xy]m)", r"\1.00</\2"),
    "decimal comma": (r"(\d)</([xy]m)", r"\1,0</\2"),
    "tag order": (r"(<xmin>.*?</ymin>)(.*?</ymax>)", r"\2\1"),
    "name last": (r"(<name>.*?</name>)(.*?</bndbox>)", r"\2\1"),
    "no size": (r"<size>.*</size>", ""),
    "size 0": (r"(<width>|<height>)\d+", r"\g<1>0"),
    "empty tags": (r"<(difficult|width|height|depth|filename)>.*?</\1>", r"<\1/>"),
    "no difficult": (r"<difficult>0</difficult>", ""),
    "unspecified difficult": (r"<difficult>0", "<difficult>Unspecified"),
    "wrong filename": (r"<filename>\w+", "<filename>a1"),
    "parts": ("<object>", "<object>" + PART),
    "attributes": ("<object>", "<object><attributes><attribute><name>age</name></attribute></attributes>"),
    "bare ampersand": ("<size>", "<path>C:/R&D/Tom & Jerry&amp;&nbsp;</path><size>"),
    "spaces": (r">([^<\n]+)<", r">\n\t \1 \n<"),
    "empty object": ("</annotation>", "<object></object></annotation>"),
    "namespace": ("<annotation>", '<annotation xmlns="urn:voc" verified="yes">'),
    "blank line first": (r"\A", '\n<?xml version="1.0" encoding="utf8"?>\n<!-- boxes -->'),
    "capitals": ("bndbox>", "BndBox>"),
}


def put_voc(root, change=lambda xml: xml, encoding="utf-8"):
    for scene in ALL:
        x.put(root / f"annotations/{scene.stem}.xml", change(x.voc(scene)), encoding)


@pytest.mark.parametrize("name", UNTIDY_VOC)
def test_untidy_voc(name, root):
    pattern, replacement = UNTIDY_VOC[name]
    put_voc(root, lambda xml: re.sub(pattern, replacement, xml))
    dataset = x.load(root)
    assert x.contents(*dataset.splits.values()) == x.expected(ALL)
    assert not dataset.splits["train"].ignored.any()


@pytest.mark.parametrize(
    ("declared", "actual", "name"),
    [
        ("GB2312", "gbk", "猫"),
        ("GB2312", "gbk", "貓"),
        ("GB2312", "utf-8", "猫"),
        ("GB2312", "gbk", "猫头鹰"),
        ("GB2312", "gbk", "鱼"),
        ("Shift_JIS", "cp932", "ねこ"),
        ("ISO-8859-1", "latin-1", "Käfer"),
        ("UTF-16", "utf-16", "猫"),
        ("UTF-16", "utf-8", "猫"),
        ("UTF-8", "utf-8-sig", "猫"),
    ],
)
def test_voc_encodings(declared, actual, name, root):
    put_voc(root, lambda xml: f'<?xml version="1.0" encoding="{declared}"?>' + xml.replace("cat", name), actual)
    assert set(x.load(root).classes) == {name, "dog", "traffic light"}


def test_an_undeclared_encoding_matters_only_in_a_name(root):
    put_voc(root, lambda xml: xml.replace("<size>", "<path>D:/数据/图片</path><size>"), "gbk")
    assert x.everything(root) == x.expected(ALL)
    assert not x.found(x.load(root), Kind.GUESSED_ENCODING)
    put_voc(root, lambda xml: xml.replace("cat", "猫和狗"), "gbk")
    dataset = x.load(root)
    assert set(dataset.classes) == {"猫和狗", "dog", "traffic light"}
    assert "which gives 猫和狗" in dataset.describe()


def test_voc_finds_an_image_by_its_recorded_name_only_if_none_has_its_own(root):
    put_voc(root)
    (root / "annotations/a0.xml").rename(root / "annotations/first.xml")
    (root / "annotations/a1.xml").rename(root / "annotations/a1.jpg.xml")
    x.picture(TRAIN[0]).save(root / "images/a2.png")
    assert x.everything(root) == x.expected(ALL)
    x.put(root / "annotations/lost.xml", x.voc(VAL[0]))
    assert x.found(x.audit(root), Kind.MISSING_IMAGE) == ["lost.xml"]


def test_voc_counts_from_one_and_difficult_is_ignored(root):
    put_voc(root, lambda xml: re.sub(r"<xmin>\d+", "<xmin>0", xml).replace("<difficult>0", "<difficult>1", 1))
    dataset = x.load(root)
    train = dataset.splits["train"]
    assert (train.boxes[:, 0] == 0).all()
    assert train.is_voc
    assert train.ignored.tolist() == [True, False] * len(train)
    assert not x.found(dataset, Kind.CLIPPED_BOX)


LAUGHS = '<!DOCTYPE a [<!ENTITY a "ha"><!ENTITY b "&a;&a;&a;&a;">]><annotation><filename>&b;</filename></annotation>'


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ("<annotation>\n<object></annotation>", "malformed XML at line 2"),
        ("", "malformed XML"),
        (LAUGHS, "entities"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "a1.xml">]><annotation>&e;</annotation>', "entities"),
        ("<annotation>" + "<a>" * 5000, "nested deeper"),
        (x.voc(TRAIN[0]).replace("cat", ""), "object number 1: its <name> is missing"),
        (x.voc(TRAIN[0]).replace("<xmax>", "<xmax>ca. "), "object number 1: 'ca. "),
        ("<html/>", "it is not VOC XML"),
    ],
)
def test_voc_that_cannot_be_understood(xml, message, root):
    put_voc(root)
    x.put(root / "annotations/a0.xml", xml)
    with pytest.raises(UserError, match=rf"a0\.xml: .*{message}"):
        x.load(root)


def polygon(line):
    label, cx, cy, w, h = map(float, line.split())
    return f"{label:.0f} {cx - w / 2} {cy} {cx} {cy - h / 2} {cx + w / 2} {cy} {cx} {cy + h / 2}"


UNTIDY_YOLO = {
    "windows": lambda line: f" {line} \r\n\r",
    "tabs": lambda line: line.replace(" ", "\t"),
    "decimal comma": lambda line: line.replace(".", ","),
    "commas": lambda line: line.replace(" ", ","),
    "commas and spaces": lambda line: line.replace(" ", ", "),
    "numpy": lambda line: " ".join(f"{float(field):.18e}" for field in line.split()),
    "scores": lambda line: line + " 0.87",
    "polygons": polygon,
}


def put_yolo(root, change=lambda line: line, encoding="utf-8"):
    for scene in ALL:
        x.put(root / f"labels/{scene.stem}.txt", "\n".join(map(change, x.yolo(scene).splitlines())), encoding)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", UNTIDY_YOLO)
def test_untidy_yolo(name, encoding, root):
    put_yolo(root, UNTIDY_YOLO[name], encoding)
    x.put(root / "classes.txt", " \r\n".join(CLASSES) + "\r\n\r\n", encoding)
    assert x.everything(root) == x.expected(ALL)


def test_yolo_key_points_are_not_a_polygon(root):
    put_yolo(root, lambda line: line + " 0.01 0.01 2 0.99 0.99 2")
    x.put(root / "data.yaml", f"kpt_shape: [2, 3]\nnames: {list(CLASSES)}")
    assert x.everything(root) == x.expected(ALL)


def test_yolo_class_names(root):
    put_yolo(root, lambda line: line.replace("1", "10", 1) if line[0] == "1" else line)
    val = x.load(root).splits["val"]
    assert (val.classes, val.class_ids) == (("0", "2", "10"), (0, 2, 10))
    x.put(root / "data.yaml", "names:\n  10: 1.10\n  0: no\n  2: 007")
    assert x.load(root).classes == ("no", "007", "1.10")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("classes.txt", "cat\ndog\n", "class 2 has no name in classes.txt"),
        ("classes.txt", "cat\n\ndog\nlight", "line 2 is empty"),
        ("data.yaml", "names: [cat, dog", r"data\.yaml: malformed YAML at line 1"),
        ("labels/a0.txt", "0 0.5 0.5 0.2", r"a0\.txt: line 1: it has 4 fields"),
        ("labels/a0.txt", "0 30 30 60 60", r"a0\.txt: .*not normalised"),
        ("labels/a0.txt", "0.5 0.5 0.2 0.2 1", "'0.5' is not a class number"),
    ],
)
def test_yolo_that_cannot_be_understood(file, content, message, root):
    put_yolo(root)
    x.put(root / file, content)
    with pytest.raises(UserError, match=message):
        x.load(root)


def test_image_lines_with_empty_images_and_a_line_for_each_box(root):
    single = [scene._replace(objects=(each,)) for scene in ALL[1:] for each in scene.objects]
    x.put(root / "annotations.txt", "images/a0.jpg\n" + x.image_lines(single, "images/"))
    x.put_names(root / "classes.txt")
    assert x.everything(root) == x.expected([ALL[0]._replace(objects=()), *ALL[1:]])
    x.put(root / "annotations.txt", x.image_lines(ALL[1:]) + "a0.jpg 1,2,30,40,0 5,6,7\n")
    with pytest.raises(UserError, match="line 8: '5,6,7' is not x1,y1,x2,y2,class"):
        x.load(root)
