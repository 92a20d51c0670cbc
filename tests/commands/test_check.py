import json
import shlex
from unittest import mock

import pytest
from pycocotools.coco import COCO

from frcnn.datasets.dataset import open_dataset
from tests.datasets import exports as x
from tests.datasets import test_tool_exports as tools
from tests.datasets.exports import ALL, TRAIN, VAL
from tests.datasets.test_holdout import put_frames
from tests.datasets.tool_files import WRITERS


def snapshot(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def test_a_sound_dataset_passes_untouched_and_its_labels_read_back(frcnn_cli, tmp_path):
    root = tmp_path / "export (1)"
    tools.roboflow_voc(root)
    x.put(root / "train/a0.xml", x.voc(TRAIN[0]).replace("cat", "&lt;script&gt;[red]"))
    before = snapshot(root)
    status, output = frcnn_cli("check", f"data.root={root}", "data.classes={dog:cat}", "out=audit")
    assert status == 0, output
    assert snapshot(root) == before
    assert "<script>[red]" in output
    assert shlex.split(output.splitlines()[-1])[-1] == "data.classes={dog:cat}"
    page = (tmp_path / "audit/report.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "data:image/jpeg" in page
    assert len(COCO(str(tmp_path / "audit/test.coco.json")).anns) == 4
    assert x.everything(tmp_path / "audit", images=str(root)) == x.everything(root, classes={"dog": "cat"})


def test_all_faults_are_listed_together(frcnn_cli, tmp_path):
    tools.roboflow_voc(tmp_path / "data")
    (tmp_path / "data/train/a0.jpg").unlink()
    x.put(tmp_path / "data/train/a1.jpg", x.jpeg(TRAIN[1])[:900])
    x.put(tmp_path / "data/train/a2.xml", "<annotation>")
    x.put(tmp_path / "data/train/a3.xml", x.voc(TRAIN[3]._replace(width=640, height=480)))
    x.put(tmp_path / "data/valid/b0.xml", x.voc(VAL[0]._replace(objects=(("cat", 40, 10, 20, 30),))))
    status, output = frcnn_cli("check", "data.root=data", "out=audit")
    summary = json.loads((tmp_path / "audit/check.json").read_text(encoding="utf-8"))
    by_file = {each["file"]: each["kind"] for each in summary["findings"] if each["file"]}
    assert (status, summary["ok"]) == (2, False)
    assert by_file == {
        "train/a0.xml": "missing_image",
        "train/a1.jpg": "unreadable_image",
        "train/a2.xml": "unreadable_labels",
        "train/a3.xml": "size_mismatch",
        "valid/b0.xml": "inverted_box",
    }
    page = (tmp_path / "audit/report.html").read_text(encoding="utf-8")
    assert all(file in output and file in page for file in by_file)


def test_a_dataset_without_one_usable_image_still_gets_its_report(frcnn_cli, tmp_path):
    x.put(tmp_path / "data/labels.json", x.coco(ALL))
    status, output = frcnn_cli("check", "data.root=data")
    assert (status, "Missing images: 8" in output) == (2, True)
    # The outputs now lie inside the root that is checked next, and must not be taken for a second dataset.
    assert "Missing images: 8" in frcnn_cli("check", "data.root=.").output


def test_outputs_never_go_among_the_data(frcnn_cli, tmp_path):
    tools.labelimg_voc(tmp_path / "data")
    before = snapshot(tmp_path)
    assert frcnn_cli("check", "data.root=data", "out=data").status == 2
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("preset", "source"), [("voc2007", "pascal/VOC"), ("voc0712", "11-May-2012"), ("coco2017", "cocodataset.org")]
)
def test_a_standard_dataset_that_is_missing_says_where_to_get_it(preset, source, frcnn_cli):
    status, output = frcnn_cli("check", f"data={preset}")
    assert (status, source in output) == (2, True)


def test_the_standard_voc_splits(frcnn_cli, tmp_path):
    tools.official_voc(tmp_path / "data")
    assert "11-May-2012" in frcnn_cli("check", "data=voc0712").output
    later = tmp_path / "data/VOCdevkit/VOC2012"
    x.put_voc(later / "Annotations", later / "JPEGImages", x.scenes("d", 3))
    x.put_list(later / "ImageSets/Main/trainval.txt", x.scenes("d", 3))
    assert frcnn_cli("check", "data=voc0712").status == 0
    splits = json.loads((tmp_path / "runs/check/check.json").read_text(encoding="utf-8"))["splits"]
    assert {split: each["images"] for split, each in splits.items()} == {"train": 11, "val": 2}


@pytest.mark.parametrize("name", ["cat, big", "cat:big", 'it\'s "a" {cat}', "a\\b\\", "Käfer", "1e3", "null"])
def test_the_printed_merge_of_classes_can_be_pasted(name, frcnn_cli, tmp_path):
    classes = (name, name.upper(), "dog")
    labels = x.coco(x.ALL) | {"categories": [{"id": id_, "name": each} for id_, each in enumerate(classes, 1)]}
    x.put(tmp_path / "labels.json", labels)
    x.put_images(tmp_path, x.ALL)
    (finding,) = (each for each in x.load(tmp_path).findings.items if each.kind.name == "SIMILAR_CLASSES")
    (merge,) = shlex.split(finding.detail.partition("add ")[2])
    with mock.patch("frcnn.commands.check.run") as run:
        assert frcnn_cli("check", merge).status == 0
    assert run.call_args.args[0].settings.data.classes == {name.upper(): name}


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo", "labelstudio", "labelme"])
def test_the_converted_dataset_reads_back_with_its_splits(kind, frcnn_cli, tmp_path):
    truth = {"train": x.TRAIN, "val": x.VAL, "test": x.TEST}
    for split, some in truth.items():
        numbered = [scene.named(f"{index}.jpg") for index, scene in enumerate(some)]  # alike in every split
        x.put_images(tmp_path / "in" / split, numbered)
        WRITERS["labelme"](tmp_path / "in" / split, numbered)
    with mock.patch("frcnn.reporting.audit._charts", return_value=()):
        assert frcnn_cli("check", "data.root=in", f"labels={kind}", "out=new").status == 0
    dataset = x.audit(tmp_path / "new" / kind)
    assert dataset.format.replace(" ", "").lower() == kind
    assert not dataset.errors()
    for split, some in truth.items():
        assert sorted(each[1:] for each in x.contents(dataset.splits[split])) == sorted(
            each[1:] for each in x.expected(some)
        )
    status, output = frcnn_cli("check", "data.root=in", f"labels={kind}", "out=new")
    assert status == 2
    assert "corrected by hand" in output


def test_a_leak_stands_beside_every_score(frcnn_cli, tmp_path):
    put_frames(tmp_path / "data/train", [(scene, 0) for scene in range(4)])
    put_frames(tmp_path / "data/val", [(0, 1), (5, 0)])
    line = "50% of the val images (1 of 2) show a scene that is also in train"
    with mock.patch("frcnn.reporting.audit._charts", return_value=()):
        assert line in frcnn_cli("check", "data.root=data", "out=audit").output
    assert json.loads((tmp_path / "audit/check.json").read_bytes())["splits"]["val"]["leak"] == 0.5
    tiny = ("experiment=smoke", "trainer.max_steps=1", "trainer.accelerator=cpu", "data.num_workers=0")
    assert line in frcnn_cli("train", "data.root=data", "run_dir=run", *tiny).output.partition("Finished")[2]
    assert line in frcnn_cli("eval", "ckpt_path=run/checkpoints/best.ckpt", "out=scores").output
    for folder in ("audit", "run", "scores"):
        assert line in (tmp_path / folder / "report.html").read_text(encoding="utf-8"), folder


@pytest.mark.slow
def test_no_output_in_the_datasets_folder_is_taken_for_data(frcnn_cli, tmp_path):
    put_frames(tmp_path, [(scene, 0) for scene in range(6)])
    before = x.load(tmp_path).describe()
    tiny = ("data.root=.", "experiment=smoke", "trainer.max_steps=1", "trainer.accelerator=cpu", "data.num_workers=0")
    for command in (
        ("review", "folds=2", "labels=coco", *tiny),
        ("train", *tiny),
        ("eval", "ckpt_path=best", "out=scores"),
        ("predict", "ckpt_path=best", "source=.", "labels=voc", "out=."),
        ("check", "data.root=.", "labels=yolo", "out=converted"),
    ):
        status, output = frcnn_cli(*command)
        assert status == 0, output
        assert x.load(tmp_path).describe() == before, command


def test_a_list_of_images_may_lie_outside_the_dataset(frcnn_cli, shapes, tmp_path):
    frcnn_cli("check", f"data.root={shapes}", "labels=yolo", "out=converted")
    root, listed = tmp_path / "converted/yolo", tmp_path / "lists/few.txt"
    listed.parent.mkdir()
    listed.write_text("\n".join(map(str, sorted(root.glob("images/train/*"))[:3])))
    splits = open_dataset({"root": str(root), "train": str(listed)}).splits
    assert (len(splits["train"]), len(splits["val"])) == (3, 4)
