"""A denoising U-Net in the manner of Stable Diffusion's, with one block at each level on the way down."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from onnxcl.models.wide.layers import Residual, SelfAttention, attend, conv

_GROUPS, _LATENT = 32, 4


def _unit(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(_GROUPS, inputs), nn.SiLU(inplace=True), conv(inputs, outputs, 3))


class Transformer(nn.Module):
    """Self-attention over the pixels, cross-attention to the text, and a gated MLP."""

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norm, self.enter, self.leave = (
            nn.GroupNorm(_GROUPS, width),
            nn.Linear(width, width),
            nn.Linear(width, width),
        )
        self.attention = Residual(nn.LayerNorm(width), SelfAttention(width))
        self.queries = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width, bias=False))
        self.keys_and_values, self.out = nn.Linear(context, 2 * width, bias=False), nn.Linear(width, width)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.narrow = nn.Linear(4 * width, width)

    def forward(self, image: Tensor, text: Tensor) -> Tensor:
        x = self.attention(self.enter(self.norm(image).flatten(2).transpose(1, 2)))
        x = x + self.out(attend(self.queries(x), *self.keys_and_values(text).chunk(2, -1)))
        values, gates = self.widen(x).chunk(2, -1)
        x = x + self.narrow(values * functional.gelu(gates))
        return image + self.leave(x).transpose(1, 2).unflatten(2, image.shape[2:])


class Block(nn.Module):
    """A residual block that is told the time, and after it a transformer unless `context` is None."""

    def __init__(self, inputs: int, outputs: int, time: int, context: int | None) -> None:
        super().__init__()
        self.first, self.time, self.second = _unit(inputs, outputs), nn.Linear(time, outputs), _unit(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else conv(inputs, outputs)
        self.transformer = None if context is None else Transformer(outputs, context)

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        return x if self.transformer is None else self.transformer(x, text)


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], context: int) -> None:
        super().__init__()
        self.waves, time = widths[0] // 2, 4 * widths[0]
        self.embed = nn.Sequential(nn.Linear(widths[0], time), nn.SiLU(), nn.Linear(time, time), nn.SiLU())
        self.first, self.last = conv(_LATENT, widths[0], 3), _unit(widths[0], _LATENT)
        self.down, self.up, width = nn.ModuleList(), nn.ModuleList(), widths[0]
        skipped = [width]
        for outputs in widths:
            self.down.append(Block(width, outputs, time, context))
            skipped.append(width := outputs)
            if outputs != widths[-1]:
                self.down.append(conv(width, width, 3, 2))
                skipped.append(width)
        self.middle = nn.ModuleList([Block(width, width, time, context), Block(width, width, time, None)])
        for outputs in reversed(widths):
            for _ in range(2):
                self.up.append(Block(width + skipped.pop(), outputs, time, context))
                width = outputs
            if skipped:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), conv(width, width, 3)))

    def forward(self, latent: Tensor, step: Tensor, text: Tensor) -> Tensor:
        # In float32 at any precision, since the angles run up to a thousand.
        places = torch.arange(self.waves, device=step.device, dtype=torch.float32)
        angles = step[:, None].float() * torch.exp(places * (-math.log(10_000) / self.waves))
        time = self.embed(torch.cat([angles.cos(), angles.sin()], 1).to(latent.dtype))
        x = self.first(latent)
        skipped = [x]
        for layer in self.down:
            x = layer(x, time, text) if isinstance(layer, Block) else layer(x)
            skipped.append(x)
        for layer in self.middle:
            x = layer(x, time, text)
        for layer in self.up:
            x = layer(torch.cat([x, skipped.pop()], 1), time, text) if isinstance(layer, Block) else layer(x)
        return self.last(x)
