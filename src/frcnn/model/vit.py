"""A vision transformer (ViT), frozen by default, that describes each cell of an image by one token.

Shapes: P pictures, h×w cells, T tokens, D the network's width.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frcnn.errors import UserError
from frcnn.model.layers import run
from frcnn.model.padding import Images, inside
from frcnn.model.structures import Size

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

Side = TypeVar("Side", int, Tensor)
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

    def one_by_one(self, pictures: Images, *, recurring: bool = True) -> Tensor:
        """(P, h, w, channels) for the pictures' canvas. Each picture's are those of `forward`, to the last bit."""
        height, width = (self.cells(side) for side in pictures.pixels.shape[2:])
        own = [self(pictures.unpadded(index), recurring=recurring) for index in range(len(pictures.sizes))]
        padded = [F.pad(each, (0, 0, 0, width - each.shape[1], 0, height - each.shape[0])) for each in own]
        blanks = [torch.zeros_like(padded[0])] * (len(pictures.pixels) - len(own))
        with torch.autocast("cpu", enabled=False):  # which would refuse to stack float16 under bfloat16
            return torch.stack([*padded, *blanks])

    def together(self, pictures: Images) -> Tensor:
        """The same but for rounding, in one call. The tokens past a picture's own cells mean nothing."""
        is_padded = any(size != pictures.pixels.shape[2:] for size in pictures.sizes)
        return self._batch_tokens(pictures.pixels, pictures.extents if is_padded else None)

    def cells(self, side: Side) -> Side:
        return (side + self.cell - 1) // self.cell

    def compact_weights(self, prefix: str) -> dict[str, Tensor]:
        """The frozen weights that float16 holds exactly, for checkpoints. They are most of one."""
        frozen = ((name, weight.data) for name, weight in self.named_parameters(prefix) if not weight.requires_grad)
        return {name: half for name, weight in frozen if torch.equal((half := weight.half()).to(weight.dtype), weight)}

    def _tokens(self, picture: Tensor) -> Tensor:
        return self._batch_tokens(picture[None], None)[0]

    def _batch_tokens(self, pixels: Tensor, extents: Tensor | None) -> Tensor:
        """(P, 3, H, W) -> (P, h, w, channels). With (P, 2) `extents`, no token attends to the padding."""
        count, prefixes = len(pixels), self.network.num_prefix_tokens
        height, width = (self.cells(side) for side in pixels.shape[2:])
        x, mask = self._embedded(pixels, extents, height, width).flatten(0, 1), None
        if extents is not None:
            seen = F.pad(inside(self.cells(extents), height, width).flatten(2), (prefixes, 0), value=True)
            mask = torch.where(seen[:, None], 0.0, -torch.inf).to(x.dtype)
        kept = {}
        for depth, block in enumerate(self.network.blocks, 1):
            x = self._block(block, x, count, mask)
            if depth in self.kept:
                kept[depth] = self.network.norm(x.reshape(count, -1, self.network.embed_dim)[:, prefixes:])
        tokens = torch.cat([kept[depth] for depth in self.kept], 2).reshape(count, height, width, -1)
        return tokens.half() if self.is_frozen else tokens

    def _embedded(self, pixels: Tensor, extents: Tensor | None, height: int, width: int) -> Tensor:
        """(P, T, D). timm's own way antialiases the position embedding, which ONNX cannot."""
        network, patch = self.network, self.network.patch_embed.patch_size
        prefix = torch.cat([token[0] for token in (network.cls_token, network.reg_token) if token is not None])
        positions = network.pos_embed[0]
        if not network.no_embed_class:
            prefix, positions = prefix + positions[: len(prefix)], positions[len(prefix) :]
        positions = positions.T.reshape(1, -1, *network.patch_embed.grid_size)
        pixels = (pixels.contiguous().to(self.mean.dtype) - self.mean) / self.std
        if extents is None:
            pixels = F.interpolate(pixels, (height * patch[0], width * patch[1]), mode="bilinear")
            positions = _bicubic(positions, height, width)
        else:
            cells = self.cells(extents).to(pixels.dtype)
            pixels = _each_bilinear(pixels, extents, cells, patch, (height, width))
            positions = _each_bicubic(positions, cells, (height, width))
        patches = network.patch_embed.norm(network.patch_embed.proj(pixels).flatten(2).transpose(1, 2))
        placed = patches + positions.flatten(2).transpose(1, 2)
        return network.norm_pre(torch.cat([prefix.expand(len(pixels), -1, -1), placed], 1))

    def _block(self, block: Any, x: Tensor, count: int, mask: Tensor | None) -> Tensor:
        """`block(x)` for (P·T, D), with the tuned linear layers."""
        attention, mlp = block.attn, block.mlp
        heads = run(attention.qkv, block.norm1(x), tuned=self.tuned).reshape(
            count, -1, 3, attention.num_heads, attention.head_dim
        )
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(attention.q_norm(query), attention.k_norm(key), value, mask)
        mixed = attention.norm(mixed.transpose(1, 2).reshape(-1, attention.num_heads * attention.head_dim))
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


def _each_bilinear(pixels: Tensor, extents: Tensor, cells: Tensor, patch: Size, grid: Size) -> Tensor:
    """Each padded picture, resized to a patch for each of its (P, 2) `cells`, in the top left of a `grid`."""
    places = []
    for axis, (side, count) in enumerate(zip(extents.split(1, 1), cells.split(1, 1), strict=True)):
        centres = _centres(grid[axis] * patch[axis], count) * (side / (count * patch[axis]))
        places.append(centres.minimum(side - 0.5) / pixels.shape[2 + axis])
    return _sampled(pixels, *places, mode="bilinear")


def _each_bicubic(positions: Tensor, cells: Tensor, grid: Size) -> Tensor:
    """One map, resized to each of (P, 2) `cells`, in the top left of a `grid`."""
    places = [_centres(side, count) / count for side, count in zip(grid, cells.split(1, 1), strict=True)]
    return _sampled(positions.expand(len(cells), -1, -1, -1), *places, mode="bicubic")


def _centres(count: int, like: Tensor) -> Tensor:
    return torch.arange(0.5, count, dtype=like.dtype, device=like.device)


def _sampled(maps: Tensor, down: Tensor, across: Tensor, *, mode: str) -> Tensor:
    """At (P, h) and (P, w) shares of the maps' height and width."""
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), 3)
    return F.grid_sample(maps, 2 * grid - 1, mode, "border", align_corners=False)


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
