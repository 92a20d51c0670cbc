"""Keeps a logger's failure from the run: it costs one warning and a few seconds, whatever the logger does."""

import inspect
import math
import queue
import textwrap
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any

from lightning.pytorch.loggers.logger import DummyExperiment, Logger

from frcnn import terminal
from frcnn.config.secrets import redacted
from frcnn.errors import UserError

Call = Callable[[Any], Any]  # gets the real logger

_QUICK_SECONDS = 0.25  # a call that is quicker is done when it returns, as it would be without the guard
_SLOW_CALLS = 8  # after so many that were not, training no longer waits at all
_COMPUTING_SECONDS, _IF_COMPUTING = 0.02, 6  # of the CPU in half a second, and the factor on the timeout for that
_LONGEST_BACKLOG = 10_000  # calls
_RETRY_SECONDS = 30
_FAILED = object()
_MISTAKES = (UserError, TypeError, ValueError, ImportError, AttributeError)  # in a logger's name or arguments


class GuardedLogger:
    """Stands in for a logger, also to `isinstance`, and has a thread make the calls, in their order.

    A logger that is slow, or comes back, still gets all that has queued up. A call that raises is dropped.
    """

    def __init__(self, name: str, make: Callable[[], Any], *, timeout: float) -> None:
        """Even making a logger may wait for a server. A mistake in its settings is raised here."""
        self._guarded: Any = None
        self._title, self._timeout, self._slow_calls = name, timeout, 0
        self._calls: queue.SimpleQueue[tuple[Call, Future[Any], bool] | None] = queue.SimpleQueue()
        self._latest: Future[Any] = Future()
        self._asked = self._latest
        self._busy_since = time.monotonic()  # of the current call: inf when there is none, -inf when it is hopeless
        self._closed, self._warning = threading.Event(), threading.Lock()
        threading.Thread(target=self._work, args=(make, self._latest), name=f"logger {name}", daemon=True).start()
        self._wait(self._latest)

    # For frcnn

    def send(self, call: Call, *, until_it_works: bool = False) -> None:
        """`until_it_works` is for a call that all later ones depend on."""
        was_idle, done = self._latest.done(), self._enqueue(call, until_it_works)
        if was_idle and self._slow_calls < _SLOW_CALLS:
            self._slow_calls += len(wait([done], _QUICK_SECONDS).not_done)
        elif self.is_stalled:
            self._warn_of_silence()

    def ask(self, call: Call) -> Any:
        """The call's result. None if it fails, if it is not in time, or if the one before is still awaited."""
        done = self._enqueue(call)
        if not self._asked.done():
            return None
        result = self._wait(done)
        self._asked = done
        return result

    def close(self) -> None:
        self._closed.set()
        self._calls.put(None)
        self._wait(self._latest)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._busy_since > self._timeout

    # For Lightning and the user's code

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        figures = dict(metrics)
        self.send(lambda logger: logger.log_metrics(metrics=figures, step=step))

    def save(self) -> None:
        self.send(lambda logger: logger.save())

    def finalize(self, status: str) -> None:
        self.send(lambda logger: logger.finalize(status))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return GuardedLogger if self._guarded is None else type(self._guarded)

    def __getattr__(self, name: str) -> Any:
        """A method or a property may reach the server. `experiment` is the service's own client, and not guarded."""
        if self._closed.is_set():
            return getattr(self._guarded, name)
        declared = inspect.getattr_static(Logger if self._guarded is None else self._guarded, name, None)
        if inspect.isfunction(declared):
            return lambda *args, **options: self.ask(lambda logger: getattr(logger, name)(*args, **options))
        if not isinstance(declared, property) and self._guarded is not None:
            return getattr(self._guarded, name)
        value = self.ask(lambda logger: getattr(logger, name))
        return DummyExperiment() if value is None and name == "experiment" else value

    # The thread

    def _work(self, make: Callable[[], Any], made: Future[Any]) -> None:
        try:
            self._guarded = make()
        except BaseException as error:
            if isinstance(_first_cause(error), _MISTAKES) and not self.is_stalled:
                made.set_exception(error)
            else:
                self._warn_of_failure(error)
                self._busy_since = -math.inf
            return
        self._busy_since = math.inf
        made.set_result(None)
        for call, done, until_it_works in iter(self._calls.get, None):
            self._busy_since = time.monotonic()
            while (outcome := self._attempt(call)) is _FAILED and until_it_works:
                self._busy_since = -math.inf
                if self._closed.wait(_RETRY_SECONDS):
                    return
            self._busy_since = math.inf
            done.set_result(None if outcome is _FAILED else outcome)

    def _attempt(self, call: Call) -> Any:
        try:
            return call(self._guarded)
        except BaseException as error:  # also a library's sys.exit
            self._warn_of_failure(error)
            return _FAILED

    def _enqueue(self, call: Call, until_it_works: bool = False) -> Future[Any]:
        done: Future[Any] = Future()
        if self._calls.qsize() < _LONGEST_BACKLOG:
            self._calls.put((call, done, until_it_works))
            self._latest = done
        return done

    def _wait(self, done: Future[Any]) -> Any:
        """A logger that computes, as MLflow does when it makes its database, is not hanging, and gets longer."""
        began, is_computing = time.monotonic(), True
        while not done.done():
            if time.monotonic() - min(began, self._busy_since) > self._timeout * (_IF_COMPUTING if is_computing else 1):
                self._warn_of_silence()
                return None
            used = time.process_time()
            wait([done], 2 * _QUICK_SECONDS)
            is_computing = time.process_time() - used > _COMPUTING_SECONDS
        return done.result()

    def _warn_of_silence(self) -> None:
        self._warn(f"has not answered within trainer.logger_timeout={self._timeout:g} seconds")

    def _warn_of_failure(self, error: BaseException) -> None:
        cause = _first_cause(error)
        self._warn(f"failed ({textwrap.shorten(redacted(f'{type(cause).__name__}: {cause}'), 300)})")

    def _warn(self, what: str) -> None:
        if self._warning.acquire(blocking=False):
            terminal.warn(
                f"the logger {self._title} {what}. The run and its checkpoints are not affected, but that logger "
                "may lack some figures. train.log and the report have the scores."
            )


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)
