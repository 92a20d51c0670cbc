"""A vision transformer (ViT), frozen by default, that describes each cell of an image by one token.

Shapes: h×w cells, T tokens, D the network's width.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frcnn.errors import UserError
from frcnn.model.layers import run

# Repositories in the layout of the transformers library, and timm's name for each one's architecture.
TRANSFORMERS_NETWORKS = {
    **{f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")},
    **{
        f"facebook/dinov2-with-registers-{size}": f"vit_{size}_patch14_reg4_dinov2"
        for size in ("small", "base", "large")
    },
    "google/vit-base-patch16-224": "vit_base_patch16_224.orig_in21k_ft_in1k",
}
_DEPTHS = (0.5, 0.75, 1.0)  # the blocks whose tokens are kept: early ones know where, late ones what

FeatureCache = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]


class ViT(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, *, cell: int, tuned: bool, trainable_blocks: int = 0) -> None:
        """The last `trainable_blocks` learn."""
        super().__init__()
        self.network = network = _timm_network(name)
        if trainable_blocks > len(network.blocks):
            raise UserError(
                f"model.vit.trainable_blocks={trainable_blocks}, but {name} has {len(network.blocks)} blocks.\n"
                f"Give 0 to {len(network.blocks)}."
            )
        self.name, self.cell, self.tuned, self.is_frozen = name, cell, tuned, not trainable_blocks
        self.kept = [math.ceil(share * len(network.blocks)) for share in _DEPTHS]
        self.channels = len(self.kept) * network.embed_dim
        for statistic in ("mean", "std"):
            values = 255 * torch.tensor(network.pretrained_cfg[statistic], device="cpu")
            self.register_buffer(statistic, values[:, None, None], persistent=False)
        self.feature_cache: FeatureCache | None = None  # spares a frozen network the work on an image seen before
        self.requires_grad_(False)
        network.blocks[len(network.blocks) - trainable_blocks :].requires_grad_(True)

    def forward(self, picture: Tensor, *, recurring: bool = True) -> Tensor:
        """(3, H, W) of values 0 to 255 -> (h, w, channels), whose cells cover the image exactly. float16 if frozen."""
        if recurring and self.is_frozen and self.feature_cache is not None:
            return self.feature_cache(picture, self._tokens)
        return self._tokens(picture)

    def compact_weights(self, prefix: str) -> dict[str, Tensor]:
        """The frozen weights that float16 holds exactly, for checkpoints. They are most of one."""
        frozen = ((name, weight.data) for name, weight in self.named_parameters(prefix) if not weight.requires_grad)
        return {name: half for name, weight in frozen if torch.equal((half := weight.half()).to(weight.dtype), weight)}

    def _tokens(self, picture: Tensor) -> Tensor:
        height, width = ((side + self.cell - 1) // self.cell for side in picture.shape[1:])
        x = self._embedded(picture, height, width)
        kept = {}
        for depth, block in enumerate(self.network.blocks, 1):
            x = self._block(block, x)
            if depth in self.kept:
                kept[depth] = self.network.norm(x[self.network.num_prefix_tokens :])
        tokens = torch.cat([kept[depth] for depth in self.kept], 1).reshape(height, width, -1)
        return tokens.half() if self.is_frozen else tokens

    def _embedded(self, picture: Tensor, height: int, width: int) -> Tensor:
        """timm's own way antialiases the position embedding, which ONNX cannot."""
        network, patch = self.network, self.network.patch_embed.patch_size
        pixels = (picture.contiguous().to(self.mean.dtype) - self.mean) / self.std
        pixels = F.interpolate(pixels[None], (height * patch[0], width * patch[1]), mode="bilinear")
        patches = network.patch_embed.norm(network.patch_embed.proj(pixels).flatten(2)[0].T)
        prefix = torch.cat([token[0] for token in (network.cls_token, network.reg_token) if token is not None])
        positions = network.pos_embed[0]
        if not network.no_embed_class:
            prefix, positions = prefix + positions[: len(prefix)], positions[len(prefix) :]
        grid = positions.T.reshape(1, -1, *network.patch_embed.grid_size)
        positions = _bicubic(grid, height, width).flatten(2)[0].T
        return network.norm_pre(torch.cat([prefix, patches + positions]))

    def _block(self, block: Any, x: Tensor) -> Tensor:
        """`block(x)` for (T, D), with the tuned linear layers."""
        attention, mlp = block.attn, block.mlp
        heads = run(attention.qkv, block.norm1(x), tuned=self.tuned).reshape(
            1, -1, 3, attention.num_heads, attention.head_dim
        )
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(attention.q_norm(query), attention.k_norm(key), value)
        mixed = attention.norm(mixed[0].transpose(0, 1).flatten(1))
        x = x + block.ls1(run(attention.proj, mixed, tuned=self.tuned))
        hidden = mlp.norm(mlp.act(run(mlp.fc1, block.norm2(x), tuned=self.tuned)))
        return x + block.ls2(run(mlp.fc2, hidden, tuned=self.tuned))


def _bicubic(grid: Tensor, height: int, width: int) -> Tensor:
    if not torch.jit.is_tracing():
        return F.interpolate(grid, (height, width), mode="bicubic")
    # ONNX Runtime takes 40 ms for the same; resized identities make it two small matrix products.
    rows, columns = (
        F.interpolate(torch.eye(old)[None, None], (new, old), mode="bicubic")[0, 0]
        for old, new in ((int(grid.shape[2]), height), (int(grid.shape[3]), width))
    )
    return rows @ grid @ columns.T


def _timm_network(name: str) -> Any:
    import timm  # here, since it takes seconds
    from timm.layers import Attention, Mlp, PatchEmbed
    from timm.models.vision_transformer import Block

    architecture = TRANSFORMERS_NETWORKS.get(name, name)
    if timm.is_model(architecture) and timm.models.is_model_in_modules(architecture, ["vision_transformer"]):
        with suppress(RuntimeError, AssertionError):  # an unknown tag, or no class token
            network: Any = timm.create_model(
                architecture, num_classes=0, global_pool="token", fc_norm=False, weight_init="skip"
            )
            parts = {type(part) for block in network.blocks for part in block.children()}
            is_plain = {type(block) for block in network.blocks} == {Block} and {Attention, Mlp} <= parts
            if is_plain and type(network.patch_embed) is PatchEmbed and network.pos_embed is not None:
                for parameter in network.parameters(recurse=False):  # skipping leaves these as the memory was
                    nn.init.zeros_(parameter)
                return network
    raise UserError(
        f"model.vit.name={name} is not a plain vision transformer that frcnn knows.\n"
        f"Give one of {', '.join(TRANSFORMERS_NETWORKS)}, or timm's name of one, such as vit_small_patch16_224.dino. "
        "Its weights can come from model.vit.file."
    )
