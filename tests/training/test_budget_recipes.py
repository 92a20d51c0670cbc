"""What trainer.budget chooses, on a machine of a given speed."""

import time

import pytest

from frcnn.config.composing import compose_job
from frcnn.datasets.dataset import open_dataset
from frcnn.errors import UserError
from frcnn.runs.identity import as_requested
from frcnn.training import recipes
from tests.training.harness import stop_after

SMALL, BASE = "facebook/dinov2-small", "facebook/dinov2-base"


def settings_of(keys):
    return as_requested(compose_job("train", {"trainer.accelerator": "cpu", **keys})).settings


@pytest.fixture
def choose(shapes, monkeypatch):
    """The larger transformer needs 10 minutes, and experiment=accurate an hour."""
    monkeypatch.setattr(recipes, "needed_seconds", lambda settings, _: 3600 if settings.model.test_flip else 600)
    monkeypatch.setattr(recipes, "download_vit", lambda name: None)
    dataset = open_dataset({"root": str(shapes)})
    return lambda keys: recipes.with_recipe(settings_of(keys), dataset, started=time.time())


@pytest.mark.parametrize(
    ("budget", "transformer", "size_limit"),
    [(None, SMALL, 448), ("10m", SMALL, 448), ("20m", BASE, 448), ("2h", BASE, 640)],
)
def test_more_time_buys_a_larger_recipe(choose, budget, transformer, size_limit):
    settings = choose({"trainer.budget": budget})
    assert (settings.model.vit.name, settings.derive.size_limit) == (transformer, size_limit)


def test_the_largest_is_the_accurate_experiment(choose):
    chosen, accurate = choose({"trainer.budget": "2h"}).plain, settings_of({"experiment": "accurate"}).plain
    sections = ("model", "data", "optim", "derive")
    assert [chosen[each] for each in sections] == [accurate[each] for each in sections]


def test_the_users_keys_stay(choose):
    settings = choose({"trainer.budget": "2h", "data.batch_size": 2, "data/augment": "none"})
    assert (settings.model.vit.name, settings.data.batch_size, settings.data.augment.zoom) == (BASE, 2, 1)


@pytest.mark.parametrize("keys", [{"model": "dinov2_lite"}, {"model.vit.file": "a"}, {"experiment": "cpu_accurate"}])
def test_a_model_that_the_user_chose_stays(choose, keys):
    assert choose({"trainer.budget": "2h", **keys}).model.vit.name == SMALL


def test_without_the_network_the_default_stays(choose, monkeypatch, capsys):
    def offline(name):
        raise UserError("no network")

    monkeypatch.setattr(recipes, "download_vit", offline)
    assert choose({"trainer.budget": "2h"}).model.vit.name == SMALL
    assert "cannot be downloaded" in capsys.readouterr().out


def test_the_estimate_counts_stored_features_once(shapes, monkeypatch):
    monkeypatch.setattr(recipes, "_seconds", lambda work: work().isfinite().item())
    dataset, keys = open_dataset({"root": str(shapes)}), {"model.vit.name": "test_vit", "model.min_size": 64}
    stored, anew = (recipes.needed_seconds(settings_of(keys | {"cache.max_gb": gb}), dataset) for gb in (1, 0))
    steps, images = 40 * 8 * 1.25, 8 + 4
    assert (stored, anew) == (steps + images, steps + 40 * images)


def test_a_resume_keeps_the_choice(new_run, monkeypatch):
    monkeypatch.setattr(
        "frcnn.training.preparation.with_recipe", lambda settings, *_, **__: settings.updated({"model.roi.width": 24})
    )
    run = new_run("trainer.budget=1h")
    run.start(**stop_after(1))
    monkeypatch.setattr("frcnn.training.preparation.with_recipe", None)
    run.start("ckpt_path=auto", **stop_after(2))
    assert run.checkpoint()["global_step"] == 2
    assert run.checkpoint()["frcnn"]["config"]["model"]["roi"]["width"] == 24
