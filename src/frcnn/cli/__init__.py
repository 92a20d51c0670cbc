"""The `frcnn` program: picks the command, and turns the failures that we explain into exit statuses."""

import difflib
import importlib
import importlib.metadata
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from frcnn import terminal
from frcnn.config.secrets import redacted
from frcnn.errors import Interrupted, RunError, UserError, explained


class Command(NamedTuple):
    module: str  # in frcnn.commands
    summary: str


COMMANDS = {
    "train": Command("train", "train a detector, or resume a run"),
    "eval": Command("eval", "score a checkpoint or a results file"),
    "runs": Command("runs", "list the runs, best first, with the settings that differ"),
    "compare": Command("compare", "say whether one model is better than another, or it is noise"),
    "review": Command("review", "rank the labels that are most likely wrong"),
    "check": Command("check", "audit a dataset before training on it"),
    "select": Command("select", "choose the images to label next, and draft their labels"),
    "predict": Command("predict", "detect objects in images or video"),
    "serve": Command("serve", "serve a model as a web page, an HTTP API and a Label Studio backend"),
    "export": Command("export", "write a model for ONNX Runtime or torchvision"),
    "doctor": Command("doctor", "list versions and devices, and run a step on each"),
    "import": Command("import_", "convert a checkpoint of faster-rcnn.pytorch"),
    "trainval_net": Command("trainval_net", "train with the flags of faster-rcnn.pytorch"),
}


@terminal.ignore_broken_pipe()
def main(arguments: Sequence[str] | None = None) -> int:
    # As an exception, SIGTERM cleans up on its way out. Training puts in a handler of its own, which saves first.
    outer_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (UserError, RunError, OSError) as failure:
        return report_failure(failure)
    except KeyboardInterrupt as stop:
        return 128 + (stop.signal if isinstance(stop, Interrupted) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, outer_handler)
    return 0


def report_failure(failure: UserError | RunError | OSError) -> int:
    """Print the failure and return the exit status that it calls for."""
    if isinstance(failure, OSError):
        failure = explained(failure)
    print(terminal.printable(redacted(f"error: {failure}")), file=sys.stderr)
    return 2 if isinstance(failure, UserError) else 1


def _dispatch(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("--help", "-h", "help"):
        terminal.say(_overview())
    elif name == "--version":
        terminal.say(f"frcnn {importlib.metadata.version('frcnn')}")
    elif name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f" Did you mean `frcnn {close[0]}`?" if close else ""
        raise UserError(f"'{name}' is not a command.{hint}\nThe commands are {', '.join(COMMANDS)}.")
    else:
        module = importlib.import_module(f"frcnn.commands.{COMMANDS[name].module}")
        if "--help" in rest or "-h" in rest:
            terminal.say(module.HELP.strip())
        elif name == "trainval_net":
            if (overrides := module.train_overrides(rest)) is not None:
                _dispatch(["train", *overrides])
        else:
            from frcnn.cli.app import run_app

            run_app(name, module, rest)


def _overview() -> str:
    width = max(map(len, COMMANDS))
    listed = "\n".join(f"  {name:{width}}  {command.summary}" for name, command in COMMANDS.items())
    return f"""\
Train and use Faster R-CNN detectors.

Usage: frcnn COMMAND [KEY=VALUE ...]

{listed}

Examples:
  frcnn train
  frcnn train data.root=path/to/dataset
  frcnn predict ckpt_path=best source=photos

`frcnn COMMAND --help` gives a command's keys and more examples."""
