"""Weights for a module that was never trained, with which its activations neither vanish nor grow."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from onnxcl.graph.dtypes import Data

_NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


def seeded(make: Callable[[], nn.Module], feed: Mapping[str, Data]) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        module = make().eval().requires_grad_(False)
        for layer in module.modules():
            if isinstance(layer, _NORMS):  # an exporter would drop ones and zeros
                layer.weight.uniform_(0.8, 1.2)
                layer.bias.normal_(0, 0.1)
        hooks = [x.register_forward_pre_hook(_calibrate) for x in module.modules() if isinstance(x, nn.BatchNorm2d)]
        if hooks:
            module(*map(torch.from_numpy, feed.values()))
        for hook in hooks:
            hook.remove()
    return module


def _calibrate(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    """To the size of the whole input. With each channel's true mean, a random network would magnify rounding."""
    size = inputs[0].square().mean().sqrt()
    norm.running_mean.normal_(0, 0.1).mul_(size)
    norm.running_var.uniform_(0.8, 1.25).mul_(size**2)
