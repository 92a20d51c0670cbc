import socket

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from frcnn.errors import UserError
from frcnn.model import pretrained
from frcnn.model.assembly import assemble


def timm_file(name, path):
    torch.manual_seed(0)
    network = timm.create_model(name, **({"zero_init_last": False} if "resnet" in name else {}))
    with torch.no_grad():
        for _ in range(20):  # statistics that fit the activations, so that the signal survives the depth
            network.forward_features(torch.randn(4, 3, 32, 32))
    (save_file if path.suffix == ".safetensors" else torch.save)(network.state_dict(), path)
    return network.eval()


@pytest.mark.parametrize(
    ("preset", "name", "file"),
    [
        ("resnet18_fpn", "resnet18.a1_in1k", "model.safetensors"),
        ("mobilenet_v3_fpn", "mobilenetv3_large_100.ra_in1k", "model.pth"),
        ("resnet18_fpn", "test_resnet", "model.pth"),
        pytest.param("vgg16", "vgg16.tv_in1k", "model.safetensors", marks=pytest.mark.slow),
    ],
)
def test_a_timm_file_gives_timms_features(settings, tmp_path, preset, name, file):
    network = timm_file(name, tmp_path / file)
    chosen = settings(f"model={preset}", f"model.backbone={name}") | {"pretrained": str(tmp_path / file)}
    model, x = assemble(chosen, 3, load_pretrained=True).eval(), torch.randn(1, 3, 224, 224)
    ours, expected = model.backbone.body.levels(x, tuned=True)[-1], network.forward_features(x)
    if preset == "vgg16":
        ours = model.roi_heads.box_head(torch.nn.functional.max_pool2d(ours, 2))
        expected = network.pre_logits(expected).flatten(1)
    assert expected.std() > 0
    torch.testing.assert_close(ours, expected, atol=1e-3 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("file", ["missing.pth", "text.safetensors", "text.pth", "other.pth"])
def test_a_wrong_file_is_named(settings, tmp_path, file):
    for name in ("text.safetensors", "text.pth"):
        (tmp_path / name).write_text("<html>")
    timm_file("test_resnet", tmp_path / "other.pth")
    with pytest.raises(UserError, match=file):
        assemble(settings("model=resnet18_fpn") | {"pretrained": str(tmp_path / file)}, 3, load_pretrained=True)


def test_a_silent_hub_is_given_up_on_with_both_ways_on(settings, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **options: None)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        with pytest.raises(
            UserError,
            match=r"cannot download.*(0.2 seconds|timed out)(.|\n)*model.pretrained=FILE.*model.pretrained=false",
        ):
            assemble(settings("model=resnet18_fpn"), 3, load_pretrained=True)


def test_the_default_weights_are_asked_for_by_commit(settings, monkeypatch):
    asked = []
    monkeypatch.setattr(pretrained, "_reach_hub", lambda: None)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **options: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names, revision: asked.append(revision) or "file")
    pretrained.download_vit(settings()["vit"]["name"])
    pretrained._download_imagenet(settings()["backbone"])
    assert [len(revision) for revision in asked] == [40, 40]
