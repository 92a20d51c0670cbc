"""Hydra's multirun: each job leaves a row in the sweep's folder, and the sweep ends with their table.

Files, because a launcher may run the jobs on other machines.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, ValueType
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from frcnn import shell, terminal
from frcnn.cli import report_failure, sweep_folder
from frcnn.cli.arguments import CommandLine, parsed_value, without_secrets
from frcnn.config.composing import is_group
from frcnn.config.job import Job
from frcnn.config.keys import flatten, rules_of
from frcnn.config.rules import check_values
from frcnn.config.secrets import concealed, redacted
from frcnn.errors import RunError, UserError, first_line
from frcnn.shell import key_of


class SweepStart(Callback):
    """Prepares the sweeper, and learns what only Hydra knows: the folder, and whether plugins will keep files there."""

    folder: ClassVar[Path | None] = None
    has_plugins: ClassVar[bool] = False
    makes_runs_dir: ClassVar[bool] = False
    is_search: ClassVar[bool] = False
    overwrites: ClassVar[bool] = False

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        choices = config.hydra.runtime.choices
        SweepStart.folder = Path(config.hydra.sweep.dir)
        SweepStart.makes_runs_dir = not SweepStart.folder.parent.exists()
        SweepStart.has_plugins = (choices["hydra/launcher"], choices["hydra/sweeper"]) != ("basic", "basic")
        SweepStart.is_search = is_search(config.hydra)
        SweepStart.overwrites = config.get("overwrite") is True
        _conceal_credentials(config)
        if choices["hydra/sweeper"] == "optuna":
            _prepare_optuna(config)


def is_search(hydra_settings: Any) -> bool:
    return hydra_settings.runtime.choices["hydra/sweeper"] != "basic"


def _conceal_credentials(config: DictConfig) -> None:
    """Those in the user's config files. Hydra saves this config, but composes each job's anew."""
    for key, value in flatten(cast(dict[str, Any], OmegaConf.to_container(config))).items():
        if not key.startswith("hydra.overrides") and (stored := concealed(key, value, remember=True)) != value:
            with read_write(config):
                OmegaConf.update(config, key, stored, merge=False)


def _prepare_optuna(config: DictConfig) -> None:
    import optuna

    sweeper = config.hydra.sweeper
    if isinstance(sweeper.direction, Enum):  # the plugin's default, which is to minimise; a user's is text
        sweeper.direction = "minimize" if OmegaConf.select(config, "checkpoint.monitor") == "val_loss" else "maximize"
    if isinstance(sweeper.storage, str):
        try:  # Optuna 2 does not commit a new database's version, as SQLAlchemy 2 needs, and then cannot open it
            optuna.storages.RDBStorage(sweeper.storage, engine_kwargs={"isolation_level": "AUTOCOMMIT"})
        except Exception as error:  # each database has errors of its own
            remedy = "Give a database that exists or can be made, as in hydra.sweeper.storage=sqlite:///study.db"
            refusal = UserError(f"hydra.sweeper.storage cannot be opened: {first_line(error)}\n{remedy}")
            raise SystemExit(report_failure(refusal)) from error  # Hydra would turn any other into a warning


def checked_keys(name: str, overrides: list[str]) -> tuple[str, ...]:
    """The keys that the command line sweeps. A wrong value in a list is refused now, not when its turn comes."""
    parsed = OverridesParser.create().parse_overrides(overrides)
    sweeps = [each for each in parsed if each.is_sweep_override()]
    folder = {each.key_or_group: each.value() for each in parsed}.get("run_dir")
    if name == "train" and sweeps and isinstance(folder, str) and "${" not in folder:
        raise UserError(
            "run_dir names one folder, but each job of a sweep needs its own.\n"
            f"Use {shell.argument('runs_dir', folder)} to keep the jobs' folders there."
        )
    for override in sweeps:
        if override.is_discrete_sweep() and override.value_type != ValueType.GLOB_CHOICE_SWEEP:
            values = [parsed_value(text) for text in override.sweep_string_iterator()]
            if not values:
                raise UserError(f"{(override.input_line or '').lstrip('+')} gives no values.\nCheck its ends and step.")
            if not is_group(key := override.key_or_group):
                check_values([(key, value) for value in values if "${" not in str(value)], rules_of(name))
    return tuple(override.key_or_group for override in sweeps)


def first_job(line: CommandLine) -> CommandLine:
    """The sweep cut down to a single run."""
    overrides = []
    for override in OverridesParser.create().parse_overrides(line.overrides):
        if override.is_interval_sweep():
            start = cast(IntervalSweep, override.value()).start
            overrides.append(f"{override.get_key_element()}={start}")
        elif override.value_type == ValueType.GLOB_CHOICE_SWEEP:
            continue  # only Hydra knows the options that match
        elif override.is_sweep_override():
            overrides.append(f"{override.get_key_element()}={next(override.sweep_string_iterator())}")
        elif override.key_or_group != "hydra.mode":
            overrides.append(cast(str, override.input_line))
    flags = {flag: value for flag, value in line.flags.items() if flag.startswith("--config")}
    return CommandLine(flags, [*overrides, "hydra.mode=RUN"])


@contextmanager
def session(name: str, arguments: list[str], *, own_folder: bool) -> Iterator[list[str]]:
    """Yields the overrides that set a sweep up, and closes one that took place with its table, however it ends."""
    SweepStart.folder = None
    overrides = [f"+hydra.callbacks.frcnn._target_={__name__}.SweepStart"]
    with ExitStack() as cleanup:
        if name == "train":
            overrides.append('hydra.sweep.dir="${runs_dir}/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}"')
        else:
            scratch = Path(tempfile.mkdtemp(prefix="frcnn-sweep-"))  # a job may be told to write there
            cleanup.callback(sweep_folder.tidy, scratch)
            overrides.append(shell.override("hydra.sweep.dir", scratch))
        cleanup.enter_context(_plugin_messages_shown())
        cleanup.callback(_tidy, own_folder)
        try:
            yield overrides
        except (UserError, RunError, OSError) as failure:
            rows = _say_table(name)
            if failed := [str(row["job"]) for row in rows if row["state"] == "failed"]:
                kind = UserError if isinstance(failure, UserError) else RunError
                raise kind(
                    f"{len(failed)} of {len(rows)} jobs failed. The first, job {failed[0]}: {failure}"
                ) from failure
            raise
        except (SystemExit, KeyboardInterrupt):
            if _say_table(name) and name == "train":
                _say_resume_command(arguments)
            raise
        else:
            rows = _say_table(name)
            if SweepStart.folder is not None and SweepStart.is_search:
                sweep_folder.name_the_best_trial(rows, SweepStart.folder)
            if any(row["state"] == "stopped" for row in rows):
                _say_resume_command(arguments)


def run_job(name: str, swept: tuple[str, ...], run: Callable[[tuple[str, ...]], tuple[Job[Any], Any]]) -> float | None:
    """Keeps the job's record, and returns its score for a sweeper. `run` takes the swept keys."""
    settings = HydraConfig.get()
    swept = (*swept, *map(key_of, settings.sweeper.get("params") or {}))
    overrides = cast(list[str], OmegaConf.to_container(settings.overrides.task))
    values = {key_of(each): redacted(each.partition("=")[2]) for each in overrides if key_of(each) in swept}
    own = " ".join(f"{key}={value}" for key, value in values.items())
    record, score = Path(settings.runtime.output_dir, sweep_folder.RECORD), None
    sweep_folder.write_record(record, job=settings.job.num, overrides=own, swept=values, state="stopped")
    terminal.say(f"\nJob {settings.job.num}: {own}", style="bold")
    try:
        job, result = run(swept)
    except Exception as failure:
        sweep_folder.add_to_record(record, state="failed")
        if isinstance(failure, UserError | RunError | OSError):
            report_failure(failure)
        raise
    if name == "train" and result is not None:
        score = result.metrics.get(job.settings.checkpoint.monitor) if result.best else None
        sweep_folder.add_to_record(record, state=result.state, score=score, folder=str(result.folder.absolute()))
    else:
        sweep_folder.add_to_record(record, state="finished")
    if score is None and is_search(settings):
        raise UserError(
            "this job has no score for the sweeper to optimise.\n"
            "A search needs runs that validate and save, and a checkpoint.monitor that is defined on their data."
        )
    return score


