"""The layers that several of the networks have."""

from torch import Tensor, nn
from torch.nn import functional

HEAD_SIZE = 64


def conv(
    inputs: int, outputs: int, window: int = 1, stride: int = 1, dilation: int = 1, bias: bool = True
) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, window, stride, dilation * (window // 2), dilation, bias=bias)


def conv_norm(inputs: int, outputs: int, window: int = 1, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, window, stride, dilation, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(attend(*self.project(x).chunk(3, -1)))


def attend(*projections: Tensor) -> Tensor:
    """Queries, keys and values, and the result, are (batch, tokens, width)."""
    heads = [x.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for x in projections]
    return functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
