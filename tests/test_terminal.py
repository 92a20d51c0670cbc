import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from frcnn import terminal


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def screen(monkeypatch, *, is_terminal):
    file = io.StringIO()
    console = Console(file=file, force_terminal=is_terminal, force_interactive=is_terminal, width=100)
    monkeypatch.setattr(terminal, "console", console)
    return file


def work(bar, clock, items, seconds_each):
    for _ in range(items):
        clock.now += seconds_each
        bar.advance()


@pytest.mark.parametrize(
    ("total", "line"),
    [(100, "Reading  30/100  2.0 images/s  0:00:35 left"), (None, "Reading  30  2.0 images/s")],
)
def test_a_log_gets_a_line_now_and_then(monkeypatch, clock, total, line):
    file = screen(monkeypatch, is_terminal=False)
    with terminal.Bar("Reading", total=total) as bar:
        work(bar, clock, 40, 0.5)
    assert file.getvalue().splitlines() == [line]


def test_the_time_left_follows_the_recent_speed(monkeypatch, clock):
    file = screen(monkeypatch, is_terminal=False)
    with terminal.Bar("Reading", total=1200) as bar:
        work(bar, clock, 960, 1 / 16)
        work(bar, clock, 120, 1)
    assert file.getvalue().splitlines()[-1] == "Reading  1080/1200  1.0 images/s  0:02:00 left"


def test_a_terminal_gets_a_bar_whose_title_stays_text(monkeypatch, clock):
    file = screen(monkeypatch, is_terminal=True)
    with terminal.Bar("[red]a\x07", total=4) as bar:
        work(bar, clock, 2, 1)
    assert "━" in file.getvalue()
    assert "[red]a\\x07  2/4" in file.getvalue()


def test_an_inner_bar_draws_nothing(monkeypatch, clock):
    file = screen(monkeypatch, is_terminal=True)
    with terminal.Bar("Tiles", total=4, inner=True) as bar:
        work(bar, clock, 2, 1)
    assert file.getvalue() == ""
