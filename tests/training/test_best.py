"""best.ckpt is the latest validation, unless an earlier one leads by more than noise."""

import json

import numpy as np
import pytest

import frcnn
from frcnn.config.settings import Checkpointing
from frcnn.evaluation.metrics import score
from frcnn.runs.checkpoint import RunState
from frcnn.training.validation import Best
from tests.evaluation.cases import catalog_of, results_of, truth_as_results
from tests.training.harness import stop_after

BOXES = [(0, 20 * place, 0, 20 * place + 10, 10) for place in range(10)]


def best_step(*validations, monitor="AP", prefer_last=True):
    """Each validation gives, for each image, how many of its ten objects were found. Steps count from 1."""
    catalog, best = catalog_of([BOXES] * len(validations[0]), classes=["a"]), None
    for step, found in enumerate(validations, 1):
        results = results_of(*((image, *box, 0.9) for image, count in enumerate(found) for box in BOXES[:count]))
        metrics, losses = score(catalog, results, max_detections=100), [11.0 - count for count in found]
        latest = Best({"step": step, "val_loss": np.mean(losses), **metrics}, metrics, results, 0.5, losses)
        settings = Checkpointing({"monitor": monitor, "prefer_last": prefer_last})
        best = latest if best is None else best.updated(latest, catalog, settings)
    return best.entry["step"]


@pytest.mark.parametrize("monitor", ["AP", "val_loss"])
@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        pytest.param([9, 5, 7], [6, 6, 6], 2, id="a lead on three images"),
        pytest.param([7], [6], 2, id="one image"),
        pytest.param([9, 5, 7] * 20, [6, 6, 6] * 20, 1, id="the same lead on sixty"),
        pytest.param([9, 5], [0, 1], 1, id="a collapse on two images"),
        pytest.param([5, 5], [6, 6], 2, id="a gain"),
    ],
)
def test_only_a_clear_lead_beats_the_later_validation(earlier, later, expected, monitor):
    assert best_step(earlier, later, monitor=monitor) == expected


def test_small_falls_do_not_add_up():
    falling = [9, 9, 9, 9], [7, 9, 9, 9], [7, 7, 9, 9], [7, 7, 7, 9], [7, 7, 7, 7]
    assert best_step(*falling[-2:]) == 2
    assert best_step(*falling) == 4


def test_without_prefer_last_the_highest_score_wins():
    assert best_step([9, 5, 7], [6, 6, 6], prefer_last=False) == 1


def test_an_older_runs_best_is_its_highest():
    history = [{"step": step, "AP": ap} for step, ap in enumerate([0.1, 0.5, 0.5, 0.2], 1)]
    assert RunState(config={}, history=history).best["step"] == 3


def test_a_runs_files_agree_on_its_best_across_a_resume(new_run, monkeypatch):
    run = new_run("trainer.max_epochs=9", "data.batch_size=7", "early_stopping.patience=3")
    # On how many of the five images all is found: the peak, two falls within noise, and one beyond it.
    found = iter([5, 4, 3, 2])

    def perfect_on_some(_):
        truth = truth_as_results(catalogs[0])
        return truth.select(truth.images < next(found))

    catalogs = []
    monkeypatch.setattr("frcnn.training.validation.Results.from_detections", perfect_on_some)
    run.start(on_train_start=lambda trainer: catalogs.append(trainer.datamodule.val), **stop_after(4))
    output = run.resume()

    state = RunState.of(run.checkpoint())
    third = state.history[2]
    assert (state.step, state.finished) == (4, True)  # patience counts from the peak
    assert run.checkpoint("best")["global_step"] == 3
    assert state.best == third
    assert json.loads((run.folder / "metrics.json").read_text())["AP"] == third["AP"]
    assert frcnn.train({"ckpt_path": "last", "run_dir": run.folder}).metrics["AP"] == third["AP"]
    assert frcnn.list_runs({"runs_dir": run.folder.parent})[0]["AP"] == third["AP"]
    assert "Epoch 1 had AP 1.000, a lead too small to trust." in output
