"""No command replaces or deletes a file that frcnn did not write, or one of its own inputs."""

import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from PIL import Image

from frcnn.config.composing import CONF
from tests.commands.test_predict import write_clip
from tests.inference.checkpoints import untrained
from tests.legacy.conftest import old_checkpoint  # noqa: F401 (a fixture)
from tests.released.conftest import FILES

BEST, PICTURE = FILES / "finished/checkpoints/best.ckpt", FILES / "data/val/val_0001.jpg"
STOPPED = FILES / "runs/stopped/checkpoints/last.ckpt"
DATA, MODEL = f"data.root={FILES / 'data'}", f"ckpt_path={BEST}"
PREDICT = ("predict", MODEL, "threshold=0")
TRAIN = ("train", "experiment=smoke", "trainer.accelerator=cpu", "trainer.max_steps=1", "data.num_workers=0", DATA)
MINE = b"a year of my work\n"

# Each writes below out/. What it writes is learnt by running it, so a new output is covered without a change here.
COMMANDS = {
    "check": ("check", DATA, "out=out"),
    "eval": ("eval", MODEL, DATA, "out=out"),
    "runs": ("runs", f"runs_dir={FILES}", "out=out/runs.csv"),
    "compare": ("compare", f"ckpt_path=[{BEST},{STOPPED}]", DATA, "out=out"),
    "review": ("review", MODEL, DATA, "labels=coco", "out=out"),
    "predict-coco": (*PREDICT, f"source={PICTURE}", "labels=coco", "out=out"),
    "predict-voc": (*PREDICT, f"source={PICTURE}", "labels=voc", "out=out"),
    "select": ("select", MODEL, "source=../new.png", "labels=coco", "out=out"),
    "predict-video": (*PREDICT, "source=../clip.mp4", "out=out"),
    "import": ("import", "source=../old.pth", "classes=[a,b,c]", "out=out/"),
    "export-torchvision": ("export", "ckpt_path=../untrained.ckpt", "format=torchvision", "out=out/"),
    "export-weights": ("export", MODEL, "format=weights", "out=out/"),
    "export-onnx": ("export", MODEL, "format=onnx", "out=out/"),
    "export-int8": ("export", MODEL, DATA, "precision=int8", "calibration_images=1", "out=out/"),
}
QUICK = ("runs", "predict-coco", "export-weights")


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def plant(*files):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(MINE)


@pytest.fixture
def succeeds(frcnn_cli):
    def run(*arguments):
        status, output = frcnn_cli(*arguments)
        assert status == 0, output
        return output

    return run


@pytest.fixture
def refused(frcnn_cli):
    """Asserts exit status 2, a message that names the file, and that nothing on the disk has changed."""

    def run(*arguments, naming):
        before = contents(".")
        status, output = frcnn_cli(*arguments)
        assert status == 2, output
        assert str(naming) in output, output
        assert contents(".") == before
        return output

    return run


@pytest.fixture(params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in COMMANDS])
def command(request, frcnn_cli, tmp_path, monkeypatch):
    """One of COMMANDS, in an empty working directory; an input that has to be made lies above that."""
    more = []
    if request.param == "select":
        Image.radial_gradient("L").save("new.png")
        more = [word for word in request.getfixturevalue("tiny_vit") if "vit.name" in word or "vit.file" in word]
    elif request.param == "predict-video":
        write_clip(tmp_path / "clip.mp4")
    elif request.param == "import":
        torch.save(request.getfixturevalue("old_checkpoint")(), "old.pth")
    elif request.param == "export-torchvision":
        untrained(tmp_path, "resnet18_fpn")
    Path("here").mkdir()
    monkeypatch.chdir("here")
    yield (*COMMANDS[request.param], *more)
    for file in [*tmp_path.rglob("*.pth"), *tmp_path.rglob("*.ckpt")]:  # pytest would keep hundreds of megabytes
        file.unlink()


def test_a_file_planted_at_any_path_that_a_command_writes_stays(succeeds, refused, command):
    succeeds(*command)
    if any(word.startswith("labels=") for word in command):
        refused(*command, naming="corrected by hand")
    else:
        succeeds(*command)  # its own files are not in its way
    written = sorted(contents("out"))
    assert written
    assert written == sorted(contents("."))

    for file in written:
        shutil.rmtree("out")
        plant(file)
        assert "overwrite=true" in refused(*command, naming=file)

    # Links, at every path at once: with permission they are replaced, but nothing is written through them.
    shutil.rmtree("out")
    plant("elsewhere", "out/notes.txt")
    for file in written:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.symlink_to(Path("elsewhere").absolute())
    refused(*command, naming="in the way")
    succeeds(*command, "overwrite=true")
    assert not any(file.is_symlink() for file in written)
    assert Path("elsewhere").read_bytes() == Path("out/notes.txt").read_bytes() == MINE


