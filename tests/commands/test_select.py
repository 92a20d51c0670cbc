import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import frcnn
from frcnn.model.vit import ViT
from tests.datasets import exports as x
from tests.datasets import tool_files
from tests.inference.servers import PASSWORD, Camera

PHOTOS = x.scenes("p", 6)


@pytest.fixture
def select(frcnn_cli, tiny_vit, tmp_path):
    """`frcnn.select` in a folder with `photos`, on the tiny transformer."""
    x.put_images(tmp_path / "photos", PHOTOS)
    own = dict(word.split("=") for word in tiny_vit if word.startswith(("model.vit.name", "model.vit.file")))
    own |= {"source": "photos", "trainer.accelerator": "cpu", "cache.dir": "cache"}
    return lambda **settings: frcnn.select(own | settings)


@pytest.fixture
def best(trained_run):
    return trained_run / "checkpoints/best.ckpt"


def chosen(selection):
    return sorted(Path(line["source"]).name for line in selection.selected)


def names(scenes):
    return sorted(scene.name for scene in scenes)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def save_again(file, copy):
    Path(copy).parent.mkdir(parents=True, exist_ok=True)
    image = Image.open(file)
    image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(copy, quality=70)


def write_clip(file, scenes, frames_each):
    with av.open(file, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, options={"qmax": "3"})
        stream.width, stream.height = 96, 64
        for scene in scenes:
            for _ in range(frames_each):
                container.mux(stream.encode(av.VideoFrame.from_image(x.picture(scene).resize((96, 64)))))
        container.mux(stream.encode())


def test_a_round_has_copies_a_line_for_each_and_a_sheet(select):
    selection = select(count=4, out="round1")
    lines = [json.loads(line) for line in Path("round1/selected.jsonl").read_text().splitlines()]
    assert lines == selection.selected
    assert len(lines) == 4
    assert contents("round1/images") == {
        Path("round1", each["file"]): Path(each["source"]).read_bytes() for each in lines
    }
    assert all(line["reason"].startswith("coverage") for line in lines)
    assert Path("round1/contact-sheet.html").read_text().count("<img") == 4


def test_near_copies_and_bad_files_are_passed_over_and_counted(select, capsys):
    for scene in PHOTOS[:3]:
        save_again(f"photos/{scene.name}", f"photos/small/{scene.name}")
    x.put("photos/empty.jpg", b"")
    x.put("photos/cut.jpg", x.jpeg(PHOTOS[0])[:900])
    x.put("photos/broken.mp4", b"no video")
    selection = select(count=8)
    assert sorted(line["source"] for line in selection.selected) == [
        str(Path("photos", each)) for each in names(PHOTOS)
    ]
    assert selection.passed_over == {"labelled": 0, "copies": 3, "unreadable": 3}
    said = capsys.readouterr().out
    assert "Passed over 3 near copies of the chosen; 3 unreadable files." in said
    assert "cut.jpg: the file is truncated" in said
    assert "count=8, but" in said


def test_a_later_round_computes_nothing_again_and_chooses_the_same(select, monkeypatch):
    first = select(count=3)
    Path("photos").rename("moved")
    monkeypatch.setattr(ViT, "forward", None)
    assert chosen(select(count=3, source="moved")) == chosen(first)


