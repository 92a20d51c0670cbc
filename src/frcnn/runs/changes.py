"""What may change when a run goes on: every difference is shown and applied, or refused."""

from pathlib import Path
from typing import Any

from frcnn import shell, terminal
from frcnn.config.code import TARGET, entries, is_object
from frcnn.config.dotted import Config, lookup, within
from frcnn.config.job import Job
from frcnn.config.keys import CODE_KEYS, DATA_PATH_KEYS, flatten, is_identity, kind_of
from frcnn.config.settings import Kind, TrainSettings
from frcnn.errors import UserError
from frcnn.runs.checkpoint import RunState
from frcnn.runs.finding import shown
from frcnn.runs.folder import vouches_for
from frcnn.runs.identity import differences, identity_keys, replaced_length


def overrides_on_resume(job: Job[TrainSettings], requested: Config, config: Config) -> Config:
    """The keys to lay over a saved run's settings: `requested` as it was asked for, `config` as derived from that."""
    if job.settings.ckpt_path == "auto":
        asked = _asked_by_auto(job, requested)
    else:
        asked = {**job.overrides, **replaced_length(job.overrides)}
        asked = _other_groups(job.settings.plain, job.overrides, requested) | asked
    changes = {
        key: value
        for key, value in asked.items()
        if value != lookup(requested, key) and kind_of(key) is not Kind.COMMAND
        if not (is_identity(key) and value == lookup(config, key))
    }
    return {**_moved_with_root(requested, changes), **changes}


def outdated_defaults(job: Job[TrainSettings], requested: Config) -> list[str]:
    """The settings that a run keeps although its command would give others today; a group stands for its keys."""
    saved, today = flatten(requested), flatten(job.settings.plain)
    keys = [key for key in identity_keys(job, saved, length=True) if today.get(key, saved[key]) != saved[key]]
    groups = [key for key in keys if within(key, "choices")]
    sections = [key.removeprefix("choices.").replace("/", ".") for key in groups]
    return [shown(key, saved[key]) for key in groups + [key for key in keys if not within(key, "choices", *sections)]]


def refuse_fixed(changes: Config, requested: Config, checkpoint: Path) -> None:
    fixed = [key for key in changes if kind_of(key) is Kind.FIXED]
    # The user's own backbone may be named in another way. Its weights will show whether it is the same.
    fixed = [key for key in fixed if not (isinstance(changes[key], dict) and isinstance(lookup(requested, key), dict))]
    if fixed:
        groups = [key for key in fixed if within(key, "choices")]  # these explain the other keys
        listed = "".join(f"  {describe_change(key, requested, changes)}\n" for key in groups or fixed)
        raise UserError(
            f"these cannot change when a run goes on from {shell.short_path(checkpoint)}:\n{listed}"
            f"Leave them out; or start a new run from its weights, with {_from_weights(checkpoint)}."
        )


def untrusted_code(job: Job[TrainSettings], config: Config, checkpoint: Path) -> Config:
    """What to use instead of the code that only the checkpoint names. A UserError if the run needs that code."""
    instead = {}
    for key in CODE_KEYS:
        saved, given = lookup(config, key), lookup(job.settings.plain, key)
        is_harmless = not isinstance(saved, dict | list) or all(map(is_object, entries(saved).values()))
        if is_harmless or saved == given:
            continue
        override = shell.join(shell.override(key, saved))
        if vouches_for(checkpoint, key, saved):
            if TARGET in override:
                terminal.say(f"From the run's config.yaml: {override}")
            continue
        cause = f"{shell.short_path(checkpoint)} names code in {key}, and a checkpoint's word is not enough to run any."
        if is_identity(key):
            raise UserError(f"{cause}\nThe run needs it. If you trust it, add {override}")
        terminal.warn(f"{cause} The run goes on without it; if you trust it, add {override}")
        instead[key] = given
    return instead


def describe_change(key: str, before: Config, changes: Config) -> str:
    return f"{shown(key, changes[key])} (was {shown(key, lookup(before, key)).partition('=')[2]})"


def check_data(state: RunState, classes: tuple[str, ...], fingerprints: dict[str, str], checkpoint: Path) -> None:
    """Refuse other classes than the checkpoint's; report other labels."""
    if list(classes) != state.classes:
        added, gone = sorted({*classes} - {*state.classes}), sorted({*state.classes} - {*classes})
        how = "; ".join(f"{word}: {', '.join(names)}" for word, names in (("new", added), ("gone", gone)) if names)
        raise UserError(
            f"the data's classes are not those of {shell.short_path(checkpoint)} ({how or 'their order differs'}).\n"
            f"Start a new run from its weights, with {_from_weights(checkpoint)}."
        )
    saved = state.data_fingerprint
    if changed := [
        split for split, fingerprint in fingerprints.items() if saved.get(split, fingerprint) != fingerprint
    ]:
        terminal.warn(
            f"the labels or file names of {' and '.join(changed)} have changed since the checkpoint was saved."
        )


def _asked_by_auto(job: Job[TrainSettings], requested: Config) -> Config:
    """This command's placement, and the keys by which it differs from the run's own. Newer defaults are not applied."""
    settings = flatten(job.settings.plain)
    differing = {key: settings[key] for key, _, _ in differences(job, requested) if key in settings}
    if "choices.experiment" in differing:
        return {key: value for key, value in settings.items() if not within(key, "choices")}
    placement = {key: settings.get(key) for key in (*settings, *CODE_KEYS) if kind_of(key) is Kind.PLACEMENT}
    return placement | _other_groups(job.settings.plain, differing, requested) | differing


def _other_groups(config: Config, given: Config, requested: Config) -> Config:
    """The keys of each given group, unless the run has that option already (and then keeps its own overrides)."""
    keys: Config = {}
    for choice, option in given.items():
        if within(choice, "choices") and option != lookup(requested, choice):
            section = choice.removeprefix("choices.").replace("/", ".")
            keys |= {
                key: value
                for key, value in flatten(config).items()
                if within(key, section) and not (section == "data" and within(key, "data.augment"))
            }
    return keys


def _moved_with_root(requested: Config, changes: Config) -> Config:
    old, new = lookup(requested, "data.root"), changes.get("data.root")
    if old is None or new is None:
        return {}

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        return str(new / Path(value).relative_to(old)) if value and Path(value).is_relative_to(old) else value

    paths = {key: lookup(requested, key) for key in DATA_PATH_KEYS}
    return {key: moved(value) for key, value in paths.items() if moved(value) != value}


def _from_weights(checkpoint: Path) -> str:
    return f"{shell.join(shell.override('weights', checkpoint))} in place of ckpt_path and run_dir"
