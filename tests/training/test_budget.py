"""trainer.budget, on a clock that only steps and validations move."""

from types import SimpleNamespace

import pytest
import yaml

from frcnn.config.rules import budget_seconds
from frcnn.training.callbacks import budget, progress
from frcnn.training.module import DetectorModule
from tests.training.harness import differences, stop_after

SMALL = ("trainer.limit_val_batches=1", "trainer.logger=false")


@pytest.fixture
def clock(monkeypatch):
    """A step takes 100 seconds, and a validation image 40, times `slowness(step)`."""
    clock = SimpleNamespace(now=0.0, slowness=lambda step: 1)
    real = budget.time.time
    fake = SimpleNamespace(time=lambda: real() + clock.now, perf_counter=lambda: clock.now)
    for module in (budget, progress):
        monkeypatch.setattr(module, "time", fake)

    def charge(name, seconds):
        step = getattr(DetectorModule, name)

        def timed(self, batch, *rest, **options):
            clock.now += seconds(batch) * clock.slowness(self.global_step)
            return step(self, batch, *rest, **options)

        monkeypatch.setattr(DetectorModule, name, timed)

    charge("training_step", lambda batch: 100)
    charge("detect", lambda batch: 40 * len(batch))
    return clock


@pytest.mark.parametrize(
    "slowness",
    [
        pytest.param(lambda step: 1 if step < 6 else 1.6, id="slowing down"),
        pytest.param(lambda step: 2 if step < 5 else 1, id="speeding up", marks=pytest.mark.slow),
        pytest.param(lambda step: 1, id="steady", marks=pytest.mark.slow),
    ],
)
def test_the_run_finishes_within_its_budget_and_uses_most(new_run, clock, slowness):
    run, clock.slowness = new_run(*SMALL, "trainer.budget=1h"), slowness
    run.start()
    assert 0.8 <= clock.now / 3600 <= 1
    last = run.checkpoint()
    assert last["frcnn"]["finished"]
    assert last["frcnn"]["history"][-1]["step"] == last["global_step"]
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["trainer"]["max_steps"] == last["global_step"]


def test_a_resumed_run_is_the_run_of_the_length_that_it_stored(new_run, clock):
    run = new_run(*SMALL, "trainer.budget=20m")
    run.start(**stop_after(5))
    steps = run.checkpoint()["frcnn"]["config"]["trainer"]["max_steps"]
    clock.slowness = lambda step: 5
    run.resume()
    fixed = new_run(*SMALL, f"trainer.max_steps={steps}", "optim.schedule=trapezoid")
    fixed.start()
    assert steps > 5
    assert differences(run.outcome(), fixed.outcome()) == []


def test_a_budget_too_short_for_anything_says_so(new_run, clock):
    run = new_run(*SMALL, "trainer.budget=90s")
    assert "more than trainer.budget" in " ".join(run.start().split())
    assert run.checkpoint()["frcnn"]["finished"]


def test_a_budget_and_a_length_are_refused_together(new_run):
    assert "Leave one out" in new_run("trainer.budget=1m", "trainer.max_steps=3").start(status=2)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10m", 600), ("2h", 7200), ("1h30m", 5400), ("1.5h", 5400), ("90s", 90), ("10min", 600), (10, 0), ("1:30", 0)],
)
def test_times_need_a_unit(text, seconds):
    assert budget_seconds(text) == seconds
