"""Tries frcnn on this machine's GPU, and writes one Markdown page to send in.

It runs the GPU tests and a user's commands, and then times training on its own and beside torchvision. A section that
fails, or has no time left, is reported and the others go on. The page has no user name, host name or credential.
"""

import argparse
import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from frcnn import shell, terminal
from frcnn.addresses import MASK, masked
from frcnn.errors import UserError, first_line

REPOSITORY = Path(__file__).resolve().parents[1]
_MINUTES = 7.5  # of the whole report; each command's own limit grows and shrinks with it
_LAST_LINES = 25  # of a failed command's output
_LONGEST_LINE = 400
_SECRET_VARIABLE = re.compile(r"(?i)token|secret|password|credential|_key$")
_FIRST_STEP = "  batch "  # is in the first line of progress
_WORTH_SHOWING = r"^(Recipe for|Model:|Derived|Training on|Resuming at|Finished|Paused|hint:|warning:|error:)"


class Failed(Exception):
    """Says what went wrong, in one line."""


@dataclass
class Section:
    title: str
    result: str = "not run"
    seconds: float = 0.0
    lines: list[str] = field(default_factory=list)


class Report:
    def __init__(self, scratch: Path, out: Path, data: Path | None, *, rehearsal: bool, minutes: float) -> None:
        self.scratch, self.data, self.rehearsal = scratch, data, rehearsal
        self.device = "cpu" if rehearsal else "cuda:0"
        self.sections: list[Section] = []
        self.targets = dict.fromkeys(TARGETS, "not measured")
        self._out, self._started, self._seconds = out, time.monotonic(), 60 * minutes
        self.patience = minutes / _MINUTES
        self._running: set[subprocess.Popen[str]] = set()
        self._writing = threading.Lock()

    def add(self, title: str, work: Callable[["Report", Section], None]) -> None:
        section, started = Section(title), time.monotonic()
        self.sections.append(section)
        try:
            work(self, section)
            section.result = "ok"
        except Exception as error:  # any fault is a finding
            section.result = f"FAILED: {first_line(error) if isinstance(error, Failed) else repr(error)}"
        section.seconds = time.monotonic() - started
        terminal.say(f"{title}: {section.result} ({section.seconds:.0f} s)")
        with self._writing:
            self._out.write_text(self.page(), "utf-8")

    def train(self, section: Section, name: str, *keys: str, **options: object) -> str:
        """A new run of the default model, in the folder `name`."""
        data = [] if self.data is None else [shell.override("data.root", self.data)]
        tiny = ["experiment=smoke", "trainer.accelerator=cpu"] if self.rehearsal else []
        return self.frcnn(section, "train", *tiny, *data, *keys, self.runs(name), **options)

    def runs(self, name: str) -> str:
        return shell.override("runs_dir", self.scratch / name)

    def frcnn(self, section: Section, *arguments: str, **options: object) -> str:
        return self.python(section, "frcnn", *arguments, **options)

    def python(
        self,
        section: Section,
        *arguments: str,
        status: int = 0,
        says: str = "",
        shows: str = _WORTH_SHOWING,
        stop_at: str | None = None,
        limit: float = 150,
    ) -> str:
        """Runs a module, which must end with `status` and say `says`. It gets SIGTERM at a line with `stop_at`."""
        limit = min(limit * self.patience, self._started + self._seconds - time.monotonic())
        if limit <= 0:
            raise Failed("no time was left; --minutes gives more")
        section.lines.append(f"$ {' '.join(arguments)}")
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=REPOSITORY,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "XDG_STATE_HOME": str(self.scratch / "state")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that its own children can be ended with it
        )
        self._running.add(process)
        timer, lines, started = threading.Timer(limit, _kill, [process]), [], time.monotonic()
        timer.start()
        with process:
            for line in process.stdout:
                lines.append(line.rstrip())
                if stop_at is not None and stop_at in line:
                    process.terminate()
                    stop_at = None
        timer.cancel()
        self._running.discard(process)
        output = "\n".join(lines)
        if process.returncode == status and says in output:
            section.lines += [line for line in lines if re.search(shows, line)]
            return output
        section.lines += lines[-_LAST_LINES:]
        if time.monotonic() - started >= limit:
            raise Failed(f"it was ended after {limit:.0f} s")
        if process.returncode != status:
            raise Failed(f"exit status {process.returncode}, not {status}")
        raise Failed(f"it did not say '{says}'")

    def stop(self) -> None:
        self._seconds = 0
        for process in list(self._running):
            _kill(process)

    def page(self) -> str:
        places = {self.data: "DATA", self.scratch: "TMP", Path(sys.prefix): "VENV", REPOSITORY: "REPOSITORY"}

        def shown(line: str) -> str:
            return terminal.printable(without_private(line, places))[:_LONGEST_LINE]

        lines = ["# frcnn on a GPU", ""]
        if self.rehearsal:
            lines += ["**A rehearsal with a tiny model on a CPU. No figure here says anything about a GPU.**", ""]
        lines += [f"Made in {time.monotonic() - self._started:.0f} s by `make gpu-report`.", ""]
        lines += ["| Target | Measured |", "|---|---|"]
        lines += [f"| {TARGETS[name]} | {figure} |" for name, figure in self.targets.items()]
        lines += ["", "| Section | Seconds | Result |", "|---|---|---|"]
        for each in self.sections:
            lines.append(f"| {each.title} | {each.seconds:.0f} | {shown(each.result).replace('|', '/')} |")
        for each in self.sections:
            lines += ["", f"## {each.title}", "", *(f"    {shown(line)}" for line in each.lines)]
        return "\n".join(lines) + "\n"


