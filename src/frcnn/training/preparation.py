"""Before the first step: choose the run, check the machine, read the data, lock the folder, start the ranks."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.dotted import Config, listed, lookup, updated, within
from frcnn.config.job import Job
from frcnn.config.keys import DATA_PATH_KEYS, LENGTH_KEYS, is_identity
from frcnn.config.rules import seconds
from frcnn.config.settings import TrainSettings
from frcnn.datasets.dataset import Dataset, open_dataset
from frcnn.errors import UserError
from frcnn.hardware.cluster import Cluster, Rendezvous, detect_cluster, idle_tasks, join_ranks
from frcnn.hardware.devices import check_own_device, checked_devices, devices_of
from frcnn.hardware.launch import launch_ranks
from frcnn.legacy.training import with_imports
from frcnn.runs import folder, resuming
from frcnn.runs.checkpoint import RunState
from frcnn.runs.finding import with_found_weights
from frcnn.runs.identity import as_requested, without_notes
from frcnn.runs.resuming import Plan
from frcnn.training.derive import with_derived, with_validation_interval
from frcnn.training.exposure import with_exposure
from frcnn.training.optim import check_arguments
from frcnn.training.parts import Parts
from frcnn.training.placement import check_batch, checked_trainer, reset_device_settings
from frcnn.training.recipes import choose_recipe, gets_gpu_recipe
from frcnn.training.trainer import check_validation, expand_fast_dev_run

# Runs in two threads would share the log and the signals, and a folder's lock does not tell them apart.
_one_at_a_time = threading.RLock()

Train = Callable[[int, Rendezvous | None], None]  # one rank's training


@contextmanager
def prepared_run(job: Job[TrainSettings], parts: Parts) -> Iterator[tuple[Plan, Dataset | None, Parts]]:
    """The run with all its settings derived, while its folder is locked. A finished one has no dataset."""
    with _one_at_a_time, ExitStack() as held:
        job, cluster = held.enter_context(with_imports(as_requested(with_found_weights(job)))), detect_cluster()
        rendezvous = None if cluster is None else join_ranks(cluster)
        if rendezvous is not None and rendezvous.cluster.rank > 0:
            yield _received(rendezvous, parts)
            return
        last_of_all = held.enter_context(ExitStack())
        transcript = held.enter_context(folder.Transcript())
        with nullcontext() if rendezvous is None else rendezvous.planning():
            _say_idle_tasks()
            plan, dataset = resuming.choose_run(job), None
            _say_kept_settings(plan, job)
            found = folder.existing_names(Path(plan.settings.run_dir) if plan.settings.run_dir else None)
            if plan.is_finished:
                _check_nothing_is_asked(plan)
            else:
                plan, dataset, parts = _prepare(plan, job.overrides, parts, cluster, held)
        if rendezvous is not None:
            rendezvous.publish({"plan": plan.as_message(), "trains": dataset is not None})
        if dataset is not None:
            last_of_all.enter_context(folder.discarded_if_refused(plan.run_dir, keep=found))
            transcript.keep_in(plan.run_dir)
        yield plan, dataset, parts


def run_on_each_rank(train: Train, plan: Plan) -> None:
    """In this process, unless there are several devices and no launcher has started a process for each."""
    if (cluster := detect_cluster()) is not None:
        train(cluster.rank, join_ranks(cluster))
    elif (ranks := len(devices_of(plan.settings.trainer))) > 1:
        launch_ranks(functools.partial(_train_launched, train, plan), ranks)
    else:
        train(0, None)


def _train_launched(train: Train, plan: Plan, rank: int) -> None:
    with folder.Transcript() as transcript:
        if rank == 0:
            transcript.keep_in(plan.run_dir)
        check_own_device(plan.settings.trainer, rank)
        train(rank, None)


def _received(rendezvous: Rendezvous, parts: Parts) -> tuple[Plan, Dataset | None, Parts]:
    """The other ranks of torchrun or srun get the first one's plan."""
    terminal.console.quiet = True
    cluster, message = rendezvous.cluster, rendezvous.receive()
    plan = Plan.from_message(message["plan"])
    if not message["trains"]:
        return plan, None, parts
    with rendezvous.planning():
        check_own_device(checked_devices(plan.settings.trainer), cluster.local_rank)
        if plan.resume_from is not None and not plan.resume_from.is_file():
            raise UserError(
                f"rank {cluster.rank} cannot see {plan.resume_from}.\nPut runs_dir on storage that all nodes share."
            )
        return plan, open_dataset(plan.settings.data.plain), parts.completed(plan.settings)


