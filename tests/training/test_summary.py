"""A run that has learnt nothing says why."""

from dataclasses import replace

import pytest

from frcnn.config.dotted import updated
from frcnn.datasets.dataset import open_dataset
from frcnn.runs.checkpoint import peek_state
from frcnn.training.summary import run_warnings
from tests.evaluation.cases import catalog_of

LARGE, TINY = (0, 0, 0, 200, 200), (0, 0, 0, 3, 3)


@pytest.fixture(scope="module")
def warning(trained_run, shapes):
    """That of a run with nothing wrong but what the arguments say."""
    saved, dataset = peek_state(trained_run / "checkpoints/last.ckpt"), open_dataset({"root": str(shapes)})

    def warning(*, ap=0.0, steps=500, last_loss=1.0, keys=None, train=(LARGE,) * 60, val=(LARGE,)):
        history = [{"step": 1, "loss": 2.0}, {"step": steps, "loss": last_loss}]
        config = updated(saved.config, {"model.pretrained": True} | (keys or {}))
        state = replace(saved, config=config, requested={"chosen": list(keys or ())}, history=history)
        splits = {"train": catalog_of([train]), "val": catalog_of([val])}
        return "".join(run_warnings(state, replace(dataset, splits=splits), {"AP50": ap}))

    return warning


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"steps": 8}, "only 8 steps"),
        ({"keys": {"optim.warmup_steps": 1000}}, "optim.warmup_steps=1000"),
        ({"keys": {"model.pretrained": False}}, "random weights"),
        ({"keys": {"optim.lr": 0.5}}, "optim.lr=0.5"),
        ({"last_loss": 1.95}, "2.00 to 1.95"),
        ({"train": [LARGE] * 3}, "only 3 objects"),
        ({"val": [(1, 0, 0, 200, 200)]}, "Only the validation images have 'b'"),
        ({"train": [TINY] * 60}, "too small"),
    ],
)
def test_a_cause_is_named_only_where_it_shows(warning, fault, cause):
    assert cause in warning(**fault)
    assert cause not in warning()


def test_without_a_visible_cause_the_labels_are_suspected(warning):
    assert "labels may not lie on their objects" in warning()


def test_a_model_that_has_learnt_gets_no_warning(warning):
    assert warning(ap=0.3, steps=8) == ""


@pytest.mark.parametrize("file", ["train.log", "report.html"])
def test_the_last_screen_and_the_report_say_it(trained_run, file):
    assert "It trained for only 8 steps." in (trained_run / file).read_text(encoding="utf-8")
