from frcnn.datasets import demo
from frcnn.datasets.dataset import open_dataset


def test_the_demo_is_the_same_after_the_cache_has_lost_some_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(demo, "_COUNTS", {"train": 2, "val": 1})
    before = open_dataset({}).splits["train"]
    content = before.path(0).read_bytes()
    before.path(0).unlink()
    after = open_dataset({}).splits["train"]
    assert after.fingerprint() == before.fingerprint()
    assert after.path(0).read_bytes() == content
