"""Every row, shape and image becomes a box, or is named among the findings, or stops the run."""

import math
import re

import pytest

from frcnn.datasets.findings import Kind
from frcnn.datasets.formats.labels import each_shape
from frcnn.datasets.formats.text import number, numbers
from frcnn.errors import UserError
from tests.datasets import exports as x
from tests.datasets import tool_files as files

SCENE = x.Scene("p.jpg", 2000, 100, ())
CAT = ("cat", 10, 20, 50, 60)
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
CAT_ROW = "p.jpg,cat,10,20,50,60\n"
KITTI = "{} 0 0 0 10 20 50 60 0 0 0 0 0 0 0"
BNDBOX = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>"
POLYGON = "<polygon><pt><x>10</x><y>20</y></pt><pt><x>50</x><y>30</y></pt><pt><x>20</x><y>60</y></pt></polygon>"
CVAT_CAT = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>'
PERCENT = {"x": 0.5, "y": 20, "width": 2, "height": 40, "rotation": 0}
VERTICES = [{"x": 0.5, "y": 20}, {"x": 2.5, "y": 20}, {"x": 2.5, "y": 60}]


def voc(*objects):
    return {"p.xml": f"<annotation>{''.join(f'<object>{each}</object>' for each in objects)}</annotation>"}


def cvat(shapes):
    return {"annotations.xml": files.cvat_file(files.cvat_image(SCENE, shapes=shapes))}


def labelme(**other):
    shapes = [{"label": "cat", "points": [[10, 20], [50, 60]]}, {"label": "dog", "points": [[1, 2], [9, 9]], **other}]
    return {"p.json": files.labelme_file(SCENE, shapes)}


def result(kind, region="a", control=None, **value):
    return files.studio_result(SCENE, value, kind) | {"id": region, "from_name": control or kind}


def studio(*results):
    return {"export.json": [files.studio_task(SCENE, list(results))]}


def minimal(**controls):
    return {"export.json": [{"ocr": "/data/upload/1/0a1b2c3d-p.jpg", "annotation_id": 1, **controls}]}


def coco(**fields):
    labels = x.coco([SCENE._replace(objects=(CAT,))])
    labels["annotations"][0] |= fields
    return {"labels.json": labels}


STUDIO_CAT = result("rectanglelabels", "cat", rectanglelabels=["cat"], **PERCENT)
SIZED = PERCENT | {"original_width": 2000, "original_height": 100}


@pytest.fixture
def read(tmp_path):
    def read(contents, **settings):
        x.put_images(tmp_path, [SCENE])
        for name, content in contents.items():
            x.put(tmp_path / name, content)
        return x.load(tmp_path, train=".", val=".", **settings)

    return read


def objects(dataset):
    return x.contents(dataset.splits["val"])[0][3]


ONE_CAT = {
    "a box's size beside the image's": {
        "a.csv": "file,width,height,class,x,y,box_w,box_h\np.jpg,2000,100,cat,10,20,40,40"
    },
    "a corner by name and a size": {"a.csv": "file,class,left,top,width,height\np.jpg,cat,10,20,40,40"},
    "two corners and the box's size": {"a.csv": "file,class,x1,y1,x2,y2,width,height\np.jpg,cat,10,20,50,60,40,40"},
    "a centre by name": {"a.csv": "file,class,cx,cy,w,h\np.jpg,cat,30,40,40,40"},
    "four corners": {"a.csv": "file,class,x1,y1,x2,y2,x3,y3,x4,y4\np.jpg,cat,30,20,50,40,30,60,10,40"},
    "thousands in the image's size": {"a.csv": 'p.jpg,"2,000",100,cat,10,20,50,60'},
    "three decimals after a comma": {"a.csv": "p.jpg;10,000;20,000;50,000;60,000;cat"},
    "joined tables in two orders": {"a.csv": HEADER + "ymin,xmin,ymax,xmax,class,filename\n20,10,60,50,cat,p.jpg"},
    "KITTI with a score": {"p.txt": KITTI.format("cat") + " 0.9"},
    "a VOC polygon": voc(f"<name>cat</name>{POLYGON}"),
    "the box of a mask": voc(
        "<name>cat</name><segm><box><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>60</ymax></box></segm>"
    ),
    "items in one object": voc(f"<item><name>cat</name>{BNDBOX}</item>"),
    "a closed vector": studio(result("vectorlabels", vertices=VERTICES, closed=True, vectorlabels=["cat"])),
    "a choice for each region": studio(result("choices", choices=["cat"], **PERCENT), result("rectangle", **PERCENT)),
    "a taxonomy": studio(result("rectangle", **PERCENT), result("taxonomy", taxonomy=[["pet", "cat"]], **PERCENT)),
    "a transcription": studio(
        result("rectangle", control="cat", **PERCENT), result("textarea", text=["hi"], **PERCENT)
    ),
    "a choice beside a label": studio(STUDIO_CAT, result("choices", "cat", choices=["asleep"], **PERCENT)),
    "JSON-MIN with separate labels": minimal(bbox=[SIZED], label=[SIZED | {"labels": ["cat"]}], transcription="hi"),
    "JSON-MIN without labels": minimal(cat=[SIZED]),
    "detectron2's corners": coco(bbox=[10, 20, 50, 60], bbox_mode=0),
}


