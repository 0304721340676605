"""A segmenter in the manner of DeepLabV3: a dilated ResNet, ASPP, and bilinear upsampling."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from onnxcl.models.wide.layers import conv, conv_norm

_CLASSES = 21
_STAGES = ((1, 1), (2, 1), (2, 1), (1, 2))  # stride and dilation
_RATES = (6, 12, 18)


def _unit(inputs: int, outputs: int, window: int = 1, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    return conv_norm(inputs, outputs, window, stride, dilation).append(nn.ReLU(inplace=True))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int, dilation: int) -> None:
        super().__init__()
        outputs = 4 * inner
        self.branch = nn.Sequential(
            _unit(inputs, inner), _unit(inner, inner, 3, stride, dilation), conv_norm(inner, outputs)
        )
        self.shortcut = nn.Identity() if inputs == outputs else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class DeepLab(nn.Module):
    def __init__(self, width: int, depths: Sequence[int]) -> None:
        super().__init__()
        self.backbone, features = nn.Sequential(_unit(3, width, 7, 2), nn.MaxPool2d(3, 2, 1)), width
        for level, (depth, (stride, dilation)) in enumerate(zip(depths, _STAGES, strict=True)):
            inner = width * 2**level
            for block_stride in [stride] + [1] * (depth - 1):
                self.backbone.append(Bottleneck(features, inner, block_stride, dilation))
                features = 4 * inner
        head = 4 * width
        self.pyramid = nn.ModuleList([_unit(features, head), *(_unit(features, head, 3, 1, rate) for rate in _RATES)])
        self.whole = nn.Sequential(nn.AdaptiveAvgPool2d(1), _unit(features, head))
        self.classify = nn.Sequential(_unit(5 * head, head), _unit(head, head, 3), conv(head, _CLASSES))

    def forward(self, image: Tensor) -> Tensor:
        x = self.backbone(image)
        whole = functional.interpolate(self.whole(x), x.shape[2:], mode="bilinear")
        logits = self.classify(torch.cat([*(branch(x) for branch in self.pyramid), whole], 1))
        return functional.interpolate(logits, image.shape[2:], mode="bilinear")
