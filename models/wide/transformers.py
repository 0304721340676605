"""A vision transformer, and a speech encoder in the manner of Whisper's."""

import torch
from torch import Tensor, nn

from onnxcl.models.wide.layers import Residual, SelfAttention

_PATCH, _CLASSES, _BANDS = 16, 1000, 80


def _encoder(width: int, depth: int) -> nn.Sequential:
    layers = nn.Sequential()
    for _ in range(depth):
        layers.append(Residual(nn.LayerNorm(width), SelfAttention(width)))
        layers.append(
            Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        )
    return layers.append(nn.LayerNorm(width))


class VisionTransformer(nn.Module):
    def __init__(self, width: int, depth: int, side: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, _PATCH, _PATCH)
        self.token = nn.Parameter(0.1 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.1 * torch.randn(1 + (side // _PATCH) ** 2, width))
        self.encoder, self.classify = _encoder(width, depth), nn.Linear(width, _CLASSES)

    def forward(self, image: Tensor) -> Tensor:
        patches = self.patches(image).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(image.shape[0], -1, -1), patches], 1)
        return self.classify(self.encoder(tokens + self.positions)[:, 0])


class SpeechEncoder(nn.Module):
    def __init__(self, width: int, depth: int, frames: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv1d(_BANDS, width, 3, padding=1), nn.GELU(), nn.Conv1d(width, width, 3, 2, padding=1), nn.GELU()
        )
        self.positions = nn.Parameter(0.1 * torch.randn(frames // 2, width))
        self.encoder = _encoder(width, depth)

    def forward(self, spectrogram: Tensor) -> Tensor:
        # A sum keeps its operand's strides, and every layer norm would then have to copy its input.
        return self.encoder(self.stem(spectrogram).transpose(1, 2).contiguous() + self.positions)
