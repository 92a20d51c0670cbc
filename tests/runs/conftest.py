import pytest

from frcnn.runs.resuming import Plan


@pytest.fixture
def plan_of(frcnn_cli, monkeypatch):
    """What `frcnn train` would hand to Lightning, and what it said before."""

    def stop(plan, *_):
        raise SystemExit(plan)

    def plan_of(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("frcnn.commands.train.train", stop)
            plan, output = frcnn_cli("train", *arguments)
        assert isinstance(plan, Plan), output
        return plan, output

    return plan_of
