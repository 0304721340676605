"""A detector in the manner of YOLOv8, up to its decoded boxes and scores."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from onnxcl.models.wide.layers import Residual, conv, conv_norm

_BINS = 16  # each distance to a box's edge is a distribution over this many cells
_STRIDES = (8, 16, 32)


def _unit(inputs: int, outputs: int, window: int = 1, stride: int = 1) -> nn.Sequential:
    return conv_norm(inputs, outputs, window, stride).append(nn.SiLU(inplace=True))


class CrossStage(nn.Module):
    """A CSP block: half of the channels go through the bottlenecks, and every stage's result is joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, chain: type[nn.Sequential] = nn.Sequential) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs), _unit((2 + depth) * half, outputs)
        self.stages = nn.ModuleList(chain(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for stage in self.stages:
            parts.append(stage(parts[-1]))
        return self.last(torch.cat(parts, 1))


class PoolPyramid(nn.Module):
    """SPPF."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _unit(width, width // 2), _unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Head(nn.Module):
    def __init__(self, inputs: int, classes: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.edges, self.classes = (
            nn.Sequential(_unit(inputs, width, 3), _unit(width, width, 3), conv(width, width))
            for width in (4 * _BINS, classes)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's box as its centre and its size in pixels, and its logits."""
        rows, columns, bins = (torch.arange(size, device=x.device, dtype=x.dtype) for size in (*x.shape[2:], _BINS))
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1) + 0.5
        odds = self.edges(x).flatten(2).unflatten(1, (4, _BINS)).softmax(2)
        before, after = (odds * bins[:, None]).sum(2).chunk(2, 1)
        boxes = torch.cat([centres + (after - before) / 2, before + after], 1)
        return boxes * self.stride, self.classes(x).flatten(2)


class Yolo(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        fine, middle, coarse = 4 * width, 8 * width, 16 * width

        def stage(outputs: int, depth: int) -> nn.Sequential:
            return nn.Sequential(_unit(outputs // 2, outputs, 3, 2), CrossStage(outputs, outputs, depth, Residual))

        self.to_fine = nn.Sequential(_unit(3, width, 3, 2), stage(2 * width, 1), stage(fine, 2))
        self.to_middle, self.to_coarse = stage(middle, 2), stage(coarse, 1).append(PoolPyramid(coarse))
        self.up = nn.Upsample(scale_factor=2)
        self.up_middle, self.up_fine = CrossStage(coarse + middle, middle), CrossStage(middle + fine, fine)
        self.halve_fine, self.halve_middle = _unit(fine, fine, 3, 2), _unit(middle, middle, 3, 2)
        self.down_middle, self.down_coarse = CrossStage(fine + middle, middle), CrossStage(middle + coarse, coarse)
        self.heads = nn.ModuleList(Head(width * stride // 2, classes, stride) for stride in _STRIDES)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.to_fine(image)
        middle = self.to_middle(fine)
        coarse = self.to_coarse(middle)
        middle = self.up_middle(torch.cat([self.up(coarse), middle], 1))
        fine = self.up_fine(torch.cat([self.up(middle), fine], 1))
        middle = self.down_middle(torch.cat([self.halve_fine(fine), middle], 1))
        coarse = self.down_coarse(torch.cat([self.halve_middle(middle), coarse], 1))
        found = [head(x) for head, x in zip(self.heads, (fine, middle, coarse), strict=True)]
        # Two outputs, since a check of one would overlook the scores beside the far larger coordinates.
        return torch.cat([boxes for boxes, _ in found], 2), torch.cat([logits for _, logits in found], 2).sigmoid()
