"""The one composer: from conf/ and what the user gave, on the command line or in a call, to a checked Job."""

import difflib
import functools
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from frcnn import shell
from frcnn.config.dotted import Config, lacks, lookup, updated, with_defaults, within
from frcnn.config.job import Job
from frcnn.config.keys import declared, flatten, is_free_text, optional_keys, rules_of, whole_key, without_credentials
from frcnn.config.mistakes import from_hydra, unknown_keys
from frcnn.config.rules import NULL, Rule, check_values
from frcnn.config.secrets import with_references
from frcnn.config.settings import SETTINGS, LoadsModel
from frcnn.errors import UserError

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"  # a wheel, or a checkout
RUN_KEYS = "run_keys"  # the section that holds Job.run_keys until the job is made
_TRAINING_GROUPS = ("model", "optim", "experiment")
# Any other option is the user's own, even if it lies in conf/.
_OUR_OPTIONS = {
    "data": "default coco2014 coco2017 voc0712 voc2007",
    "data/augment": "none flip multiscale standard strong",
    "model": "dinov2_lite legacy_resnet101 legacy_vgg16 mobilenet_v3_fpn resnet101_c4 resnet101_fpn resnet152_c4 "
    "resnet152_fpn resnet18_fpn resnet18_lite resnet34_fpn resnet50_c4 resnet50_fpn resnet50_fpn_v2 vgg16",
    "optim": "adamw muon sgd sgd_classic",
    "trainer": "default",
    "experiment": "accurate coco_resnet101_c4 coco_resnet50_fpn cpu_accurate gpu_finetune smoke voc07_resnet101_c4 "
    "voc07_vgg16",
}
_PLAINEST_OPTIONS = {"data/augment": "none", "model": "resnet50_fpn", "optim": "adamw"}
_composing = threading.Lock()

Choices = dict[str, str | None]


def compose_job(name: str, given: Mapping[str, Any] | None) -> Job[Any]:
    """A command's job from Python values, by dotted or nested keys. The values pass through no grammar."""
    groups, values = {}, {}
    for written, value in merged(given).items():
        key = destination(name, written.lstrip("+"))
        is_empty_section = value == {} and key != "logger" and lookup(composed(name)[0], key.replace("/", "."))
        if is_empty_section or (written.lstrip("+"), value) == ("experiment", None):
            continue
        if is_group(key) and not isinstance(value, dict):
            groups[key] = value
        else:
            values[key.replace("/", ".") if is_group(key) else key] = value
    config, choices = composed(name, *(_group_override(*each) for each in groups.items()))
    return make_job(name, updated(config, values), choices, typed=[*groups, *values])


def make_job(name: str, config: Config, choices: Choices, *, typed: list[str], own_primary: bool = False) -> Job[Any]:
    """`config` is what Hydra has composed from `choices`. With `own_primary`, it began with a file of the user's."""
    run_keys = flatten(config.pop(RUN_KEYS, {}))
    if "logger" in (*choices, *typed) and "logger" in composed(name)[0]:
        config.setdefault("logger", {})  # Hydra leaves it out after logger=[]
    choices = {group: option for group, option in choices.items() if group != "logger"}  # its value says which
    bases = _base_options(name, config, choices)
    defaults = flatten(composed(name, *bases)[0])
    own_keys = [key for key in typed if not is_group(key)]  # one that is missing was deleted, and is refused below
    config = with_defaults(config, {key: value for key, value in defaults.items() if not within(key, *own_keys)})
    config = without_credentials(config, remember=True)
    if run_keys:
        _check_run_keys(name, run_keys, config, [*defaults])
    _check(name, config, defaults, choices)

    rules = rules_of(name)
    paths = {key: _expanded(value) for key, value in flatten(config).items() if key in rules and rules[key].is_path}
    settings = SETTINGS[name](updated(config, paths))
    job = Job(settings=settings, typed=tuple(map(whole_key, typed)), choices=choices, run_keys=run_keys)
    if not own_primary and all(option is None or is_our_option(group, option) for group, option in choices.items()):
        return job
    return replace(job, from_own_files=_from_own_files(name, config, choices, bases))


