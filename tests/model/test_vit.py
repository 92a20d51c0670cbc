import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from benchmarks.contenders import train_config
from frcnn.config.settings import TrainSettings
from frcnn.errors import UserError
from frcnn.model.backbone import warp
from frcnn.model.padding import Images, Pieces
from frcnn.model.pretrained import load_vit
from frcnn.model.structures import Piece
from frcnn.model.vit import ViT
from frcnn.training.optim import build_optimizer


def trained_like(name, **options):
    torch.manual_seed(0)
    network = timm.create_model(name, **options).eval()
    for parameter in network.parameters():
        parameter.data = (parameter + 0.05 * torch.randn_like(parameter)).half().float()
    return network


def loaded(name, file, *, cell=16, tuned=True):
    vit = ViT(name, cell=cell, tuned=tuned)
    load_vit(vit, str(file))
    return vit


@pytest.mark.parametrize(
    ("name", "tuned"),
    [
        ("test_vit", True),
        ("test_vit", False),
        pytest.param("vit_small_patch14_dinov2", True, marks=pytest.mark.slow),
        pytest.param("vit_small_patch14_reg4_dinov2", True, marks=pytest.mark.slow),
    ],
)
def test_tokens_are_those_of_timm(tmp_path, name, tuned):
    network = trained_like(name)
    torch.save(network.state_dict(), tmp_path / "vit.pth")
    vit = loaded(name, tmp_path / "vit.pth", cell=network.patch_embed.patch_size[0], tuned=tuned)
    picture = torch.randint(256, (3, *network.patch_embed.img_size), dtype=torch.uint8)
    with torch.no_grad():
        pixels, blocks = ((picture - vit.mean) / vit.std)[None], [depth - 1 for depth in vit.kept]
        maps = network.forward_intermediates(pixels, blocks, norm=True, intermediates_only=True)
    torch.testing.assert_close(vit(picture).float(), torch.cat(maps, 1)[0].permute(1, 2, 0), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("size", "cells"), [((1, 1), (1, 1)), ((16, 33), (1, 3)), ((100, 64), (7, 4))])
def test_cells_cover_a_picture_of_any_size(size, cells):
    assert ViT("test_vit", cell=16, tuned=True)(torch.zeros(3, *size)).shape == (*cells, 3 * 64)


@pytest.mark.parametrize("sizes", [[(50, 96), (64, 33), (5, 5)], [(64, 96), (64, 96)]], ids=["mixed", "full"])
@pytest.mark.parametrize("name", ["test_vit", pytest.param("vit_small_patch14_reg4_dinov2", marks=pytest.mark.slow)])
def test_one_call_gives_each_picture_its_own_tokens(tmp_path, name, sizes):
    torch.save(trained_like(name).state_dict(), tmp_path / "vit.pth")
    vit, pictures = loaded(name, tmp_path / "vit.pth", cell=12), [torch.randint(256, (3, *size)) for size in sizes]
    for picture, tokens in zip(pictures, vit.together(Images.of(pictures, (64, 96))), strict=True):
        alone = vit(picture)
        torch.testing.assert_close(tokens[: alone.shape[0], : alone.shape[1]], alone, atol=2e-3, rtol=2e-3)


