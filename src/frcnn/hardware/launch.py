"""The signals that stop a run, and a launcher that runs one process per device and ends them together.

Lightning's launcher reruns the command line (in a sweep, the whole sweep) and answers a failed rank by killing the
first process. With torch's elastic launcher, the ranks outlive a launcher that is killed, and so its lock on the run's
folder; and a second Ctrl-C reaches them as SIGTERM, so they do not exit at once.
"""

import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import cloudpickle
from lightning.pytorch.loggers import WandbLogger

from frcnn import terminal
from frcnn.errors import Interrupted, RunError, UserError, first_line

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")  # the last is Windows' Ctrl-Break
STOP_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]
_SECONDS_TO_SAVE = 120  # that the other ranks get once one has stopped for a signal
_SECONDS_TO_FAIL = 1  # that they get once one has failed, to give their own reasons
_OTHER_LAUNCHERS = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")  # Lightning would obey them
_RANK_PROGRAM = "import sys; from frcnn.hardware.launch import run_rank; sys.exit(run_rank(sys.argv[1]))"


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in _handled_signals():
        signal.signal(number, handler)


@contextmanager
def handlers_restored() -> Iterator[None]:
    outer = {number: signal.getsignal(number) for number in _handled_signals()}
    try:
        yield
    finally:
        for number, handler in outer.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _handled_signals() -> list[signal.Signals]:
    """Python gives signals to the main thread only, and under nohup a hang-up is to be ignored."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [each for each in STOP_SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]


def launch_ranks(work: Callable[[int], None], count: int) -> None:
    """Call `work(rank)` in each of `count` new processes. Not for Windows."""
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, _frame: object) -> None:
        for process in ranks:
            process.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="frcnn-") as temporary:
        mailbox = Path(temporary)
        (mailbox / "work").write_bytes(pickle.dumps((sys.path, _pickled(work))))
        port = _free_port()
        try:
            with handlers_restored():
                handle_stop_signals(forward)
                ranks.extend(_start_rank(rank, count, port, mailbox) for rank in range(count))
                statuses = _wait(ranks)
        finally:
            for process in ranks:
                with process:
                    process.kill()
        _raise_first_cause(statuses, mailbox)


def _pickled(work: Callable[[int], None]) -> bytes:
    """With the classes that a script or a notebook defines, which a new process could not import."""
    try:
        _Pickler(file := io.BytesIO()).dump(work)
        return file.getvalue()
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"an object of yours cannot be copied to the other processes: {first_line(error)}.\n"
            "Have it open files and connections in its hooks, name it by _target_, or use trainer.devices=1."
        ) from error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """Pickled its own way, a W&B logger would open its run here, and wait for the server."""
        if isinstance(obj, WandbLogger) and obj._experiment is None:
            return object.__new__, (type(obj),), vars(obj)
        return super().reducer_override(obj)


def _start_rank(rank: int, count: int, port: int, mailbox: Path) -> "subprocess.Popen[bytes]":
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "NODE_RANK": 0}
    place |= {"GROUP_RANK": 0, "MASTER_PORT": port}
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_LAUNCHERS}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _RANK_PROGRAM, str(mailbox)],
        env={**inherited, **{name: str(value) for name, value in place.items()}, "MASTER_ADDR": "127.0.0.1"},
        stdin=subprocess.PIPE,
        start_new_session=True,  # or a Ctrl-C would arrive twice: from the terminal and from us
    )


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait(ranks: list["subprocess.Popen[bytes]"]) -> list[int | None]:
    """Exit statuses, None for a rank that outstayed one that stopped or failed."""
    deadline = float("inf")
    while True:
        statuses = [process.poll() for process in ranks]
        for status in filter(None, statuses):
            has_saved = status - 128 in STOP_SIGNALS
            deadline = min(deadline, time.monotonic() + (_SECONDS_TO_SAVE if has_saved else _SECONDS_TO_FAIL))
        if None not in statuses or time.monotonic() > deadline:
            return statuses
        time.sleep(0.05)


def _raise_first_cause(statuses: list[int | None], mailbox: Path) -> None:
    """When one rank fails the others lose their connection to it, which is not worth reporting."""
    for rank, status in enumerate(statuses):
        if status is not None and status < 0 and -status not in STOP_SIGNALS:
            raise RunError(
                f"rank {rank} was killed by {signal.Signals(-status).name}, so all ranks were stopped.\n"
                "If memory ran out, lower data.batch_size or data.num_workers. ckpt_path=last resumes the run."
            )
    for status in filter(None, statuses):
        if (number := -status if status < 0 else status - 128) in STOP_SIGNALS:
            raise Interrupted(number)
    reports = sorted(mailbox.glob("failure-*"), key=lambda file: file.stat().st_mtime_ns)
    if reports:
        raise pickle.loads(reports[0].read_bytes())
    if any(statuses):
        raise RunError(f"the ranks ended with exit statuses {statuses}.")


@terminal.ignore_broken_pipe()
def run_rank(folder: str) -> int:
    mailbox, rank = Path(folder), int(os.environ["RANK"])
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    terminal.console.quiet = rank > 0
    failure: Exception
    try:
        sys.path[:], work = pickle.loads((mailbox / "work").read_bytes())
        pickle.loads(work)(rank)
        return 0
    except KeyboardInterrupt as stop:
        return 128 + (stop.signal if isinstance(stop, Interrupted) else signal.SIGINT)
    except (UserError, RunError, OSError) as explained:
        failure = explained
    except Exception:
        failure = RunError(f"rank {rank} failed, so all ranks were stopped.\n{traceback.format_exc()}")
    draft = mailbox / f"draft-{rank}"
    draft.write_bytes(pickle.dumps(failure))
    draft.rename(mailbox / f"failure-{rank}")
    return 1


def _end_with_launcher() -> None:
    """Standard input closes when the launcher dies, and with it its lock on the run folder."""
    os.read(0, 1)
    os._exit(1)