def merged(*given: Mapping[str, Any] | None) -> Config:
    """Python values by dotted key; later ones win."""
    flat: Config = {}
    for each in given:
        if not isinstance(each, Mapping | None):
            raise UserError(
                f"the settings must be a mapping, not {each!r}.\nWrite them as {{'model': 'resnet18_lite'}}."
            )
        flat |= flatten(_plain_value("", each or {}))
    return flat


@functools.cache
def composed(name: str, *groups: str) -> tuple[Config, Choices]:
    """A file of conf/ with these GROUP=OPTION. The result is shared, so it must not be changed.

    Hydra's public `compose` works on a global instance, which may be that of the user's own app.
    """
    with _composing:
        try:
            loader = ConfigLoaderImpl(create_config_search_path(str(CONF)))
            whole = loader.load_configuration(name, list(groups), RunMode.RUN, from_shell=False)
            own = OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"])
            return plain(own), choices_of(whole.hydra)
        except (HydraException, OmegaConfBaseException) as error:
            raise from_hydra(name, error) from error


def plain(config: DictConfig | ListConfig, key: str = "") -> Any:
    return with_references(config, key, is_free_text)


def choices_of(hydra_settings: Any) -> Choices:
    return {group: option for group, option in hydra_settings.runtime.choices.items() if not group.startswith("hydra/")}


def is_our_option(group: str, option: object) -> bool:
    return option in _OUR_OPTIONS.get(group, "").split()


def is_group(key: str) -> bool:
    return key in {folder.relative_to(CONF).as_posix() for folder in CONF.rglob("*") if folder.is_dir()}


def _group_override(group: str, option: Any) -> str:
    """An option is a file's name, even if it looks like a number or null. Only `logger` takes several, or none."""
    if group == "logger" and not isinstance(option, str):
        options = option if isinstance(option, list) else ["tensorboard"] if option else []
        return f"{group}=[{','.join(shell.quoted(str(each)) for each in options)}]"
    return f"{group}={shell.quoted(shell.uninterpolated(str(option)))}"


def destination(name: str, key: str) -> str:
    """Where a typed key belongs: a group's name has slashes, and training's keys pick a run in the other commands.

    `frcnn eval ckpt_path=best optim.lr=0.01` picks the run that `frcnn train` would.
    """
    if issubclass(SETTINGS[name], LoadsModel) and within(key, "seed", *_TRAINING_GROUPS) and key not in _own_keys(name):
        return f"{RUN_KEYS}.choices.{key}" if key in _TRAINING_GROUPS else f"{RUN_KEYS}.{key}"
    return group if is_group(group := key.replace(".", "/")) else key


@functools.cache
def _own_keys(name: str) -> Config:
    return flatten(yaml.safe_load((CONF / f"{name}.yaml").read_bytes()))


def _base_options(name: str, config: Config, choices: Choices) -> list[str]:
    """The GROUP=OPTION of ours under the config: they say which keys exist, and fill in those that it lacks."""
    bases = []
    for group, usual in composed(name)[1].items():
        if group in ("experiment", "logger"):
            continue
        has_vit = group == "model" and lookup(config, "model.vit")
        plainest = _PLAINEST_OPTIONS.get(group) if group in choices and not has_vit else None
        candidates = (choices.get(group), lookup(config, f"{group}.name"), plainest)
        option = next((each for each in candidates if is_our_option(group, each)), usual)
        if option != usual:
            bases.append(f"{group}={option}")
    return bases