@pytest.mark.parametrize("name", ONE_CAT)
def test_a_dialect_gives_the_plain_box(name, read):
    assert objects(read(ONE_CAT[name])) == [CAT]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("#2 screw", {"a.csv": "class,filename,xmin,ymin,xmax,ymax\n#2 screw,p.jpg,10,20,50,60"}),
        ("#2 screw", {"p.txt": KITTI.format("#2 screw")}),
        ("limit 30", {"p.txt": KITTI.format("limit 30")}),
        ("limit 30", {"p.txt": KITTI.format("limit 30") + " 0.9"}),
        ("type 1", {"p.txt": KITTI.format("type 1")}),
        ("type 1", {"p.txt": "10 20 50 20 50 60 10 60 type 1 0"}),
    ],
)
def test_a_class_may_look_like_a_comment_or_end_in_a_number(name, contents, read):
    assert objects(read(contents)) == [(name, *CAT[1:])]


@pytest.mark.parametrize("labels", ["#1.jpg,10,20,50,60,cat", "#1.jpg 10,20,50,60,cat"])
def test_an_image_may_look_like_a_comment(labels, tmp_path):
    x.put_images(tmp_path, [SCENE.named("#1.jpg")])
    x.put(tmp_path / ("boxes.txt" if " " in labels else "boxes.csv"), labels)
    assert objects(x.load(tmp_path, train=".", val=".")) == [CAT]


def test_rotated_boxes_of_rolabelimg_and_supervisely(read):
    turned = f"<robndbox><cx>70</cx><cy>40</cy><w>60</w><h>20</h><angle>{math.pi / 2}</angle></robndbox>"
    dataset = read(voc(f"<name>cat</name>{BNDBOX}", f"<name>dog</name>{turned}"))
    assert objects(dataset) == [CAT, ("dog", 60, 10, 80, 70)]
    assert x.found(dataset, Kind.ROTATED_BOX) == ["p.xml"]
    figure = {
        "classTitle": "dog",
        "geometryType": "oriented_bbox",
        "points": [[40, 30], [99, 49]],
        "angle": math.pi / 2,
    }
    dataset = read({"p.jpg.json": files.supervisely_file(SCENE, [figure])}, format="supervisely")
    assert objects(dataset) == [("dog", 60, 10, 80, 70)]


def test_a_curve_reaches_past_its_vertices(read):
    start = {"x": 1, "y": 20, "isBezier": True, "controlPoint1": {"x": 1, "y": 20}, "controlPoint2": {"x": 1, "y": 60}}
    end = {"x": 2, "y": 20, "isBezier": True, "controlPoint1": {"x": 2, "y": 60}, "controlPoint2": {"x": 2, "y": 20}}
    dataset = read(studio(result("vectorlabels", vertices=[start, end], closed=True, vectorlabels=["cat"])))
    assert objects(dataset) == [("cat", 20, 20, 40, 50)]


def test_of_several_choices_the_user_names_the_class(read):
    answers = [
        result("choices", control=key, choices=[value], **PERCENT) for key, value in (("pet", "cat"), ("age", "old"))
    ]
    contents = studio(result("rectangle", **PERCENT), *answers)
    with pytest.raises(UserError, match=r"data\.class_field=pet .* or data\.class_field=age"):
        read(contents)
    assert objects(read(contents, class_field="pet")) == [CAT]


