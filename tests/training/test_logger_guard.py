"""No failure of a logger costs a run more than one warning. The servers are our own, on loopback."""

import errno
import json
import pickle
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

import frcnn
from frcnn.hardware.launch import _pickled
from frcnn.training.logger_guard import GuardedLogger
from tests.training.harness import Hooks, differences, interrupt_after, process, weights_of

SHORT = {"trainer.log_every_n_steps": 1, "trainer.max_steps": 2, "trainer.limit_val_batches": 1}
IMPATIENT = {"trainer.logger_timeout": 1}
HOOKS = ("experiment", "save_dir", "log_graph", "log_hyperparams", "log_metrics", "save", "finalize")
FAULTS = {
    "refused": ConnectionRefusedError("no answer from https://me:hunter2@127.0.0.1/api"),
    "full": OSError(errno.ENOSPC, "No space left on device"),
    "exit": SystemExit(3),
}
slow = pytest.mark.slow


class Faulty(Logger):
    """At each of `hooks` it raises a fault, or else hangs until `release` is set."""

    name, version = "faulty", 0

    def __init__(self, hooks=HOOKS, fault=None):
        self.hooks, self.fault, self.steps = hooks, fault, []
        self.reach("__init__")

    def reach(self, hook):
        if hook in self.hooks:
            if self.fault:
                raise FAULTS[self.fault]
            getattr(self, "release", threading.Event()).wait(600)

    experiment = property(lambda self: self.reach("experiment"))
    save_dir = property(lambda self: self.reach("save_dir"))

    def log_metrics(self, metrics, step=None):
        self.reach("log_metrics")
        self.steps.append(step)

    def log_hyperparams(self, params):
        self.reach("log_hyperparams")

    def log_graph(self, model):
        self.reach("log_graph")

    def save(self):
        self.reach("save")

    def finalize(self, status):
        self.reach("finalize")


def logger_warnings(run):
    return [line for line in (run.folder / "train.log").read_text().splitlines() if "warning: the logger" in line]


@pytest.mark.parametrize("fault", [None, "refused", *(pytest.param(each, marks=slow) for each in ("full", "exit"))])
@pytest.mark.parametrize("hooks", [HOOKS, *(pytest.param((hook,), marks=slow) for hook in HOOKS)])
def test_a_failing_logger_costs_one_warning_and_the_others_go_on(tiny, hooks, fault):
    def as_callbacks_do(trainer):  # the run itself has no use for these two
        for logger in trainer.loggers:
            logger.log_graph(trainer.lightning_module)
            getattr(logger, "save_dir", None)

    callback = Hooks({"on_train_start": as_callbacks_do})
    run = frcnn.train(tiny | SHORT | IMPATIENT | {"logger": "csv"}, logger=Faulty(hooks, fault), callbacks=callback)
    assert run.state == "finished"
    assert run.best.is_file()
    [warning] = [line for line in logger_warnings(run) if "Faulty" in line]
    assert "hunter2" not in warning
    assert "val/AP" in (run.folder / "csv/version_0/metrics.csv").read_text()


@pytest.mark.parametrize("fault", [pytest.param(None, marks=slow), "refused"])
def test_a_logger_that_cannot_even_be_made_is_left_out(tiny, fault):
    named = {"_target_": f"{__name__}.Faulty", "hooks": ["__init__"], "fault": fault}
    run = frcnn.train(tiny | SHORT | IMPATIENT | {"logger": None, "logger.mine": named})
    assert run.state == "finished"
    assert len(logger_warnings(run)) == 1


@slow
def test_a_stop_is_saved_and_resumes_exactly_while_the_logger_hangs(tiny):
    unbroken = frcnn.train(tiny | SHORT)
    with pytest.raises(KeyboardInterrupt):
        frcnn.train(tiny | SHORT | IMPATIENT, logger=Faulty(["log_metrics"]), callbacks=interrupt_after(1))
    resumed = frcnn.train({"ckpt_path": "last"}, logger=Faulty())
    assert differences(weights_of(resumed.best), weights_of(unbroken.best)) == []


@slow
@pytest.mark.parametrize("fault", [None, "refused"])
def test_under_ddp_it_is_one_warning_too(tiny, fault):
    run = frcnn.train(tiny | SHORT | IMPATIENT | {"trainer.devices": 2}, logger=Faulty(fault=fault))
    assert run.state == "finished"
    assert len(logger_warnings(run)) == 1


def test_a_logger_that_comes_back_gets_all_that_it_missed_in_order(capsys):
    logger = Faulty(["log_metrics"])
    logger.release = threading.Event()
    guard = GuardedLogger("mine", lambda: logger, timeout=60)
    for step in range(50):
        guard.log_metrics({"loss": 1.0}, step)
    assert logger.steps == []
    logger.release.set()
    guard.close()
    assert logger.steps == list(range(50))
    assert capsys.readouterr().out == ""


def test_a_connection_is_tried_until_it_works(monkeypatch):
    monkeypatch.setattr("frcnn.training.logger_guard._RETRY_SECONDS", 0.01)
    outcomes, logged = [ConnectionError(), ConnectionError()], threading.Event()

    def connect(_):
        if outcomes:
            raise outcomes.pop()

    guard = GuardedLogger("mine", lambda: Faulty([]), timeout=60)
    guard.send(connect, until_it_works=True)
    guard.send(lambda _: logged.set())
    assert logged.wait(60)
    assert outcomes == []
    guard.close()