def _from_own_files(name: str, config: Config, choices: Choices, bases: list[str]) -> tuple[str, ...]:
    if is_our_option("experiment", experiment := choices.get("experiment")):
        bases = [*bases, f"experiment={experiment}"]
    defaults, usual = flatten(composed(name, *bases)[0]), composed(name)[1]
    keys = [key for key, value in flatten(config).items() if key not in defaults or defaults[key] != value]
    return (*keys, *(group for group, option in choices.items() if option != usual.get(group)))


def _check(name: str, config: Config, defaults: Config, choices: Choices) -> None:
    rules, known = rules_of(name), [*defaults, *optional_keys(name)]
    if unknown := [key for key in flatten(config) if not _is_known(key, known, rules)]:
        raise unknown_keys(name, unknown, [*known, *choices])
    rules |= {
        key: rule | NULL for key, rule in rules.items() if defaults.get(key, 0) is None and not rule.accepts(None)
    }
    check_values([(key, lookup(config, key)) for key in rules if _has(config, key)], rules)
    if missing := [key for key in defaults if lacks(config, key)]:
        raise UserError(f"the config lacks {', '.join(missing[:5])}.\nSet a key to null instead of deleting it.")
    for part in (key for key, value in defaults.items() if value is None and isinstance(lookup(config, key), dict)):
        needed = [key for key, each in declared(SETTINGS[name]).items() if within(key, part) and not each.is_optional]
        if missing := [key for key in needed if lacks(config, key)]:
            raise UserError(
                f"model={lookup(config, 'model.name')} has no {part}, so {part}.* does not fit it.\n"
                f"Leave that out, use model={composed('train')[1]['model']}, or also set {', '.join(missing)}."
            )


def _plain_value(key: str, value: Any) -> Any:
    """As YAML and a checkpoint can hold it."""
    if OmegaConf.is_config(value):
        try:
            value = plain(value, key)
        except OmegaConfBaseException as error:
            raise from_hydra("train", error) from error
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        items = {name if isinstance(name, int) else str(name): item for name, item in value.items()}
        return {name: _plain_value(f"{key}.{name}".lstrip("."), item) for name, item in items.items()}
    if isinstance(value, list | tuple):
        return [_plain_value(key, item) for item in value]
    if hasattr(value, "tolist"):  # of NumPy or PyTorch
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    keyword = difflib.get_close_matches(
        key.rpartition(".")[2], ("callbacks", "logger", "transforms", "backbone", "module"), n=1
    )
    remedy = f"Pass it as the argument `{keyword[0]}=`." if keyword else "Give a number, a text, a path or a list."
    raise UserError(f"{key}: a {type(value).__name__} cannot be a setting.\n{remedy}")


def _check_run_keys(name: str, run_keys: Config, config: Config, own_keys: list[str]) -> None:
    known = [*flatten(composed("train")[0]), *optional_keys("train")]
    if unknown := [key for key in run_keys if not within(key, "choices", *known)]:
        raise unknown_keys(name, unknown, own_keys)
    if str(file := run_keys.get("choices.model")).endswith((".ckpt", ".onnx", ".pth")):
        raise UserError(f"model= names a preset, not a file.\nUse {shell.argument('ckpt_path', file)}")
    if config["ckpt_path"] not in ("last", "best") or config["run_dir"] is not None:
        keys = ", ".join(key.removeprefix("choices.") for key in run_keys)
        raise UserError(
            f"{keys} cannot be changed in `frcnn {name}`: the checkpoint fixes that.\n"
            "Leave it out. Training's keys only pick a run here, with ckpt_path=last or best and no run_dir."
        )


def _is_known(key: str, known: list[str], rules: Mapping[str, Rule]) -> bool:
    """A key below a known one is part of its value, as in data.classes={cat:pet}; the rules then judge that value."""
    return within(key, *known) or (key in rules and any(within(other, key) for other in known))


def _has(config: Config, key: str) -> bool:
    section, _, name = key.rpartition(".")
    holder = lookup(config, section) if section else config
    return isinstance(holder, dict) and name in holder


def _expanded(value: Any) -> Any:
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111 (pathlib raises on ~unknown)
