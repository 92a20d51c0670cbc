"""The model of a new run. A key never changes the preset; only `weights=FILE` brings its own."""

from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.composing import composed, is_our_option
from frcnn.config.dotted import Config, lookup, updated
from frcnn.config.job import Job
from frcnn.config.keys import PATH_KEYS, flatten, is_identity, rules_of
from frcnn.config.rules import check_values
from frcnn.config.settings import TrainSettings
from frcnn.errors import UserError
from frcnn.runs.checkpoint import outline_state

_WITHOUT_TRANSFORMER = "resnet18_lite"


def model_from_weights(job: Job[TrainSettings]) -> Config | None:
    """The model that `weights=FILE` was trained as, under the user's own keys. None if the user has chosen a preset."""
    if job.settings.weights is None or _has_chosen_preset(job):
        return None
    state = outline_state(Path(job.settings.weights))
    name = state and lookup(state.config, "model.name")
    if state is None or not is_our_option("model", name) or "branch" in state.config["model"]:  # legacy/ takes those
        return None
    preset, default = composed("train", f"model={name}")[0], composed("train")[0]
    trained = {
        key: value
        for key, value in flatten(state.config["model"], "model.").items()
        if is_identity(key) and key not in PATH_KEYS and lookup(preset, key) != "auto" and not isinstance(value, dict)
    }
    check_values(trained.items(), rules_of("train"))
    own = {
        key: value
        for key, value in flatten(job.settings.model.plain, "model.").items()
        if job.has_chosen(key) or value != lookup(default, key)
    }
    model = updated(preset, trained)["model"]
    if misfits := [key for key in own if model.get(key.split(".")[1], 0) is None and key.count(".") > 1]:
        raise UserError(f"weights={job.settings.weights} is a {name}, which has no {misfits[0]}.\nLeave that key out.")
    return updated({"model": model}, own)["model"]


def overrides_from_weights(job: Job[TrainSettings]) -> list[str]:
    """`model_from_weights`, as a command line."""
    if (model := model_from_weights(job)) is None:
        return []
    preset = composed("train", f"model={model['name']}")[0]
    keys = {key: value for key, value in flatten(model, "model.").items() if value != lookup(preset, key)}
    overrides = [f"++{shell.override(key, value)}" for key, value in keys.items() if key not in job.typed]
    return [f"model={model['name']}", *overrides]


def check_preset(job: Job[TrainSettings]) -> None:
    """For a new run: refuses keys that would not do what they say."""
    model = job.settings.model
    if model_from_weights(job):
        terminal.say(f"The model is that of the weights: model={model.name}")
    if not model.vit:
        return
    if not model.fpn or model.fpn.norm:
        raise UserError(
            f"{'model.fpn.norm=true' if model.fpn else 'model.fpn=null'} does not fit model={model.name}, whose "
            f"transformer needs a plain pyramid.\nLeave it out, or use model={_WITHOUT_TRANSFORMER}."
        )
    if _has_chosen_preset(job) or job.settings.weights is not None:
        return
    body_keys = ["model.backbone", "model.pretrained"] if model.pretrained is False else ["model.backbone"]
    if key := next(filter(job.has_chosen, body_keys), None):
        raise UserError(
            f"in model={model.name}, {key} only sets a small branch beside the pretrained transformer.\n"
            f"Add model={_WITHOUT_TRANSFORMER} to set the whole backbone, or model={model.name} if you mean that."
        )


def _has_chosen_preset(job: Job[TrainSettings]) -> bool:
    return job.has_chosen("model") or job.choices.get("model") != composed("train")[1]["model"]
