"""Everything that version 0.1.0 let users rely on is still there. More may be added."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import surface

PINNED = json.loads(Path(__file__).with_name("surface.json").read_text())


@pytest.mark.parametrize("part", surface.PARTS, ids=lambda part: part.__name__)
def test_no_released_name_is_gone(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    then, now = PINNED[part.__name__], part()
    assert then.keys() - now.keys() == set()
    assert [(name, gone) for name in then if (gone := set(then[name].split()) - now[name])] == []


@pytest.mark.slow
def test_each_command_can_be_repeated_into_what_the_released_code_wrote(frcnn_cli, released_environment):
    subprocess.run([sys.executable, surface.__file__, "surface.json"], env=released_environment, check=True)
    assert json.loads(Path("surface.json").read_text()) == PINNED
    check, evaluate, predict, export, train = surface.REPEATABLE
    for command in (check, evaluate, predict):  # version 0.1.0 kept no ledger of its outputs
        assert "overwrite=true" in frcnn_cli(*command).output
        status, output = frcnn_cli(*command, "overwrite=true")
        assert status == 0, output
    for command in (check, evaluate, predict, export, train, (*train, "trainer.max_steps=3")):
        status, output = frcnn_cli(*command)
        assert status == 0, output
    assert "Resuming" in output
