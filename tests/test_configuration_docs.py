"""The reference in docs/ covers every key in conf/, and gives the defaults that are really there."""

import re
from pathlib import Path

import hydra
import pytest
import yaml
from omegaconf import OmegaConf

from frcnn.config.dotted import lookup, within
from frcnn.config.keys import flatten, rules_of
from frcnn.runs.identity import NOTES

REPOSITORY = Path(__file__).parents[1]
CONF, DOCS = REPOSITORY / "conf", REPOSITORY / "docs"
TRAINING_KEYS = {key for key, rule in rules_of("train").items() if not rule.remedy and not within(key, *NOTES)}


def keys_of(file):
    text = file.read_text(encoding="utf-8")
    section = "" if "@package _global_" in text else ".".join(file.parent.relative_to(CONF).parts)
    settings = {key: value for key, value in (yaml.safe_load(text) or {}).items() if key != "defaults"}
    return set(flatten(settings, f"{section}." if section else ""))


def test_every_key_is_documented():
    pages = "\n".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    documented = set(re.findall(r"`([a-z_][\w.]*)[`=]", pages))
    keys = {key for file in CONF.rglob("*.yaml") for key in keys_of(file)} | TRAINING_KEYS
    # The tables of these two sections leave out their prefix.
    missing = {key for key in keys if not {key, re.sub(r"^(model|data\.augment)\.", "", key)} & documented}
    assert sorted(missing) == []


@pytest.fixture(scope="module")
def defaults():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        composed = hydra.compose("train", return_hydra_config=True)
    choices = OmegaConf.to_container(composed.hydra.runtime.choices)
    return OmegaConf.to_container(composed), choices


def test_the_documented_defaults_are_true(defaults):
    config, choices = defaults
    page = (DOCS / "configuration.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w./]+)` \| `([^`]+)` \|", page, re.MULTILINE)
    assert len(rows) > 30
    documented = {key: yaml.safe_load(default) for key, default in rows}
    assert documented == {key: choices[key] if key in choices else lookup(config, key) for key in documented}