def test_the_transformer_goes_to_the_device_without_a_cache_too(select, monkeypatch):
    devices = set()

    def forward(vit, picture):
        devices.update([vit.mean.device.type, picture.device.type])
        return torch.rand(1, 1, vit.channels)

    monkeypatch.setattr("frcnn.selection.descriptions.pick_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(ViT, "forward", forward)
    select(count=1, **{"cache.max_gb": 0})
    assert devices == {"meta"}


def test_all_that_a_checkpoint_has_seen_is_passed_over_even_if_saved_again(select, shapes, best):
    for file in shapes.glob("*/*.jpg"):
        save_again(file, f"photos/seen_{file.name}")
    selection = select(count=20, ckpt_path=best)
    assert chosen(selection) == names(PHOTOS)
    assert selection.passed_over["labelled"] == 12


@pytest.mark.slow
def test_so_is_the_data_of_the_run_that_it_started_from(select, frcnn_cli, shapes, best):
    x.put_coco(Path("later/labels.json"), Path("later"), PHOTOS[:4])
    training = ("experiment=smoke", "trainer.max_steps=1", "trainer.limit_val_batches=0", "logger=[]")
    assert frcnn_cli("train", *training, "data.root=later", f"weights={best}").status == 0
    save_again(shapes / "val/val_0001.jpg", "photos/seen.jpg")
    assert chosen(select(ckpt_path="last")) == names(PHOTOS[4:])


def test_an_export_knows_its_images_and_says_that_it_lacks_their_near_copies(select, shapes, best, capsys):
    small = frcnn.export({"ckpt_path": best, "format": "weights", "out": "small.ckpt"})
    shutil.copy(shapes / "train/train_0001.jpg", "photos/trained.jpg")
    shutil.copy(shapes / "val/val_0001.jpg", "photos/validated.jpg")
    assert chosen(select(ckpt_path=small)) == names(PHOTOS)
    assert "Name that in exclude=" in capsys.readouterr().out


def test_exclude_takes_every_split_of_a_dataset_and_a_folder_without_labels(select):
    for split, scene in zip(("train", "val", "test"), PHOTOS, strict=False):
        x.put_voc(Path("data", split), Path("data", split), [scene])
    save_again(f"photos/{PHOTOS[3].name}", "waiting/other name.png")
    assert chosen(select(exclude=["data", "waiting"])) == names(PHOTOS[4:])


def test_of_a_folder_that_is_partly_labelled_the_rest_is_left(select):
    x.put_voc(Path("photos"), Path("photos"), PHOTOS[:4])
    assert chosen(select(exclude="photos")) == names(PHOTOS[4:])


@pytest.mark.parametrize("labelled", [0, 2])
def test_what_a_round_chose_stays_out_even_if_deleted_or_left_unlabelled(select, labelled):
    first = [scene for name in chosen(select(count=4, out="round1")) for scene in PHOTOS if scene.name == name]
    x.put_voc(Path("round1/images"), Path("round1/images"), first[:labelled])
    Path("round1/images", first[-1].name).unlink()
    assert chosen(select(exclude="round1")) == names(set(PHOTOS) - set(first))


def test_a_video_gives_the_frames_that_differ(select):
    write_clip("clip.mp4", PHOTOS[:3], 6)
    selection = select(source="clip.mp4", count=5, out="round1")
    assert sorted(line["frame"] // 6 for line in selection.selected) == [0, 1, 2]
    for line in selection.selected:
        shown = np.asarray(x.picture(PHOTOS[line["frame"] // 6]).resize((96, 64)), int)
        assert np.abs(np.asarray(Image.open(Path("round1", line["file"]))) - shown).mean() < 6


def test_the_frames_of_a_video_are_held_out_together_though_they_differ(select):
    for number in range(5):
        write_clip(f"photos/take {number}.mp4", x.scenes(f"v{number}", 3), 1)
    for line in select(source="photos/*.mp4", out="round1").selected:
        x.put(Path("round1", line["file"]).with_suffix(".txt"), "0 0.5 0.5 0.2 0.2")
    held = [Path(file).name[:6] for file in x.load(Path("round1").absolute()).splits["val"].files()]
    assert held == held[:1] * 3


@pytest.mark.slow
def test_a_live_source_is_watched_for_a_while_and_its_password_is_not_written(select, capsys):
    with Camera() as camera:
        selection = select(source=camera.address("http"), count=1, every_n_frames=1, out="round1")
    assert Image.open(Path("round1", selection.selected[0]["file"])).size == (80, 60)
    assert PASSWORD not in capsys.readouterr().out + repr(contents("round1"))


def with_yolo_names(folder):
    x.put_names(folder / "classes.txt")
    return folder


# How tools leave their labels. `images` is the folder of the chosen images.
LABELLINGS = {
    "VOC beside": lambda out, images: x.put_voc(images, images, PHOTOS),
    "YOLO beside": lambda out, images: x.put_yolo(with_yolo_names(images), images, PHOTOS),
    "LabelMe beside": lambda out, images: tool_files.labelme(images, PHOTOS),
    "YOLO labels": lambda out, images: x.put_yolo(with_yolo_names(out) / "labels", images, PHOTOS),
    "COCO file": lambda out, images: x.put(out / "annotations/instances_default.json", x.coco(PHOTOS)),
    "CVAT file": lambda out, images: tool_files.cvat(out, PHOTOS),
    "Label Studio file": lambda out, images: tool_files.label_studio(out, PHOTOS),
    "COCO with images": lambda out, _: x.put_coco(out / "annotations/default.json", out / "images/default", PHOTOS),
    "VOC with images": lambda out, _: x.put_voc(out / "export/Annotations", out / "export/JPEGImages", PHOTOS),
    "YOLO with images": lambda out, _: x.put_yolo(with_yolo_names(out) / "labels/train", out / "images/train", PHOTOS),
}


@pytest.mark.parametrize("labels", [None, "yolo", pytest.param("coco", marks=pytest.mark.slow)])
def test_a_round_is_read_as_it_was_labelled_in_any_tool(select, best, labels):
    selection = select(out="round", **({"ckpt_path": best, "labels": labels, "threshold": 0} if labels else {}))
    read = {}
    for name, label in LABELLINGS.items():
        out = Path(shutil.copytree("round", name)).absolute()
        label(out, (out / selection.selected[0]["file"]).parent)
        try:
            read[name] = x.everything(out)
        except frcnn.UserError as error:
            read[name] = str(error)
    assert {name: each for name, each in read.items() if each != x.expected(PHOTOS)} == {}


def test_drafts_are_the_models_boxes_one_for_an_object(select, best):
    selection = select(count=2, ckpt_path=best, labels="coco", threshold=0, out="round2")
    detector, drafts = frcnn.Detector.load(best), json.loads(Path("round2/coco/annotations.json").read_text())
    sources = [line["source"] for line in selection.selected]
    counts = [len(found) for found in detector(sources, threshold=0, agnostic_nms=True)]
    ids = {image["file_name"].rpartition("/")[2]: image["id"] for image in drafts["images"]}
    written = [each["image_id"] for each in drafts["annotations"]]
    assert [line["drafts"] for line in selection.selected] == [written.count(ids[Path(each).name]) for each in sources]
    assert 0 < len(drafts["annotations"]) <= sum(counts) < sum(map(len, detector(sources, threshold=0)))


def test_an_image_with_own_labels_has_no_drafts(select, best):
    x.put_voc(Path("photos"), Path("photos"), PHOTOS[:2])
    selection = select(ckpt_path=best, labels="yolo", threshold=0)
    own = [Path(line["source"]).name for line in selection.selected if line["drafts"] is None]
    assert sorted(own) == names(PHOTOS[:2])


def test_damaged_lines_of_a_round_are_named_and_the_others_count(select, capsys):
    first = select(count=2, out="round1").selected
    x.put("list/selected.jsonl", f"{json.dumps(first[0])}\n\n{json.dumps(first[1])[:30]}\n")
    assert select(exclude="list/selected.jsonl").passed_over["labelled"] == 1
    assert "cannot be read in line 3." in capsys.readouterr().out


@pytest.mark.slow
def test_a_runs_data_keys_go_on_to_the_next_round_and_to_copies_of_its_labels(select, frcnn_cli, capsys):
    scenes = [scene._replace(objects=(("dog", 4, 5, 24, 30),)) for scene in PHOTOS[:4]]
    x.put_coco(Path("round1/labels.json"), Path("round1"), scenes)
    keys = ("data.val_fraction=0.3", "data.box_format=xyxy")
    training = ("experiment=smoke", "trainer.max_steps=1", "trainer.limit_val_batches=0", "logger=[]")
    assert frcnn_cli("train", *training, "data.root=round1", *keys).status == 0
    select(ckpt_path="last", out="round2")
    assert f"'data.root=[round1,round2]' {' '.join(keys)} weights=" in capsys.readouterr().out
    assert frcnn_cli("predict", "ckpt_path=last", "source=round1", "labels=coco", "out=copy").status == 0
    boxes = json.loads(Path("copy/coco/annotations.json").read_text())["annotations"]
    assert [each["bbox"] for each in boxes] == [[4, 5, 16, 20]] * 4


@pytest.mark.parametrize("work", ["yolo/labels/p0.txt", pytest.param("export.json", marks=pytest.mark.slow)])
def test_a_corrected_round_is_never_replaced(select, best, work):
    settings = {"ckpt_path": best, "labels": "yolo", "out": "round2"}
    select(**settings)
    x.put(f"round2/{work}", "0 0.5 0.5 0.2 0.2\n")
    before = contents("round2")
    with pytest.raises(frcnn.UserError, match="never replaced"):
        select(**settings, overwrite=True)
    assert contents("round2") == before


def test_an_untouched_round_is_replaced_whole_and_only_on_request(select):
    select(count=5, out="round1")
    with pytest.raises(frcnn.UserError, match="overwrite=true"):
        select(count=2, out="round1")
    selection = select(count=2, out="round1", overwrite=True)
    assert sorted(file.name for file in Path("round1/images").iterdir()) == chosen(selection)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": None}, "no source is given"),
        ({"labels": "yolo"}, "labels needs a model"),
        ({"threshold": 0.5}, "threshold is for draft labels"),
        ({"count": 0}, "count"),
        ({"exclude": "nowhere"}, "nowhere does not exist"),
        ({"exclude": "photos"}, "all 6 images of the source are labelled already"),
        ({"source": "bad.jpg"}, "nothing in the source can be read"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(select, settings, message):
    x.put("bad.jpg", b"no image")
    with pytest.raises(frcnn.UserError, match=message):
        select(out="round1", **settings)
    assert not Path("round1").exists()
