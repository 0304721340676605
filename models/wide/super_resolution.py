"""A network in the manner of EDSR, which makes an image four times as wide."""

from torch import nn

from onnxcl.models.wide.layers import Residual, conv


class Edsr(nn.Sequential):
    def __init__(self, width: int, depth: int) -> None:
        blocks = [Residual(conv(width, width, 3), nn.ReLU(inplace=True), conv(width, width, 3)) for _ in range(depth)]
        doublings = [nn.Sequential(conv(width, 4 * width, 3), nn.PixelShuffle(2)) for _ in range(2)]
        super().__init__(conv(3, width, 3), Residual(*blocks, conv(width, width, 3)), *doublings, conv(width, 3, 3))
