"""A user's own code, for tests to pass as objects or to name by `_target_`."""

import random

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import nn

from frcnn import DetectorModule


class Small(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, width, 8, stride=8), nn.BatchNorm2d(width), nn.ReLU())
        self.coarse = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1)

    def forward(self, images):
        fine = nn.functional.dropout(self.fine(images), 0.1, self.training)  # from the global generator
        return {"fine": fine, "coarse": self.coarse(fine)}


class Noise:
    """Draws from all three global generators."""

    def __call__(self, image, objects):
        amount = int(torch.randint(20, ())) + random.randrange(20) + int(np.random.randint(20))
        return image.int().add(amount).clamp(max=255).byte(), objects


class Counter(Callback):
    def __init__(self, start=0):
        self.batches = start

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Weighted(DetectorModule):
    """Another loss, with a parameter of its own."""

    def __init__(self, *arguments, pull=1.0, **keys):
        super().__init__(*arguments, **keys)
        self.pull, self.scale = pull, nn.Parameter(torch.ones(()))

    def losses(self, batch):
        return super().losses(batch) | {"loss_scale": self.pull * self.scale**2}


class WithRAdam(DetectorModule):
    def configure_optimizers(self):
        return torch.optim.RAdam([each for each in self.parameters() if each.requires_grad], lr=0.01)


class WithScheduler(WithRAdam):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