def test_an_output_is_replaced_until_the_user_edits_it(succeeds, refused):
    command = (*PREDICT, f"source={PICTURE}", "out=out")
    succeeds(*command)
    succeeds(*command)
    with Path("out/predictions.jsonl").open("a") as lines:
        lines.write("{}\n")
    refused(*command, naming="out/predictions.jsonl")


def test_check_keeps_labels_that_it_reaches_through_a_link(refused):
    shutil.copytree(FILES / "data/train", "data")
    Path("data/_annotations.coco.json").rename("data/train.coco.json")
    Path("link").symlink_to("data")
    refused("check", "data.root=link", "out=data", "overwrite=true", naming="data")


@pytest.mark.slow
def test_check_removes_only_its_own_labels_of_a_split_that_has_gone(succeeds):
    command = ("check", f"data.train={FILES / 'data/train'}", "out=out")
    succeeds(*command, f"data.test={FILES / 'data/val'}")
    assert Path("out/test.coco.json").exists()
    succeeds(*command)
    assert not Path("out/test.coco.json").exists()
    plant("out/test.coco.json")
    succeeds(*command)
    assert Path("out/test.coco.json").read_bytes() == MINE


def test_eval_keeps_labels_that_have_the_name_of_an_output(refused):
    shutil.copytree(FILES / "data/val", "ds")
    Path("ds/_annotations.coco.json").rename("ds/detections.json")
    refused("eval", MODEL, "data.val=ds/detections.json", "out=ds", "overwrite=true", naming="input ds/detections.json")


@pytest.mark.parametrize("target", ["kept.ckpt", "link/last.ckpt"])
def test_export_never_replaces_a_resumable_checkpoint(refused, target):
    shutil.copytree(BEST.parent, "disk")
    shutil.copy("disk/last.ckpt", "kept.ckpt")
    Path("link").symlink_to("disk")
    refused("export", MODEL, "format=weights", f"out={target}", "overwrite=true", naming="overwrite a checkpoint")


def test_predict_reads_the_users_folders_that_have_the_names_of_outputs(succeeds, refused):
    for name in ("a.jpg", "drawn/a.jpg", "voc/b.jpg"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PICTURE, Path("photos", name))
    command = (*PREDICT, "source=photos", "out=photos")
    for _ in range(2):
        assert "Images: 3," in succeeds(*command, "draw=false")
    refused(*command, "overwrite=true", naming="input photos/drawn/a.jpg")


def test_a_name_that_is_too_long_is_cut(succeeds):
    folder = Path("photos", "写" * 50, "真" * 50)
    folder.mkdir(parents=True)
    for file in (folder / "a.jpg", folder / "b.jpg", "photos/c.jpg"):
        shutil.copy(PICTURE, file)
    succeeds(*PREDICT, "source=photos", "out=out", "labels=voc")
    pictures, labels = (
        {file.stem for file in Path("out/voc", part).iterdir()} for part in ("JPEGImages", "Annotations")
    )
    assert len(pictures) == 3
    assert pictures == labels


