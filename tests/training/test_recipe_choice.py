"""The recipe that a GPU or trainer.budget gives a new run, on machines that are described, and what becomes of it."""

import time
from dataclasses import replace

import numpy as np
import pytest

from frcnn.config.composing import compose_job
from frcnn.datasets.dataset import open_dataset
from frcnn.errors import UserError
from frcnn.runs.checkpoint import RunState, write_checkpoint
from frcnn.runs.identity import as_requested
from frcnn.training import estimates, recipes
from frcnn.training.parts import Parts
from frcnn.training.preparation import prepared_run
from tests.hardware.conftest import machine  # noqa: F401 (a fixture)
from tests.training.harness import stop_after

SMALL, BASE = "facebook/dinov2-small", "facebook/dinov2-base"
H100, T4 = {"gib": 80, "capability": (9, 0)}, {"gib": 15, "capability": (7, 5)}


def settings_of(keys):
    return as_requested(compose_job("train", keys)).settings


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    monkeypatch.setattr(recipes, "download_vit", lambda name: None)


@pytest.fixture(scope="module")
def dataset(shapes):
    return open_dataset({"root": str(shapes)})


@pytest.fixture
def choose(dataset, machine, monkeypatch):  # noqa: F811
    """The settings with their recipe. The larger transformer needs 10 minutes, and experiment=accurate an hour."""
    monkeypatch.setattr(
        recipes, "needed_seconds", lambda runs, _: (3600 if run.model.test_flip else 600 for run in runs)
    )

    def choose(keys=None, *, card=None, gpus=1, images=480):
        machine(gpus=gpus if card else 0, **card or {})
        settings = settings_of(keys or {}).updated(
            {"trainer.accelerator": "cuda" if card else "cpu", "trainer.devices": gpus}
        )
        train = dataset.splits["train"].select(np.arange(images) % 8)
        data = replace(dataset, splits=dataset.splits | {"train": train})
        return settings.updated(recipes.choose_recipe(settings, data, started=time.time()))

    return choose


# A time budget


@pytest.mark.parametrize("card", [None, H100])
@pytest.mark.parametrize(
    ("budget", "transformer", "size_limit"),
    [("1m", SMALL, 448), ("10m", SMALL, 448), ("20m", BASE, 448), ("2h", BASE, 640)],
)
def test_more_time_buys_a_larger_recipe(choose, card, budget, transformer, size_limit):
    settings = choose({"trainer.budget": budget}, card=card)
    assert (settings.model.vit.name, settings.derive.size_limit) == (transformer, size_limit)


def test_a_cpu_without_a_budget_has_no_recipe(choose):
    assert choose().plain == settings_of({}).updated({"trainer.accelerator": "cpu"}).plain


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


@pytest.mark.parametrize(("keys", "card"), [({"trainer.budget": "2h"}, None), ({}, H100)])
def test_without_the_network_the_default_transformer_stays(choose, monkeypatch, capsys, keys, card):
    def offline(name):
        raise UserError("no network")

    monkeypatch.setattr(recipes, "download_vit", offline)
    settings = choose(keys, card=card)
    assert (settings.model.vit.name, settings.derive.size_limit) == (SMALL, 640)
    assert "cannot be downloaded" in capsys.readouterr().out


def test_the_estimate_counts_stored_features_once_and_builds_one_model(dataset, monkeypatch):
    built, build = [], estimates.build_model
    monkeypatch.setattr(estimates, "_seconds", lambda work: work().isfinite().item())
    monkeypatch.setattr(estimates, "build_model", lambda *given, **named: built.append(1) or build(*given, **named))
    keys = {"model.vit.name": "test_vit", "model.min_size": 64, "trainer.accelerator": "cpu"}
    stored, anew = estimates.needed_seconds([settings_of(keys | {"cache.max_gb": gb}) for gb in (1, 0)], dataset)
    steps, images = 40 * 8 * 1.25, 8 + 4
    assert (stored, anew) == (steps + images, steps + 40 * images)
    assert len(built) == 1