def _prepare(
    plan: Plan, typed: Config, parts: Parts, cluster: Cluster | None, held: ExitStack
) -> tuple[Plan, Dataset, Parts]:
    """Everything that can be refused is, before a folder is made or changed."""
    if plan.settings.run_dir is not None:
        folder.claim(plan.run_dir, overwrite=plan.settings.overwrite)
    if plan.saved and plan.resume_from:
        if plan.is_own:
            held.enter_context(folder.locked(plan.run_dir, overwrite=plan.settings.overwrite))
        _announce(plan, plan.saved, plan.resume_from)
    _check_settings(plan, typed)
    plan = reset_device_settings(plan, typed, cluster)
    settings = plan.settings.updated({"trainer": checked_trainer(plan.settings, typed, cluster).plain})
    if plan.saved or not gets_gpu_recipe(settings) or "data.batch_size" in settings.chosen:
        check_batch(settings)
    parts = parts.completed(settings)

    dataset = _open_data(plan)
    if _label(settings) == "demo" and settings.data.root is None:
        terminal.say("No data.root is given, so this trains on a generated demo.")
    terminal.say(dataset.describe())
    if plan.saved is None and (recipe := choose_recipe(settings, dataset, started=plan.started)):
        # As if it were the defaults: a later command finds and changes the run by the values that it really has.
        settings = settings.updated(recipe)
        plan = replace(plan, settings=settings, requested=updated(plan.requested, recipe | {"recipe": list(recipe)}))
    dataset = with_exposure(dataset, plan)
    settings = with_derived(settings, dataset.splits["train"], parts.backbone)
    settings = with_validation_interval(settings, dataset.splits["train"], dataset.splits["val"])
    if settings.trainer.budget is not None and settings.optim.schedule == "cosine":
        terminal.say("With trainer.budget the schedule is optim.schedule=trapezoid: a cosine needs the length at once.")
        settings = settings.updated({"optim.schedule": "trapezoid"})
    check_validation(expand_fast_dev_run(settings), dataset)

    run_dir = _lock_folder(plan, dataset, held)
    settings = without_notes(settings).updated({"run_dir": str(run_dir.absolute())})
    folder.take_over(run_dir, settings)
    terminal.say(_describe_recipe(expand_fast_dev_run(settings)))
    terminal.say(f"Run folder: {shell.short_path(run_dir)}")
    return replace(plan, settings=settings), dataset, parts


def _describe_recipe(settings: TrainSettings) -> str:
    trainer, optim = settings.trainer, settings.optim
    limits = [
        terminal.plural(count, unit)
        for count, unit in ((trainer.max_epochs, "epoch"), (trainer.max_steps, "step"))
        if count
    ]
    length = " or ".join(limits) or f"a time budget of {trainer.budget}"
    batch = f"batch size {settings.data.batch_size}"
    return f"Model: {settings.model.name}, {length}, {batch}, {optim.name} at learning rate {optim.lr:g}"


def _lock_folder(plan: Plan, dataset: Dataset, held: ExitStack) -> Path:
    settings = plan.settings
    if settings.run_dir is not None:  # what is in the way has been allowed, unless it turns out to be an input
        folder.claim(plan.run_dir, overwrite=True, inputs=_inputs(settings, dataset))
    if plan.is_own:
        return plan.run_dir
    run_dir = plan.run_dir if settings.run_dir else folder.create_folder(Path(settings.runs_dir), _label(settings))
    held.enter_context(folder.locked(run_dir, overwrite=settings.overwrite))
    if any(run_dir.glob("checkpoints/*.ckpt")):  # another process was quicker
        folder.refuse_if_occupied(run_dir)
    return run_dir


def _say_idle_tasks() -> None:
    if idle := idle_tasks():
        terminal.say(
            f"Only this task of srun's {idle + 1} has the shell, so it trains without the others. "
            "trainer.devices=N uses several devices; for one rank a task, start the command with `srun --overlap`."
        )


def _inputs(settings: TrainSettings, dataset: Dataset) -> Iterator[Path]:
    yield from dataset.inputs()
    weights = (lookup(settings.plain, key) for key in ("weights", "model.pretrained", "model.vit.file"))
    yield from (Path(file) for file in weights if isinstance(file, str))


