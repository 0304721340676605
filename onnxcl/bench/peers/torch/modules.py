"""A network that was written in PyTorch, prepared for inference as a careful user would."""

import copy
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from onnxcl.bench.peers.torch.network import Style
from onnxcl.graph.dtypes import Data


class Placed:
    """A copy of a module on a device, with its inputs, ready to be called."""

    def __init__(
        self, module: nn.Module, feed: Mapping[str, Data], device: torch.device, floats: torch.dtype, style: Style
    ) -> None:
        layout = torch.channels_last if style.channels_last else torch.contiguous_format
        self.module = _with_norms_folded(module).requires_grad_(False).to(device, floats, memory_format=layout)
        inputs = [torch.tensor(x).to(device, floats if x.dtype.kind == "f" else None) for x in feed.values()]
        self.inputs = [x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in inputs]

    def __call__(self) -> list[Tensor]:
        with torch.inference_mode():
            return as_list(self.module(*self.inputs))


def module_styles(module: nn.Module) -> list[Style]:
    has_images = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
    return [Style(), Style(channels_last=True)] if has_images else [Style()]


def as_list(results: Tensor | tuple[Tensor, ...] | list[Tensor]) -> list[Tensor]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _with_norms_folded(module: nn.Module) -> nn.Module:
    module = copy.deepcopy(module)
    for chain in [layer for layer in module.modules() if isinstance(layer, nn.Sequential)]:
        for place, (first, second) in enumerate(pairwise(list(chain))):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                chain[place], chain[place + 1] = fuse_conv_bn_eval(first, second), nn.Identity()
    return module