def test_on_a_gpu_the_budget_still_chooses_the_length(choose):
    settings = choose({"trainer.budget": "1m"}, card=H100)
    assert (settings.data.batch_size, settings.trainer.max_epochs) == (16, None)


# A GPU


def test_a_gpu_gets_the_accurate_model_and_a_larger_batch(choose, capsys):
    settings, accurate = choose(card=H100), settings_of({"experiment": "accurate"})
    assert (settings.model.plain, settings.data.augment.plain) == (accurate.model.plain, accurate.data.augment.plain)
    assert (settings.data.batch_size, settings.optim.lr) == (16, 2 * accurate.optim.lr)
    assert "80 GiB: data.batch_size=16 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gib", "size", "transformer", "batch_size"),
    [(4, 640, BASE, 16), (4, 960, BASE, 8), (4, 1280, BASE, 4), (8, 1280, BASE, 8), (1.5, 640, SMALL, 1)],
)
def test_the_batch_fits_the_memory(choose, gib, size, transformer, batch_size):
    settings = choose({"model.min_size": size, "model.max_size": size}, card={"gib": gib})
    assert (settings.model.vit.name, settings.data.batch_size) == (transformer, batch_size)


@pytest.mark.parametrize(("images", "batch_size"), [(30, 4), (100, 4), (205, 8), (494, 16), (5000, 16)])
def test_few_images_still_get_enough_steps(choose, images, batch_size):
    settings = choose(card=H100, images=images)
    assert settings.data.batch_size == batch_size
    assert settings.trainer.max_epochs * np.ceil(images / batch_size) >= 600


def test_short_epochs_are_validated_a_few_times_unless_validations_are_counted(choose):
    assert choose(card=H100).trainer.check_val_every_n_epoch == 4
    assert choose({"early_stopping.patience": 3}, card=H100).trainer.check_val_every_n_epoch == "auto"


@pytest.mark.parametrize(("gpus", "images", "batch_size"), [(2, 5000, 32), (3, 5000, 24), (4, 480, 16), (8, 30, 8)])
def test_several_gpus_share_the_batch_equally(choose, gpus, images, batch_size):
    assert choose(card=H100, gpus=gpus, images=images).data.batch_size == batch_size


def test_accumulating_half_batches_is_the_same_recipe(choose):
    whole = choose(card=H100)
    halves = choose({"trainer.accumulate_grad_batches": 2}, card=H100)
    assert halves.data.batch_size == 8
    assert (halves.optim.lr, halves.trainer.max_epochs) == (whole.optim.lr, whole.trainer.max_epochs)


@pytest.mark.parametrize(
    "keys",
    [
        {"data.batch_size": 2, "optim.lr": 1.5e-3, "model.test_flip": False, "data.augment.zoom": 1.25},
        {"trainer.max_epochs": 3, "trainer.check_val_every_n_epoch": 1},
        {"trainer.max_steps": 5},
        {"optim": "sgd", "data/augment": "standard"},
    ],
)
def test_on_a_gpu_the_users_keys_win(choose, keys):
    asked, settings = compose_job("train", keys), choose(keys, card=H100)
    assert settings.model.vit.name == BASE
    assert replace(asked, settings=settings).given == asked.given


@pytest.mark.parametrize(
    "keys", [{"model": "resnet50_fpn"}, {"experiment": "accurate"}, {"weights": "coco"}, {"model.roi.samples": 512}]
)
def test_a_model_or_an_experiment_of_the_users_has_no_recipe(choose, keys):
    assert choose(keys, card=H100).plain == settings_of(keys).updated({"trainer.accelerator": "cuda"}).plain


# Stored and resumed


@pytest.fixture
def plan_on(machine, shapes, tmp_path):  # noqa: F811
    """Prepares a run on a described machine, and saves it as if it had made a step."""

    def plan_on(card, keys=None, *, gpus=1):
        machine(gpus=gpus if card else 0, **card or {})
        job = compose_job("train", {"data.root": shapes, "runs_dir": tmp_path, **(keys or {})})
        with prepared_run(job, Parts()) as (plan, dataset, _):
            classes, cursor = list(dataset.splits["train"].classes), {"epoch": 0, "images": 4}
            state = RunState(config=plan.settings.plain, requested=plan.requested, classes=classes, cursor=cursor)
            content = {"frcnn": state.state_dict(), "state_dict": {}, "optimizer_states": [{}], "global_step": 1}
            (plan.run_dir / "checkpoints").mkdir(exist_ok=True)
            write_checkpoint(content, plan.run_dir / "checkpoints/last.ckpt")
        return plan

    return plan_on