def _say_kept_settings(plan: Plan, job: Job[TrainSettings]) -> None:
    if job.settings.ckpt_path == "auto" and (kept := resuming.outdated_defaults(job, plan.requested)):
        terminal.say(
            f"The defaults have changed since this run began. It keeps its own: {' '.join(kept)}\n"
            "For a new run with today's, leave out ckpt_path."
        )


def _announce(plan: Plan, saved: RunState, file: Path) -> None:
    if plan.is_own:
        terminal.say(f"Resuming run {shell.short_path(plan.run_dir)} with its own config.")
    else:
        terminal.say(f"Forking a new run from {shell.short_path(file)}, with its config.")
    for key in plan.changes:
        if not within(key, "choices"):
            terminal.say(f"Changed: {resuming.describe_change(key, saved.requested, plan.changes)}")
    if saved.requested.get("recipe"):
        terminal.say("It keeps the recipe that was chosen at its start.")
    if (limit := plan.settings.trainer.max_time) is not None and "trainer.max_time" not in plan.changes:
        terminal.say(f"Its {shell.override('trainer.max_time', limit)} counts from now; trainer.max_time=null ends it.")


def _check_settings(plan: Plan, typed: Config) -> None:
    """What depends on several keys, some of which may come from the checkpoint."""
    settings = plan.settings
    lengths = [key for key in LENGTH_KEYS if lookup(plan.requested, key) is not None]
    if not lengths:
        raise UserError(
            "the run has no length, which its schedule needs.\n"
            "Set trainer.max_epochs, trainer.max_steps or trainer.budget."
        )
    if "trainer.budget" in lengths and len(lengths) > 1:
        raise UserError(
            f"trainer.budget chooses the run's length, and so does {lengths[0]}.\n"
            "Leave one out. To pause a run of a fixed length after some time, use trainer.max_time."
        )
    check_arguments(settings.optim, typed)
    if settings.trainer.max_time is not None:
        seconds(settings.trainer.max_time)
    if plan.saved is None:
        if settings.weights is not None and settings.weights != "coco" and not Path(settings.weights).is_file():
            raise UserError(
                f"weights: {settings.weights} is not a file.\nGive a checkpoint, a state dict, best, last or coco."
            )
    elif plan.is_past_end:
        raise UserError(
            f"the run is at epoch {plan.saved.epoch}, step {plan.saved.step}, "
            "which is past the end that is now asked for.\n"
            "Raise trainer.max_epochs or trainer.max_steps, or leave them out."
        )


def _open_data(plan: Plan) -> Dataset:
    roots = listed(plan.settings.data.root)
    gone = [root for root in roots if not Path(root).exists()]
    if plan.saved is not None and gone and "data.root" not in plan.changes:
        run = shell.join(shell.override("run_dir", plan.run_dir)) + " " if plan.is_own else ""
        now = ["FOLDER" if root in gone else Path(root) for root in roots]
        raise UserError(
            f"this run's data is no longer at {' and '.join(gone)}.\n"
            f"Say where it is now: add {run}{shell.argument('data.root', now if len(now) > 1 else now[0])}"
        )
    dataset = open_dataset(plan.settings.data.plain)
    if plan.saved and plan.resume_from:
        fingerprints = {split: catalog.fingerprint() for split, catalog in dataset.splits.items()}
        resuming.check_data(plan.saved, dataset.splits["train"].classes, fingerprints, plan.resume_from)
    return dataset


def _check_nothing_is_asked(plan: Plan) -> None:
    assert plan.resume_from is not None
    futile = [key for key in plan.changes if is_identity(key) and not within(key, "choices", *DATA_PATH_KEYS)]
    if futile:
        raise UserError(
            f"the run of {shell.short_path(plan.resume_from)} has finished, so a change to {', '.join(futile)} would "
            "have no effect.\nRaise trainer.max_epochs as well, or leave out ckpt_path and run_dir to start a new run."
        )
    if plan.changes.keys() & DATA_PATH_KEYS:
        _open_data(plan)


def _label(settings: TrainSettings) -> str:
    if settings.data.root is not None:
        return Path(listed(settings.data.root)[-1]).name
    return "demo" if not (settings.data.train or settings.data.val or settings.data.test) else ""
