"""Printed commands as Windows gets them. cli/test_arguments.py has the POSIX shell."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from frcnn import shell

TEXTS = [r"runs\a\best.ckpt", "C:\\my data\\", "Anna's (1), b;c", "Anna’s Käfer & co", "$HOME`x", "“x” ’", "@a#b{c}"]


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    monkeypatch.setattr(shell, "_is_windows", lambda: True)


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        (Path("runs/a/best.ckpt"), "key=runs/a/best.ckpt"),
        (r"C:\my data", '''"key='C:\\my data'"'''),
        (["a", "b"], '"key=[a,b]"'),
        ("a$b", """'key=''a$b'''"""),
    ],
)
def test_arguments_need_no_escaped_double_quote(value, printed):
    assert shell.join(shell.override("key", value)) == printed


def test_a_path_gets_forward_slashes(monkeypatch):
    monkeypatch.setattr(shell, "short_path", lambda path: r"runs\a\best.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr(os, "sep", "\\")
        printed = shell.override("key", Path("any"))
    assert printed == "key=runs/a/best.ckpt"


def test_a_program_in_quotes_is_called():
    assert shell.join(r".venv\Scripts\frcnn.exe", "train") == r".venv\Scripts\frcnn.exe train"
    assert shell.join(r"C:\Program Files\python.exe", "-m") == r'& "C:\Program Files\python.exe" -m'


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell")
@pytest.mark.parametrize("passing", ["Standard", "Legacy"])  # the second is that of Windows PowerShell 5
def test_powershell_hands_every_value_over(tmp_path, passing):
    echo = tmp_path / "show arguments.py"
    echo.write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    values = [*TEXTS, TEXTS]
    line = shell.join(sys.executable, str(echo), *(shell.override("key", value) for value in values))
    script = tmp_path / "pasted.ps1"
    script.write_text(f"$PSNativeCommandArgumentPassing = '{passing}'\n{line}\n", encoding="utf-8-sig")
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    output = subprocess.check_output(["pwsh", "-NoProfile", "-File", script], env=os.environ | quiet)
    assert [each.value() for each in OverridesParser.create().parse_overrides(json.loads(output))] == values