def _say_table(name: str) -> list[dict[str, Any]]:
    rows = sweep_folder.read_records(SweepStart.folder) if SweepStart.folder else []
    if rows and SweepStart.folder is not None and name == "train":
        from frcnn.hardware.cluster import detect_cluster  # here, since it imports Lightning

        if (cluster := detect_cluster()) is None or cluster.rank == 0:  # every rank runs the sweep
            sweep_folder.close_training(rows, SweepStart.folder, overwrite=SweepStart.overwrites)
    elif rows:
        terminal.say("\n" + terminal.table(["overrides", "state"], [[row["overrides"], row["state"]] for row in rows]))
    return rows


def _say_resume_command(arguments: list[str]) -> None:
    again = arguments if "ckpt_path" in map(key_of, arguments) else [*arguments, "ckpt_path=auto"]
    shown = [word if without_secrets(word) == word else redacted(without_secrets(word)) for word in again]
    fill_in = " (with your credential in place of ***)" if shown != again else ""
    command = shell.command("train", *shown)
    terminal.say(f"\nTo go on with the whole sweep, skipping its finished jobs{fill_in}:\n  {command}")


def _tidy(own_folder: bool) -> None:
    if own_folder and SweepStart.folder is not None and not SweepStart.has_plugins:
        sweep_folder.tidy(SweepStart.folder)
        if SweepStart.makes_runs_dir:
            with suppress(OSError):  # only if it is empty
                SweepStart.folder.parent.rmdir()


class _PluginMessages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.say(redacted(record.getMessage()))


@contextmanager
def _plugin_messages_shown() -> Iterator[None]:
    """Optuna's best trial and submitit's log folder reach the user only through Hydra's logging, which is off."""
    logger, handler = logging.getLogger("hydra_plugins"), _PluginMessages()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