@contextmanager
def files_limited_to(size):
    """Writing past the limit fails half-way, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_no_part_of_a_report(frcnn_cli):
    with files_limited_to(20_000):
        status, output = frcnn_cli(*COMMANDS["check"])
    assert status == 1
    assert "cannot write out/report.html" in output
    assert not list(Path("out").glob("*report*"))


def test_a_full_disk_leaves_no_part_of_the_labels(frcnn_cli):
    Image.new("RGB", (64, 64), "grey").save("a.png")
    with files_limited_to(900):
        status, output = frcnn_cli(
            *PREDICT, "source=a.png", "out=out", "labels=coco", "model.max_detections=7", "draw=false"
        )
    assert status == 1
    assert "cannot write out/coco/annotations.json" in output
    assert "Wrote" not in output
    assert not list(Path("out/coco").glob("*annotations*"))
    assert len(json.loads(Path("out/predictions.jsonl").read_text())["detections"]) == 7


RUN_FILES = ("config.yaml", "train.log", "metrics.json", "report.html", ".lock")


@pytest.mark.slow
@pytest.mark.parametrize("start", [(), ("ckpt_path=auto",), (f"ckpt_path={STOPPED}", "trainer.max_steps=5")])
def test_a_file_planted_at_any_path_that_a_run_writes_stays(succeeds, refused, start):
    command = (*TRAIN, "trainer.max_steps=2", "checkpoint.every_n_steps=1") if len(start) < 2 else ("train", DATA)
    command = (*command, *start, "run_dir=out")
    succeeds(*command)
    written = [file for file in sorted(contents(".")) if file.parent.name != "tensorboard"]  # those names never recur
    assert {file.name for file in written} == {*RUN_FILES, "last.ckpt", "best.ckpt", "previous.ckpt"}
    for file in written:
        shutil.rmtree("out")
        plant(file)
        refused(*command, naming=file if file.name in RUN_FILES else "checkpoints")


def test_a_run_replaces_the_users_files_only_with_permission(succeeds, refused):
    command = (*TRAIN, "run_dir=out", "ckpt_path=auto", "trainer.max_steps=2", "trainer.max_time=0")
    plant("elsewhere", "out/notes.txt", "out/config.yaml", "out/report.html")
    for name in ("train.log", ".lock"):
        Path("out", name).symlink_to(Path("elsewhere").absolute())
    refused(*command, naming="out/config.yaml")
    succeeds(*command, "overwrite=true")
    assert Path("elsewhere").read_bytes() == Path("out/notes.txt").read_bytes() == MINE
    assert not Path("out/report.html").exists()

    plant("out/metrics.json")  # the permission is not stored with the run
    refused("train", "ckpt_path=last", "run_dir=out", naming="out/metrics.json")


@pytest.mark.slow
def test_a_run_never_replaces_its_labels_or_another_trainers_checkpoint(refused):
    shutil.copytree(FILES / "data/train", "out")
    Path("out/_annotations.coco.json").rename("out/metrics.json")
    labels = ("data.root=null", "data.train=out/metrics.json")
    refused(*TRAIN, *labels, "run_dir=out", "overwrite=true", naming="input out/metrics.json")

    shutil.copytree(STOPPED.parents[1], "run")
    torch.save({"optimizer": {}}, "run/checkpoints/previous.ckpt")
    refused("train", "ckpt_path=last", "run_dir=run", DATA, "overwrite=true", naming="previous.ckpt")


def test_a_refused_start_removes_only_what_it_made(refused):
    Path("out").mkdir()
    command = (*TRAIN, "run_dir=out", "ckpt_path=auto", "model.pretrained=nothing.pth")
    refused(*command, naming="nothing.pth")
    assert Path("out").is_dir()


@pytest.mark.parametrize(
    "sweep",
    [
        pytest.param((*TRAIN, "trainer.limit_val_batches=0", "optim.lr=1e-3,3e-4", "run_dir"), marks=pytest.mark.slow),
        (*PREDICT, f"source={PICTURE}", "threshold=0,0.5", "out"),
    ],
    ids=["train", "predict"],
)
def test_a_sweep_keeps_what_its_jobs_write_in_hydras_folder(succeeds, tmp_path, monkeypatch, sweep):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    succeeds(*sweep[:-1], sweep[-1] + "=${hydra:runtime.output_dir}", "-m")
    assert len([file for file in contents(".") if file.name in ("last.ckpt", "predictions.jsonl")]) == 2
    assert not [file for file in contents(".") if file.name in (".job.json", "multirun.yaml")]


@pytest.mark.slow
def test_a_sweep_that_a_recipe_starts_keeps_the_users_folder(succeeds, refused, monkeypatch):
    monkeypatch.setattr("frcnn.commands.train.run", lambda job: None)
    Path("my/experiment").mkdir(parents=True)
    hydra = "hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}\n"
    Path("my/experiment/mine.yaml").write_text((CONF / "experiment/smoke.yaml").read_text() + hydra)
    command = ("train", "--config-dir=my", "experiment=mine", "hydra.sweep.dir=mine")
    plant("mine/0/notes.txt")
    for _ in range(2):
        assert "Job 1: seed=2" in succeeds(*command)
    assert Path("mine/0/notes.txt").read_bytes() == MINE
    for file in ("mine/1/.job.json", "mine/multirun.yaml", "mine/runs.csv"):
        plant(file)
        refused(*command, naming=file)
