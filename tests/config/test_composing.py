"""A user's config file lies over our defaults, so it need not list every key."""

from pathlib import Path

import pytest

from frcnn.config.composing import compose_job
from tests.cli.test_arguments import job_of


@pytest.mark.parametrize(
    ("file", "content", "choice", "equal"),
    [
        ("mine", "optim: {lr: 0.5}", "--config-name=mine", {"optim.lr": 0.5}),
        ("mine", "model: {name: vgg16, min_size: 64}", "--config-name=mine", {"model": "vgg16", "model.min_size": 64}),
        ("data/mine", "root: /images", "data=mine", {"data.root": "/images"}),
        ("model/mine", "min_size: 64", "model=mine", {"model": "resnet50_fpn", "model.min_size": 64}),
        ("optim/mine", "{name: sgd, lr: 0.5}", "optim=mine", {"optim": "sgd", "optim.lr": 0.5}),
    ],
)
def test_a_file_gets_the_keys_that_it_lacks(tmp_path, file, content, choice, equal):
    path = Path(tmp_path, f"{file}.yaml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    job = job_of(f"--config-dir={tmp_path}", choice)
    assert job.settings.plain == compose_job("train", equal).settings.plain
    assert job.has_chosen([*equal][-1])
    assert not job.has_chosen("seed")