UNFINISHED = files.studio_task(SCENE.named("q.jpg")) | {"annotations": []}
LEFT_OUT = {
    "line 1, 'Boxes of May' above the table": {"a.csv": "Boxes of May\n" + HEADER + CAT_ROW},
    "line 2, the comment '# p.jpg dog": {"a.csv": HEADER + "# p.jpg,dog,1,2,30,40\n" + CAT_ROW},
    "line 2, 'px px px px', which names no image": {"a.csv": HEADER + ",,px,px,px,px\n" + CAT_ROW},
    "line 3, 'Total": {"a.csv": HEADER + CAT_ROW + "Total,,10,20,50,60"},
    "line 3, no box of 'dog'": {"a.csv": HEADER + CAT_ROW + "p.jpg,dog,,,,"},
    "line 3, 'dog' is marked as deleted": {"a.csv": f"deleted,{HEADER}no,{CAT_ROW}yes,p.jpg,dog,1,2,30,40"},
    "that are not read: score": {"a.csv": f"score,{HEADER}0.9,{CAT_ROW}"},
    "line 1, the comment '#0 0.5": {"p.txt": "#0 0.5 0.5 0.1 0.1\n0 0.015 0.4 0.02 0.4", "classes.txt": "cat"},
    "if it is an angle": {"p.txt": "0 0.015 0.4 0.02 0.4 45", "classes.txt": "cat"},
    "nc is 2, but `names` has 1": {"p.txt": "0 0.015 0.4 0.02 0.4", "data.yaml": "nc: 2\nnames: [cat]"},
    "line 2, the comment '# dog": {"p.txt": KITTI.format("cat") + "\n" + KITTI.format("# dog")},
    "line 1, the comment '#path boxes'": {"a.txt": "#path boxes\np.jpg 10,20,50,60,cat"},
    "number 2, 'dog' is marked as deleted": voc(
        f"<name>cat</name>{BNDBOX}", f"<name>dog</name><deleted>1</deleted>{POLYGON}"
    ),
    "number 2, <point> of 'dog'": voc(f"<name>cat</name>{BNDBOX}", "<name>dog</name><point><x>1</x><y>2</y></point>"),
    "the part 'ear' of 'cat'": voc(f"<name>cat</name>{BNDBOX}<part><name>ear</name>{BNDBOX}</part>"),
    "p.jpg: shape number 2, the image's tag 'night'": cvat(CVAT_CAT + '<tag label="night"/>'),
    "shape number 2, skeleton of 'dog'": cvat(CVAT_CAT + '<skeleton label="dog"/>'),
    "'dog' is marked as outside": cvat(CVAT_CAT + '<box label="dog" outside="1"/>'),
    "shape number 2, line of 'dog'": labelme(shape_type="line"),
    "shape number 2, polygon of '_background_'": labelme(label="_background_"),
    "region number 2, vectorlabels of 'lane'": studio(
        STUDIO_CAT, result("vectorlabels", vertices=VERTICES, vectorlabels=["lane"])
    ),
    "'weather', which is no region": studio(STUDIO_CAT, result("choices", control="weather", choices=["rain"])),
    "q.jpg has no finished annotation": {"export.json": [files.studio_task(SCENE, [STUDIO_CAT]), UNFINISHED]},
}


@pytest.mark.parametrize("message", LEFT_OUT)
def test_what_is_left_out_is_named(message, read):
    dataset = read(LEFT_OUT[message])
    assert objects(dataset) == [CAT]
    assert message in dataset.describe()


def test_what_is_left_out_is_counted(read):
    dataset = read(cvat(CVAT_CAT + '<points label="nose" points="1,2"/>' * 7))
    assert "that have no box: 7. They are left out." in dataset.describe()


def test_the_boxes_that_data_classes_drops_are_counted(read):
    assert "data.classes leaves out dog (2 boxes)" in read(labelme(), classes=["cat"]).describe()  # one in each split


