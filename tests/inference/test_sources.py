from pathlib import Path

import pytest

from frcnn.errors import UserError
from frcnn.files import UniqueNames
from frcnn.inference.sources import find_sources


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["in/a.JPG", "in/[1]/b.png", "in/[1]/c.mp4", "in/.hidden/d.jpg", "in/e.xml", "7/f.jpg", "none/g.txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["in"], ["[1]/b.png", "[1]/c.mp4", "a.JPG"]),
        (["in/**"], ["[1]/b.png", "[1]/c.mp4", "a.JPG"]),
        (["in/**/*.png"], ["b.png"]),
        (["in/[1]"], ["b.png", "c.mp4"]),
        (["in/[1]/*.mp4"], ["c.mp4"]),
        (["in/a.JPG", "7", "in/*.JPG"], ["in/a.JPG", "7/f.jpg"]),
        (["7"], ["f.jpg"]),
        (["0"], ["camera0"]),
    ],
)
def test_what_is_found(patterns, names):
    assert [source.name.as_posix() for source in find_sources(patterns)] == names


@pytest.mark.parametrize(
    ("pattern", "expected"), [("gone.jpg", "does not exist"), ("none", "no images or videos"), ("*.gif", "matches")]
)
def test_finding_nothing_is_an_error(pattern, expected):
    with pytest.raises(UserError, match=expected):
        find_sources([pattern])


def test_a_link_back_up_is_not_followed_for_ever():
    Path("7/loop").symlink_to(Path("7").absolute())
    assert len(find_sources(["7"])) == 1


def test_names_differ_in_more_than_case():
    names = UniqueNames()
    assert [names.claim(Path(name)).name for name in ("a.jpg", "A.jpg", "a-2.jpg")] == ["a.jpg", "A-2.jpg", "a-2-2.jpg"]