def recipe_of(plan):
    settings = plan.settings
    return plan.run_dir, settings.model.plain, settings.data.plain, settings.optim.plain, settings.trainer.max_epochs


@pytest.mark.parametrize("ckpt_path", ["auto", "last"])
def test_a_run_keeps_its_recipe_on_any_machine_and_gets_that_machines_precision(plan_on, capsys, ckpt_path):
    plans = [plan_on(H100), *(plan_on(card, {"ckpt_path": ckpt_path}) for card in (None, T4, H100))]
    assert plans[0].settings.model.vit.name == BASE
    assert [recipe_of(plan) for plan in plans] == [recipe_of(plans[0])] * 4
    assert [plan.settings.trainer.precision for plan in plans] == ["bf16-mixed", "32-true", "16-mixed", "bf16-mixed"]
    output = capsys.readouterr().out
    assert output.count("Recipe for") == 1
    assert "defaults have changed" not in output


def test_a_run_from_a_cpu_gets_no_recipe_on_a_gpu(plan_on):
    first = plan_on(None)
    assert recipe_of(plan_on(H100, {"ckpt_path": "auto"})) == recipe_of(first)


@pytest.mark.parametrize(
    "keys", [{"data.batch_size": 2}, {"model": "dinov2_lite"}, {"data/augment": "standard"}], ids=str
)
def test_asking_for_a_default_that_the_recipe_replaced_is_another_run(plan_on, keys):
    plan_on(H100)
    assert plan_on(H100, {"ckpt_path": "auto", **keys}).saved is None


def test_a_resume_can_go_back_to_the_default_batch(plan_on):
    first = plan_on(H100)
    plan = plan_on(T4, {"ckpt_path": "last", "run_dir": first.run_dir, "data.batch_size": 2})
    assert (first.settings.data.batch_size, plan.settings.data.batch_size) == (4, 2)


def test_typed_bfloat16_gives_way_on_a_card_without_it(plan_on):
    plan_on(H100, {"trainer.precision": "bf16-mixed"})
    assert plan_on(T4, {"ckpt_path": "last"}).settings.trainer.precision == "16-mixed"


@pytest.mark.parametrize("ckpt_path", ["auto", "last"])
def test_a_run_from_when_float32_was_the_default_keeps_it(plan_on, monkeypatch, ckpt_path):
    def as_it_was(job):
        return as_requested(replace(job, settings=job.settings.updated({"trainer.precision": "32-true"})))

    with monkeypatch.context() as patch:
        patch.setattr("frcnn.training.preparation.as_requested", as_it_was)
        plan_on(None)
    plan = plan_on(H100, {"ckpt_path": ckpt_path})
    assert (plan.saved.step, plan.settings.trainer.precision) == (1, "32-true")


def test_four_gpus_need_no_batch_size_unless_there_is_no_recipe(plan_on):
    assert plan_on(H100, {"trainer.devices": 4}, gpus=4).settings.data.batch_size == 4
    with pytest.raises(UserError, match=r"Use data\.batch_size=4"):
        plan_on(H100, {"trainer.devices": 4, "model": "resnet18_lite"}, gpus=4)


def test_a_resume_trains_on_with_the_recipe(new_run, monkeypatch):
    monkeypatch.setattr("frcnn.training.preparation.choose_recipe", lambda *_, **__: {"model.roi.width": 24})
    run = new_run("trainer.budget=1h")
    run.start(**stop_after(1))
    monkeypatch.setattr("frcnn.training.preparation.choose_recipe", None)
    run.start("ckpt_path=auto", **stop_after(2))
    assert run.checkpoint()["global_step"] == 2
    assert run.checkpoint()["frcnn"]["config"]["model"]["roi"]["width"] == 24
