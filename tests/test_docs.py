"""The commands in the README, in docs/ and in each --help, so that they cannot rot.

The keys and values of all of them are checked. The pages that a newcomer follows are also run, in order, with a tiny
dataset and model in place of the reader's own.
"""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import av
import pytest
import yaml
from PIL import Image

from frcnn import cli
from frcnn.config import composing
from frcnn.datasets.demo import write_shapes
from frcnn.inference.video import VIDEO_SUFFIXES
from tests.conftest import REPOSITORY
from tests.datasets import exports as x
from tests.inference.checkpoints import untrained

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
FOLLOWED = [page for page in PAGES if page.stem in ("README", "evaluation", "thresholds", "predict", "video", "export")]
MODULES = [importlib.import_module(f"frcnn.commands.{command.module}") for command in cli.COMMANDS.values()]


def blocks(page):
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(text):
    """The arguments of each line that starts our program."""
    found = re.findall(r"^ *(?:\$ )?(?:\.venv/bin/)?(frcnn |python train\.py\b)(.*)", text.replace("\\\n", ""), re.M)
    return [["train"] * ("train.py" in start) + shlex.split(rest, comments=True) for start, rest in found]


def documented(source):
    texts = [source.HELP] if source in MODULES else [text for _, text in blocks(source)]
    return [arguments for text in texts for arguments in commands(text)]


def name_of(source):
    return source.name if isinstance(source, Path) else source.__name__


@pytest.mark.parametrize("source", [each for each in (*PAGES, *MODULES) if documented(each)], ids=name_of)
def test_every_documented_command_has_valid_keys_and_values(source, frcnn_cli, monkeypatch):
    for module in MODULES:
        monkeypatch.setattr(module, "run", lambda job: None, raising=False)
    for arguments in documented(source):
        if any(word.startswith(("hydra/", "--config-")) for word in arguments):
            continue  # it needs a plugin or a file of the reader's; the tests of sweeps and configs run those
        for variable in re.findall(r"oc\.env:(\w+)", " ".join(arguments)):
            monkeypatch.setenv(variable, "set by the reader")
        status, output = frcnn_cli(*arguments, *["--dry-run"] * (arguments[0] == "trainval_net"))
        assert status == 0, f"{shlex.join(arguments)}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", FOLLOWED, ids=name_of)
def test_a_reader_can_follow_the_page(page, frcnn_cli, trained_run, tmp_path):
    data = tmp_path / "dataset"
    write_shapes(data, counts={"train": 4, "val": 2, "test": 2})
    start = ["train", "experiment=smoke", "trainer.max_epochs=1", f"data.root={data}"]
    steps = [step for kind, text in blocks(page) for step in ([text] if kind == "python" else commands(text))]
    assert steps
    if not any(step[0] == "train" for step in steps):
        assert frcnn_cli(*start).status == 0

    for step in steps:
        if isinstance(step, str):
            for name in re.findall(r'"([^"\s]+\.(?:jpg|ckpt|mp4))"', step):
                provide(Path(name), trained_run)
            exec(step, {})
        elif not needs_more_than_this_machine(step) and "precision=int8" not in step:  # it has tests of its own
            status, output = frcnn_cli(*made_small(step, data, trained_run))
            assert status == 0, f"{shlex.join(step)}\n{output}"


@pytest.mark.parametrize("examples", [1, pytest.param(None, marks=pytest.mark.slow)], ids=["first", "all"])
def test_the_examples_of_extending_run_in_order(examples, frcnn_cli, trained_run, monkeypatch):
    def tiny(name, *groups, composed=composing.composed):
        return composed(name, *groups, *["experiment=smoke"] * (name == "train"))

    monkeypatch.setattr(composing, "composed", tiny)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    write_shapes(Path("my/data"), counts={"train": 4, "val": 2, "test": 2})
    provide(Path("photo.jpg"), trained_run)
    names = {}
    for kind, text in blocks(REPOSITORY / "docs/extending.md")[:examples]:
        if kind == "python":
            exec(text, names)
        for arguments in commands(text) if kind == "sh" else ():
            status, output = frcnn_cli(*made_small(arguments, "my/data", trained_run))
            assert status == 0, f"{shlex.join(arguments)}\n{output}"
    assert names["scores"]["images"] == 2
    assert names["file"].is_file()
    assert names["audit"]


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["rounds", "all"])
def test_a_reader_can_follow_the_tutorial(whole, frcnn_cli, tiny_vit, no_charts):
    """With the true labels in place of the reader's: saved beside the images, and then over the drafts."""
    photos = {scene.name: scene for scene in x.scenes("photo", 14)}
    x.put_images(Path("photos"), photos.values())
    smaller = {
        "select": ["count=6", *(word for word in tiny_vit if word.startswith(("model.vit.name", "model.vit.file")))],
        "train": ["experiment=smoke", "trainer.max_epochs=1"],
    }
    rounds = []
    for kind, text in blocks(REPOSITORY / "docs/tutorial.md"):
        if kind == "python" and whole:
            exec(text, {})
        for arguments in (each for each in commands(text) if whole or each[0] in smaller):
            status, output = frcnn_cli(*arguments, *smaller.get(arguments[0], ()))
            assert status == 0, f"{shlex.join(arguments)}\n{output}"
            if arguments[0] == "select":
                files = sorted(Path(f"round{len(rounds) + 1}").rglob("*.jpg"))
                rounds.append([photos[file.name] for file in files])
                label(files[0].parent, rounds[-1])
    assert len({*rounds[0], *rounds[1]}) == 12
    assert x.everything("round2") == x.expected(rounds[1])
    assert Path("found/predictions.jsonl").is_file() == whole


def label(images, scenes):
    if (settings := images.parent / "data.yaml").exists():
        x.put_yolo(images.parent / "labels", images, scenes, [*yaml.safe_load(settings.read_text())["names"].values()])
    else:
        x.put_voc(images, images, scenes)


def needs_more_than_this_machine(arguments):
    return arguments[0] in ("import", "trainval_net") or any(
        re.fullmatch(r"trainer\.accelerator=(gpu|cuda)|weights=coco|source=(\d+|\w+://.*|\$.*)", word)
        for word in arguments
    )


def made_small(arguments, data, trained_run):
    """The same command on our dataset and the smoke model, with the files that it takes for granted."""
    settings = dict(word.split("=", 1) for word in arguments if "=" in word)
    if "data.root" in settings:
        settings["data.root"] = data
    if arguments[0] == "train" and "ckpt_path" not in settings:
        settings = {key: value for key, value in settings.items() if key not in ("model", "data")}
        settings |= {"experiment": "smoke", "trainer.max_epochs": 1, "data.root": data}
    if settings.get("format") == "torchvision":
        settings["ckpt_path"] = untrained(Path.cwd(), "resnet18_fpn")
    if "source" in settings:
        settings["source"] = settings["source"].replace("~", "home").lstrip("/")
        provide(Path(settings["source"].replace("*", "x")), trained_run)
    return [word for word in arguments if "=" not in word] + [f"{key}={value}" for key, value in settings.items()]


def provide(path, trained_run):
    path = path if path.suffix else path / "photo.jpg"
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.radial_gradient("L").convert("RGB")
    if path.suffix == ".ckpt":
        shutil.copy(trained_run / "checkpoints" / "best.ckpt", path)
    elif path.suffix in VIDEO_SUFFIXES:
        with av.open(str(path), "w") as container:
            stream = container.add_stream("mpeg4", rate=10)
            container.mux([*stream.encode(av.VideoFrame.from_image(picture)), *stream.encode()])
    else:
        picture.save(path)