REFUSED = {
    "has 2 columns called width": {"a.csv": "file,width,height,class,x,y,width,height\np.jpg,2000,100,cat,1,2,30,40"},
    "width and height of their images": {"a.csv": "file,width,height,class,x,y,b,h2\np.jpg,2000,100,cat,9,9,30,40"},
    "its angle has no known unit": {"a.csv": f"angle,{HEADER}30,{CAT_ROW}"},
    "line 3 names no image": {"a.csv": HEADER + CAT_ROW + ",dog,1,2,30,40"},
    "line 2: it ends in 14 numbers": {"p.txt": KITTI.format("cat") + "\n" + KITTI.format("limit 30")[:-2]},
    "the comma in '1,050'": voc("<name>cat</name>" + BNDBOX.replace("50", "1,050")),
    "its <circle> is not read": voc("<name>cat</name><circle><r>5</r></circle>"),
    "its <bndbox> is not read": voc("<name>cat</name><bndbox><x>1</x><y>1</y><w>9</w><h>9</h></bndbox>"),
    "its <bndbox> has an angle": voc("<name>cat</name>" + BNDBOX.replace("<xmin>", "<angle>1</angle><xmin>")),
    "its <name> is missing": voc(POLYGON),
    "<star> is not a shape of CVAT": cvat('<star label="cat"/>'),
    "its shape_type 'star' is not read": labelme(shape_type="star"),
    "its type 'bitmasklabels' is not read": studio(result("bitmasklabels", imageDataURL="", bitmasklabels=["cat"])),
    "number 2: its class is missing": studio(
        result("rectangle", **PERCENT),
        result("choices", choices=["cat"], **PERCENT),
        result("rectangle", "b", **PERCENT),
    ),
    "JSON-MIN does not say which region": minimal(box=[SIZED], kind="cat"),
    "line 1 is a comment": {"p.txt": "1 0.5 0.5 0.2 0.2", "classes.txt": "# pets\ncat\ndog"},
    "class 0 is named twice": {"p.txt": "0 0.5 0.5 0.2 0.2", "data.yaml": "names:\n  0: cat\n  0: dog"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_understood_stops_the_run(message, read):
    with pytest.raises(UserError, match=re.escape(message)):
        read(REFUSED[message])


def test_a_reader_cannot_pass_over_an_item():
    with pytest.raises(ValueError, match="object number 1: it is of a kind that is not read"):
        list(each_shape(["star"], lambda _: []))


@pytest.mark.parametrize(
    "row", ['p.jpg,"1,140",20,"1,180",60,cat', "p.jpg;1.140;20;1.180;60;cat", "p.jpg,1 140,20,1'180,60,cat"]
)
def test_thousands_in_a_table(row, read):
    assert objects(read({"a.csv": row})) == [("cat", 1140, 20, 1180, 60)]


def test_one_decimal_comma_shows_that_the_others_are_too(read):
    assert objects(read({"a.csv": "p.jpg;1,125;20;50,5;60;cat"})) == [("cat", 1.125, 20, 50.5, 60)]
    assert numbers(["1,125", "20", "50,5"]) == [1.125, 20, 50.5]


@pytest.mark.parametrize("text", ["1,140.5", "1.140,5", "1\u00a0140,5", "1140,5", "１１４０．５"])
def test_a_number_with_both_marks(text):
    assert number(text) == 1140.5


@pytest.mark.parametrize(
    ("box", "corners", "is_doubted"),
    [
        ("0.015,0.4,0.02,0.4", (10, 20, 50, 60), True),
        ("0.005,0.2,0.02,0.5", (10, 20, 50, 70), False),
        ("0.015,0.75,0.02,0.4", (10, 55, 50, 95), False),
        ("30,40,40,40", (30, 40, 70, 80), True),
        ("10,20,40,40", (10, 20, 50, 60), False),
    ],
)
def test_x_and_y_are_a_corner_or_a_centre(box, corners, is_doubted, read):
    dataset = read({"a.csv": f"filename,class,x,y,width,height\np.jpg,cat,{box}"})
    assert objects(dataset) == [("cat", *corners)]
    assert bool(x.found(dataset, Kind.OPEN_CONVENTION)) == is_doubted


@pytest.mark.parametrize("names", [["cat", "cat"], ["cat", "dog", "cat"]])
def test_ids_that_share_a_name_are_reported_if_both_are_used(names, read):
    labels = x.coco([SCENE._replace(objects=(CAT, ("dog", 1, 1, 9, 9)))])
    labels["categories"] = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    assert ("cat has the ids 1, 2" in read({"labels.json": labels}).describe()) == (len(names) == 2)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (["train", "", "", "Train", "val", "", "", ""], "d.jpg is in none of the file's splits"),
        (["train", "", "", "", "val", ""], "names each split once"),
        (["train", "val", "train", "train", "val", "val", "test", "test"], "a.jpg: it has rows in val too"),
    ],
)
def test_an_image_is_in_one_split_with_all_its_rows(splits, message, tmp_path):
    some = [scene.named(f"{name}.jpg") for scene, name in zip(x.ALL, "abcd"[: len(splits) // 2], strict=False)]
    x.put_images(tmp_path, some)
    rows = [(split, scene.name, *box) for split, (scene, *box) in zip(splits, files.boxes(some), strict=True)]
    x.put(tmp_path / "boxes.csv", "split," + HEADER + files.table(rows))
    dataset = x.load(tmp_path)
    assert [x.contents(each) for each in dataset.splits.values()] == [x.expected(some[:2]), x.expected(some[2:3])]
    assert message in dataset.describe()
