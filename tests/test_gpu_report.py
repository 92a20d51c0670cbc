"""The report's own logic. `make gpu-report ARGS=--rehearse` runs all of it on a CPU."""

from pathlib import Path

import pytest

from benchmarks import gpu_report
from benchmarks.gpu_probes import covered


@pytest.fixture
def report(tmp_path):
    return gpu_report.Report(tmp_path / "scratch", tmp_path / "page.md", None, rehearsal=True, minutes=7.5)


def test_a_section_that_fails_or_hangs_is_reported_and_the_next_runs(report, tmp_path):
    report.add("Fails", lambda report, section: report.python(section, "no_such_module"))
    report.add(
        "Hangs", lambda report, section: report.python(section, "timeit", "import time; time.sleep(60)", limit=0.3)
    )
    report.add("Raises", lambda *_: {}["figure"])
    report.add("Works", lambda report, section: report.python(section, "this", says="Zen"))
    assert [section.result for section in report.sections] == [
        "FAILED: exit status 1, not 0",
        "FAILED: it was ended after 0 s",
        "FAILED: KeyError('figure')",
        "ok",
    ]
    assert "No module named no_such_module" in (tmp_path / "page.md").read_text()


def test_nothing_starts_once_the_time_is_up(report):
    report.stop()
    report.add("Late", lambda report, section: report.python(section, "this"))
    assert "no time was left" in report.page()


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("/home/ada/data/cells/a.jpg /home/ada/.cache", "DATA/a.jpg ~/.cache"),
        ("/scratch/ada_runs on node7.example.org, node7", "/scratch/USER_runs on HOST, HOST"),
        ("adamw with hf_0123456789", "adamw with ***"),
        ("proxy http://bob:pass@example.org/x", "proxy http://***@example.org/x"),
    ],
)
def test_the_page_names_no_user_host_or_credential(monkeypatch, line, shown):
    monkeypatch.setattr("getpass.getuser", lambda: "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "node7.example.org")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    assert gpu_report.without_private(line, {Path("/home/ada/data/cells"): "DATA", None: "NONE"}) == shown


def test_kernels_that_overlap_count_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5
