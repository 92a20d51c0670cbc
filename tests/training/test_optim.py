import copy

import pytest
import torch
from torch import nn

from frcnn.config.settings import Optim
from frcnn.training.ema import new_average, update_average
from frcnn.training.optim import build_optimizer, clip_gradient_norm, learning_rate, set_rate

OPTIM = {
    **{"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "decay_biases": False},
    **{"backbone_lr_factor": 0.5, "heads_lr_factor": 0.3, "bias_lr_factor": 2.0},
    **{"warmup_steps": 4, "schedule": "cosine", "milestones": [2, 3], "gamma": 0.1},
}


def small_model():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 3).requires_grad_(False), nn.Conv2d(4, 4, 3))
    return nn.ModuleDict({"backbone": nn.ModuleDict({"body": body}), "head": nn.Linear(4, 2)})


def take_step(model, optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape, generator=generator))
    set_rate(optimizer, 0.1)
    optimizer.step()


def test_rate_and_decay_of_each_parameter():
    optimizer = build_optimizer(small_model(), Optim(OPTIM), fused=True)
    set_rate(optimizer, 0.1)
    found = {name: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for name in g["param_names"]}
    assert found == {
        "backbone.body.1.weight": (0.05, 0.01),
        "backbone.body.1.bias": (0.1, 0.0),
        "head.weight": (0.1, 0.01),
        "head.bias": (0.2, 0.0),
    }


@pytest.mark.parametrize(
    ("name", "known_share", "hidden", "detail"),
    [("muon", None, 1, 1), ("muon", 1, 0.3, 0.3), ("muon", 0.5, 0.65, 3.575), ("muon", 0, 1, 10), ("sgd", 0, 1, 1)],
)
def test_pretrained_heads_learn_slowly_what_they_know_and_quickly_the_detail_of_the_rest(
    name, known_share, hidden, detail
):
    layers = {"laterals": nn.ModuleList([nn.Conv2d(4, 4, 1)]), "outputs": nn.Conv2d(4, 4, 3)}
    model = nn.ModuleDict({"backbone": nn.ModuleDict(layers), "cls_score": nn.Linear(4, 2)})
    optimizer = build_optimizer(model, Optim(OPTIM | {"name": name}), fused=True, known_share=known_share)
    found = {name: group["lr_factor"] for group in optimizer.param_groups for name in group["param_names"]}
    weights = [found[f"{layer}.weight"] for layer in ("backbone.outputs", "backbone.laterals.0", "cls_score")]
    assert weights == pytest.approx([hidden, detail, 1])


@pytest.mark.parametrize(
    ("schedule", "step", "epochs", "expected"),
    [
        *[("cosine", 0, 0, 0.025), ("cosine", 3, 0, 0.1), ("cosine", 50, 2, 0.05), ("cosine", 99, 4, 0)],
        *[("step", 1, 0, 0.05), ("step", 49, 1.99, 0.1), ("step", 50, 2, 0.01), ("step", 80, 3.2, 0.001)],
    ],
)
def test_schedule(schedule, step, epochs, expected):
    rate = learning_rate(
        Optim(OPTIM | {"schedule": schedule}), peak=0.1, step=step, epochs_done=epochs, share_done=epochs / 4
    )
    assert rate == pytest.approx(expected)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_state_moves_from_unfused_to_fused_and_to_another_layout(name):
    model = small_model()
    optimizer = build_optimizer(model, Optim(OPTIM | {"name": name}), fused=False)
    take_step(model, optimizer, seed=1)
    moved = copy.deepcopy(model).to(memory_format=torch.channels_last)
    fused = build_optimizer(moved, Optim(OPTIM | {"name": name}), fused=True)
    fused.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_step(model, optimizer, seed=2)
    take_step(moved, fused, seed=2)
    assert all(group["fused"] for group in fused.param_groups)
    torch.testing.assert_close(moved.state_dict(), model.state_dict())


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping_equals_torchs(limit):
    ours, stock = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(9))
    ours.grad, stock.grad = torch.ones(9), torch.ones(9)
    clip_gradient_norm([ours], limit)
    nn.utils.clip_grad_norm_([stock], limit)
    assert torch.equal(ours.grad, stock.grad)


def test_average_follows_the_plain_formula_and_forgets_its_start():
    model = nn.BatchNorm1d(1)
    average, expected = new_average(model), 1.0
    for step in range(1, 1001):
        value = 2 + step / 1000
        model.weight.data.fill_(value)
        model.running_mean.fill_(value)
        update_average(average, model, step=step, decay=0.999)
        kept = min(0.999, (1 + step) / (10 + step))
        expected = kept * expected + (1 - kept) * value
    assert 2.85 < expected < 2.95
    assert average.weight.item() == pytest.approx(expected, abs=0.003)
    assert average.running_mean.item() == pytest.approx(expected, abs=0.003)
