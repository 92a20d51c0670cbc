"""Mistakes in keys and groups, and Hydra's own errors, in our words."""

import difflib
import re
from collections.abc import Collection

import yaml
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from frcnn.config.dotted import within
from frcnn.errors import UserError

# What other trainers call our keys.
_SYNONYMS = {
    "epochs": "trainer.max_epochs",
    "learning_rate": "optim.lr",
    "batch": "data.batch_size",
    "bs": "data.batch_size",
    "workers": "data.num_workers",
    "device": "trainer.accelerator",
    "gpus": "trainer.devices",
    "dataset": "data.root",
    "path": "data.root",
    "imgsz": "model.min_size",
    "resume": "ckpt_path",
    "checkpoint": "ckpt_path",
    "optimizer": "optim",
    "conf": "threshold",
    "weights": "ckpt_path",
    "input": "source",
    "output": "out",
}


_NO_HEADER = (
    "the experiment's file is not read as a whole recipe.\n"
    "Its first line must be `# @package _global_`, in UTF-8 without a byte order mark."
)


def unknown_keys(name: str, unknown: Collection[str], known: Collection[str]) -> UserError:
    if "experiment" in known and any(within(key, "experiment") for key in unknown):
        return UserError(_NO_HEADER)
    lines = []
    for key in unknown:
        below = [other for other in known if other.startswith(f"{key}.")]
        if below:
            lines.append(f"'{key}' is a section, not a key. Its keys are {', '.join(below[:8])}.")
        else:
            close = _close_keys(key, known)
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            lines.append(f"'{key}' is not a key of `frcnn {name}`.{hint}")
    return UserError("\n".join([*lines, f"`frcnn {name} --cfg job` lists the keys with their values."]))


def _close_keys(key: str, known: Collection[str]) -> list[str]:
    leaf = re.split("[./]", key)[-1].lower()
    if same_leaf := [other for other in known if re.split("[./]", other)[-1] == leaf]:
        return same_leaf[:3]
    if close := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.85):
        return close
    if _SYNONYMS.get(leaf) in known:
        return [_SYNONYMS[leaf]]
    leaves = {re.split("[./]", other)[-1]: other for other in known}
    close = [leaves[other] for other in difflib.get_close_matches(leaf, leaves, n=1, cutoff=0.7)]
    return close or difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75)


def from_hydra(name: str, error: Exception) -> UserError:
    message = str(error).split("\nConfig search path:")[0].split("\nSee https://")[0].strip()
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, option = _group_and_option(error.missing_cfg_file)
        close = difflib.get_close_matches(option, error.options, n=1)
        hint = f" Did you mean {group}={close[0]}?" if close else ""
        hint += f" For a dataset's folder, use data.root={option}" if group == "data" else ""
        return UserError(f"{group}={option} does not exist.{hint}\nThe options are {', '.join(error.options)}.")
    if isinstance(error, OverrideParseException):
        return UserError(
            f"cannot read '{error.override.lstrip('+')}': {message.splitlines()[0]}\n"
            "Write KEY=VALUE; a list is KEY=[a,b], and text with brackets or commas goes in quotes: \"KEY='a (1)'\"."
        )
    if found := re.match(r"(?:Ambiguous value for argument|Sweep parameters) '\+*(.*?)=(.*)'", message):
        key, values = found.groups()
        listed = f" For a list, write {key}=[{values}]." if message.startswith("Ambiguous") else ""
        return UserError(f"{key}={values} gives several values.\nAdd -m to run once with each.{listed}")
    if found := re.match(r"Could not override '(.*?)'", message):
        return UserError(f"'{found[1]}' is not a key or group of `frcnn {name}`.\n`frcnn {name} --help` lists them.")
    if "@experiment." in message:
        return UserError(_NO_HEADER)
    if isinstance(error, UnicodeDecodeError):
        return UserError(f"a config file that the command line names is not UTF-8: {message}\nSave it as UTF-8.")
    if isinstance(error, yaml.YAMLError):
        return UserError(f"a config file is not valid YAML: {message}\nMend the file at that place.")
    if isinstance(error, OmegaConfBaseException):
        place = f"{error.full_key}: " if error.full_key else ""
        return UserError(f"{place}{message.splitlines()[0]}\nCheck that value, or the key that it refers to.")
    cause = error.__cause__ or error.__context__
    detail = f": {str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
    return UserError(f"{message.replace('++', '')}{detail}\n`frcnn {name} --help` gives examples.")


def _group_and_option(config_path: str) -> tuple[str, str]:
    group = "data/augment" if config_path.startswith("data/augment/") else config_path.split("/")[0]
    if group == "hydra":
        group = config_path.rpartition("/")[0]
    return group, config_path.removeprefix(f"{group}/")