def _kill(process: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def without_private(text: str, places: Mapping[Path | None, str]) -> str:
    """With short names for these folders and the home folder, and with no credential, user name or host name."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= 8:
            text = text.replace(value, MASK)
    folders = {str(folder): name for folder, name in {**places, Path.home(): "~"}.items() if folder and folder.name}
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, folders[folder])
    names = {socket.gethostname(): "HOST", socket.gethostname().partition(".")[0]: "HOST"}
    with suppress(OSError, KeyError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        # Not within a key, as in data.root for the user root.
        text = re.sub(rf"(?<![^\W_])(?<!data\.){re.escape(name)}(?![^\W_])", stand_in, text) if name else text
    return masked(text)


# The user's commands, on small images so that a CPU can take a step too

_SMALL = ("model.min_size=224", "model.max_size=320", "data.batch_size=4", "trainer.limit_val_batches=2")


def doctor(report: Report, section: Section) -> None:
    report.frcnn(section, "doctor", shows=".")


def tests(report: Report, section: Section) -> None:
    options = ["-q", "-rfE", "--tb=line", "-p", "no:cacheprovider", f"--basetemp={report.scratch / 'tests'}"]
    report.python(section, "pytest", "-m", "gpu", "tests/gpu", *options, shows=r"\d+ (passed|skipped)", limit=180)


def train_and_stop(report: Report, section: Section) -> None:
    says = f"weights on {report.device}, first batch on {report.device}"
    report.train(section, "moved", *_SMALL, "trainer.max_steps=40", stop_at=_FIRST_STEP, status=143, says=says)


def resume_on_the_cpu(report: Report, section: Section) -> None:
    keys = ["ckpt_path=last", report.runs("moved"), "trainer.accelerator=cpu"]
    report.frcnn(section, "train", *keys, stop_at=_FIRST_STEP, status=143, says="weights on cpu")


def resume_back(report: Report, section: Section) -> None:
    keys = ["ckpt_path=last", report.runs("moved"), f"trainer.accelerator={report.device.partition(':')[0]}"]
    report.frcnn(section, "train", *keys, says=f"weights on {report.device}")


def evaluate(report: Report, section: Section) -> None:
    out = shell.override("out", report.scratch / "scores")
    report.frcnn(section, "eval", "ckpt_path=last", report.runs("moved"), out, shows=r"^AP |auto chose")


def predict(report: Report, section: Section) -> None:
    from frcnn.datasets.demo import write_shapes

    write_shapes(report.scratch / "images", counts={"test": 10}, size=192)
    keys = [shell.override("source", report.scratch / "images"), shell.override("out", report.scratch / "found")]
    report.frcnn(section, "predict", "ckpt_path=last", report.runs("moved"), *keys, shows="^Images:|auto chose")


def export(report: Report, section: Section) -> None:
    out = shell.override("out", report.scratch / "model.onnx")
    report.frcnn(section, "export", "ckpt_path=last", report.runs("moved"), out, shows=r"model\.onnx")


def too_many_devices(report: Report, section: Section) -> None:
    from frcnn.hardware.devices import gpu_count

    keys = ["trainer.accelerator=gpu", f"trainer.devices={gpu_count() + 1}", report.runs("refused")]
    report.frcnn(section, "train", *keys, status=2, says="Use trainer.", shows=".")


def sweep(report: Report, section: Section) -> None:
    keys = [*_SMALL, "trainer.max_steps=3", "seed=0,1"]
    report.train(section, "sweep", "-m", *keys, says=f"weights on {report.device}", shows="^(Job|Recipe for|Finished)")


def out_of_memory(report: Report, section: Section) -> None:
    probe = "callbacks.probe._target_=benchmarks.gpu_probes.OutOfMemory"
    report.train(section, "memory", *_SMALL, probe, status=1, says="Lower data.batch_size", shows="^(error|Lower)")


# The timings, each with the machine to itself

TARGETS = {
    "speed": "a `resnet50_fpn` step is twice as fast as torchvision's",
    "busy": "the device is busy for 80% of a default step",
    "whole": "road-traffic takes two minutes from command to report, on an H100",
}


def beside_torchvision(report: Report, section: Section) -> None:
    file, data = report.scratch / "speed.json", [] if report.data is None else ["--data", str(report.data)]
    size = ["--device", "cpu", "--cases", "resnet18_fpn:64:1", "--rounds", "1"] if report.rehearsal else []
    options = ["--autocast", "--against", "--training-steps", "2" if report.rehearsal else "40", *size, *data]
    report.python(section, "benchmarks.speed", *options, "--cache", str(report.scratch), "--out", str(file), shows=".")
    [(case, ratio)] = json.loads(file.read_text("utf-8")).items()
    report.targets["speed"] = f"{ratio:.2f} times, for {case} (preset:size:batch)"


def default_step(report: Report, section: Section) -> None:
    file, steps = report.scratch / "profile.json", 2 if report.rehearsal else 20
    probe = {"_target_": "benchmarks.gpu_probes.StepProfile", "out": file, "steps": steps}
    keys = [shell.override(f"callbacks.probe.{name}", value) for name, value in probe.items()]
    keys += [f"trainer.max_steps={3 * steps}", "trainer.limit_val_batches=0", "trainer.enable_checkpointing=false"]
    report.train(section, "profile", *keys)
    measured = json.loads(file.read_text("utf-8"))
    section.lines += [f"{value:10.2f}  {name}" for name, value in measured["figures"].items()]
    section.lines += [f"{spent:10.2f}  ms a step in {name[:120]}" for name, spent in measured["kernels"]]
    report.targets["busy"] = f"{measured['figures']['busy share']:.0%}"


def whole_run(report: Report, section: Section) -> None:
    started = time.monotonic()
    output = report.train(
        section, "whole", f"trainer.max_time={140 * report.patience:.0f}", shows=rf"{_WORTH_SHOWING}|  AP ", limit=180
    )
    seconds, data = time.monotonic() - started, "the demo" if report.data is None else "DATA"
    is_finished = "\nFinished" in output
    report.targets["whole"] = (
        f"{seconds:.0f} s on {data}" if is_finished else f"unfinished after {seconds:.0f} s on {data}"
    )
    if report.data is not None:
        section.lines += [line for line in output.splitlines() if re.match(r"(split|train|val) ", line)]


# The lanes run side by side, each in its order.
LANES = [
    {"GPU tests": tests},
    {
        "Train and stop": train_and_stop,
        "Resume on the CPU": resume_on_the_cpu,
        "Resume on the GPU": resume_back,
        "Eval": evaluate,
        "Predict": predict,
        "Export": export,
    },
    {"Doctor": doctor, "Too many devices": too_many_devices, "Sweep": sweep, "Out of memory": out_of_memory},
]
TIMINGS = {"A default step": default_step, "Beside torchvision": beside_torchvision, "A whole run": whole_run}


def download_weights() -> None:
    """Before the clock starts. With them in the cache, nothing needs the network."""
    from frcnn.model.pretrained import _download_imagenet, download_vit

    wanted = {"facebook/dinov2-base": download_vit}
    wanted |= dict.fromkeys(["resnet18.a1_in1k", "resnet50.a1_in1k"], _download_imagenet)
    for name, download in wanted.items():
        try:
            download(name)
        except UserError as error:
            terminal.warn(first_line(error))


def main() -> None:
    from frcnn.hardware.devices import gpu_count, why_no_gpu

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a dataset folder; a target names road-traffic (default: the demo)")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-report_%Y-%m-%d_%H-%M-%S.md")))
    parser.add_argument(
        "--minutes", type=float, default=_MINUTES, help="after which the sections that are left are skipped"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU with a tiny model, to try the report itself"
    )
    options = parser.parse_args()
    if not options.rehearse and not gpu_count():
        parser.error(f"this needs a GPU, but {why_no_gpu()}.\nTo try the report itself on the CPU, add --rehearse.")
    if options.data is not None and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder.")
    if options.out.exists():
        parser.error(f"{options.out} exists.\nName another file with --out.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    if not options.rehearse:
        download_weights()

    with tempfile.TemporaryDirectory(prefix="frcnn-") as scratch, ThreadPoolExecutor(len(LANES)) as pool:
        data = options.data and options.data.resolve()
        report = Report(Path(scratch), options.out, data, rehearsal=options.rehearse, minutes=options.minutes)

        def run(lane: dict[str, Callable[[Report, Section], None]]) -> None:
            for title, work in lane.items():
                report.add(title, work)

        try:
            list(pool.map(run, LANES))
            run(TIMINGS)
        finally:
            report.stop()
    terminal.say(f"\nThe page is {options.out}. Error messages on it may name files or classes of your data.")
    sys.exit(any(section.result != "ok" for section in report.sections))


if __name__ == "__main__":
    main()