def test_a_file_of_the_transformers_library_reads_like_timms(tmp_path):
    weights = trained_like("test_vit", num_classes=0).state_dict()
    theirs = {
        "vit.embeddings.cls_token": weights["cls_token"],
        "vit.embeddings.position_embeddings": weights["pos_embed"],
        "classifier.bias": torch.zeros(5),
    }
    names = {"norm1": "layernorm_before", "norm2": "layernorm_after", "attn.proj": "attention.output.dense"}
    names |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    for kind in ("weight", "bias"):
        theirs[f"vit.embeddings.patch_embeddings.projection.{kind}"] = weights[f"patch_embed.proj.{kind}"]
        theirs[f"vit.layernorm.{kind}"] = weights[f"norm.{kind}"]
        for block in range(6):
            ours, layer = f"blocks.{block}", f"vit.encoder.layer.{block}"
            theirs |= {f"{layer}.{new}.{kind}": weights[f"{ours}.{old}.{kind}"] for old, new in names.items()}
            for part, rows in zip(("query", "key", "value"), weights[f"{ours}.attn.qkv.{kind}"].chunk(3), strict=True):
                theirs[f"{layer}.attention.attention.{part}.{kind}"] = rows.clone()
    save_file(theirs, tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded("test_vit", tmp_path / "model.safetensors").network.state_dict(), weights)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"depth": 7}, "also has blocks.6"), ({"depth": 5}, "lacks blocks.5"), ({"embed_dim": 32}, "size mismatch")],
)
def test_another_networks_file_is_refused(tmp_path, options, cause):
    torch.save(timm.create_model("test_vit", **options).state_dict(), tmp_path / "other.pth")
    with pytest.raises(UserError, match=f"(?s)does not hold the weights of test_vit.*{cause}.*model.vit.name"):
        loaded("test_vit", tmp_path / "other.pth")


@pytest.mark.parametrize("name", ["resnet18", "facebook/dinov9", "test_vit.no_such_tag", "test_vit2"])
def test_an_unknown_network_is_refused(name):
    with pytest.raises(UserError, match=r"(?s)not a plain vision transformer.*facebook/dinov2-small"):
        ViT(name, cell=16, tuned=True)


@pytest.mark.parametrize("tuned", [True, False])
def test_warping_is_bilinear_sampling(tuned):
    torch.manual_seed(0)
    cells = torch.randn(5, 7, 4, requires_grad=True)
    matrix = torch.tensor([[-0.011, 0.002, 0.9], [0.003, 0.02, -0.15]])
    pieces = Pieces.of([[Piece(torch.empty(3, 1, 1), matrix, torch.tensor([8.0, 0, 90, 50]))]])
    padded = F.pad(cells, (0, 0, 0, 2, 0, 1), value=99)[None]
    (ours,) = warp(padded, torch.tensor([[5, 7]]), pieces, (8, 12), 8, tuned=tuned)

    y, x = torch.meshgrid(torch.arange(8) * 8 + 0.5, torch.arange(12) * 8 + 0.5, indexing="ij")
    shares = torch.stack([x, y, torch.ones_like(x)], 2) @ matrix.T
    sampled = F.grid_sample(cells.permute(2, 0, 1)[None], 2 * shares[None] - 1, "bilinear", "border", False)
    shown = ((shares >= 0) & (shares <= 1)).all(2) & (x >= 8) & (y < 50)
    expected = sampled[0].permute(1, 2, 0) * shown[..., None]
    assert 0.3 < shown.float().mean() < 0.8
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), cells) for each in (ours, expected)))


def test_the_tuned_and_stock_operators_agree(build, batch, tiny_vit):
    levels = ("model.strides=[8,16,32]", "model.anchor_sizes=[[8],[16],[32],[64]]", "model.pretrained=true")
    tuned, stock = (
        build("experiment=smoke", *tiny_vit, *levels, f"model.tuned={is_tuned}") for is_tuned in (True, False)
    )
    torch.testing.assert_close(tuned.features(batch[0]).levels, stock.features(batch[0]).levels, atol=2e-3, rtol=1e-3)


def test_each_block_down_learns_more_slowly_and_none_by_muon(build, tiny_vit):
    model = build("experiment=smoke", *tiny_vit, "model.vit.trainable_blocks=2")
    optim = TrainSettings(train_config("optim.vit_lr=2e-5", "optim.vit_layer_decay=0.5")).optim
    rates = {
        (name.split(".")[4], round(group["lr_factor"] * optim.lr, 9), group["muon"])
        for group in build_optimizer(model, optim, fused=False).param_groups
        for name in group["param_names"]
        if name.startswith("backbone.vit.")
    }
    assert rates == {("5", 2e-5, False), ("4", 1e-5, False)}


def test_more_trainable_blocks_than_there_are_is_refused():
    with pytest.raises(UserError, match="has 6 blocks"):
        ViT("test_vit", cell=16, tuned=True, trainable_blocks=7)
