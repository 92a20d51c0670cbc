"""The manual's page on formats agrees with the table of formats."""

import re

from frcnn.datasets.formats.table import FORMATS, IMAGE, Format
from tests.conftest import REPOSITORY
from tests.datasets import exports as x

PAGE = (REPOSITORY / "docs/formats.md").read_text(encoding="utf-8")


def test_the_page_lists_every_format():
    table = PAGE.partition("## Supported formats")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| .+? \| `(\w+)` \|", table, re.M)) == set(FORMATS)


def test_the_pages_example_of_a_new_format_reads_a_dataset(tmp_path, monkeypatch):
    module = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], module)
    monkeypatch.setitem(FORMATS, "semicolon", Format("Semicolon", ".txt", IMAGE, module["recognises"], module["read"]))
    x.put_images(tmp_path, x.ALL)
    for scene in x.ALL:
        x.put(tmp_path / f"{scene.stem}.txt", "\n".join(";".join(map(str, each)) for each in scene.objects))
    assert x.everything(tmp_path) == x.expected(x.ALL)