def test_a_logger_that_computes_is_not_taken_for_one_that_hangs(monkeypatch, capsys):
    monkeypatch.setattr("frcnn.training.logger_guard._IF_COMPUTING", 1000)

    def make():
        while time.thread_time() < 0.7:
            pass
        return Faulty([])

    guard = GuardedLogger("mine", make, timeout=0.1)
    assert isinstance(guard, Faulty)
    guard.close()
    assert capsys.readouterr().out == ""


def test_the_users_code_sees_its_own_logger(tmp_path):
    logger = CSVLogger(tmp_path, name="mine")
    guard = GuardedLogger("mine", lambda: logger, timeout=60)
    assert isinstance(guard, CSVLogger)
    assert guard.experiment is logger.experiment
    assert (guard.name, guard.log_dir) == ("mine", logger.log_dir)
    assert not hasattr(guard, "log_image")
    guard.close()


class MLflow(ThreadingHTTPServer):
    """The few calls of its REST API that a run makes. `state` is "up", "hanging" or an HTTP status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MLflowCalls)
        self.state, self.runs, self.closed = "up", 0, threading.Event()
        self.params, self.tags, self.steps = {}, {}, []

    def answer(self, call, body):
        self.runs += call == "create"
        for each in body.get("params", ()):
            assert self.params.setdefault(each["key"], each["value"]) == each["value"], "MLflow would refuse this"
        self.tags |= {each["key"]: each["value"] for each in body.get("tags", ())}
        self.steps += [int(each["step"]) for each in body.get("metrics", ()) if each["key"] == "train/loss"]
        info = {"run_id": "one", "experiment_id": "1", "lifecycle_stage": "active"}
        data = {kind: [{"key": k, "value": v} for k, v in getattr(self, kind).items()] for kind in ("params", "tags")}
        experiment = {"experiment_id": "1", "lifecycle_stage": "active"}
        return {"experiment": experiment, "run": {"info": info, "data": data}, "run_info": info}


class _MLflowCalls(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if (state := self.server.state) == "hanging":
            self.server.closed.wait(600)
            return
        answer = self.server.answer(self.path.rpartition("/")[2], body) if state == "up" else {}
        self.send_response(200 if state == "up" else state)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    pytest.importorskip("mlflow")
    with MLflow() as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.closed.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("moment", "state"),
    [
        ("on_train_batch_end", "refused"),
        *(
            pytest.param(moment, state, marks=slow)
            for moment in (None, "on_validation_start", "on_train_end")
            for state in ("refused", "hanging", 503, 401)
        ),
    ],
)
def test_mlflow_going_down_costs_one_warning(tiny, mlflow, capsys, moment, state):
    def go_down(*_):
        mlflow.state = state
        if state == "refused":
            mlflow.shutdown()
            mlflow.server_close()

    callbacks = [Hooks({moment: go_down})] if moment else go_down()
    run = frcnn.train(tiny | SHORT | {"logger": "mlflow", "trainer.logger_timeout": 2}, callbacks=callbacks)
    assert run.state == "finished"
    assert len(logger_warnings(run)) == 1
    assert capsys.readouterr().err == ""


def test_mlflow_has_the_current_settings_after_a_resume(tiny, mlflow):
    patient = {"logger": "mlflow", "trainer.logger_timeout": 120}
    first = frcnn.train(tiny | SHORT | patient)
    frcnn.train({"ckpt_path": "last", "run_dir": first.folder, "trainer.max_steps": 3, "optim.lr": 0.5e-3})
    assert (mlflow.runs, mlflow.steps) == (1, [1, 2, 3])
    assert (mlflow.tags["trainer.max_steps"], mlflow.tags["optim.lr"]) == ("3", "0.0005")
    assert "trainer.max_steps" not in mlflow.params
    rates = {key: value for key, value in mlflow.params.items() if key.startswith("optim.lr")}
    assert rates == {"optim.lr": "0.001", "optim.lr.from_step_2": "0.0005"}


@slow
def test_an_outage_during_a_resume_does_not_lose_the_mlflow_run(tiny, mlflow):
    frcnn.train(tiny | SHORT | {"logger": "mlflow", "trainer.logger_timeout": 120})
    for steps, mlflow.state in ((3, 401), (4, "up")):
        frcnn.train({"ckpt_path": "last", "trainer.max_steps": steps})
    assert (mlflow.runs, mlflow.steps) == (1, [1, 2, 4])


@slow
def test_wandb_out_of_reach_costs_one_warning_and_the_process_ends(new_run, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = new_run("logger=wandb", *(f"{key}={value}" for key, value in SHORT.items()))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        with process(tmp_path, *run.start_arguments) as started:
            output = started.finish()
    assert output.count("warning: the logger") == 1
    assert "Traceback" not in output
    assert run.file("best").is_file()


@slow
def test_a_wandb_logger_reaches_the_ranks_without_opening_a_run(monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setattr(wandb, "init", lambda **_: pytest.fail("it has called the server"))
    assert pickle.loads(_pickled(WandbLogger(project="cells"))).name == "cells"
