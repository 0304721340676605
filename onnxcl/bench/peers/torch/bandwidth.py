"""PyTorch's equivalents of the core operators, on the same channels-last tensors. Every result is dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxcl.bench.contestant import Conditions, Contestant
from onnxcl.bench.peers.torch.peer import device_name, prepare
from onnxcl.bench.workload import Workload


def _batch_to_space(x: Tensor) -> list[Tensor]:
    # The margins are whole blocks, so they can be cut off first, and one pass is enough.
    blocks = x[:, 1:-1, 1:-1].unflatten(0, (2, 2, -1)).permute(2, 3, 0, 4, 1, 5)
    return [blocks.contiguous().flatten(3, 4).flatten(1, 2)]


def _space_to_batch(x: Tensor) -> list[Tensor]:
    padded = functional.pad(x, (0, 0, 2, 2, 2, 2))
    return [padded.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(2, 4, 0, 1, 3, 5).contiguous().flatten(0, 2)]


def _depth_to_space(x: Tensor) -> list[Tensor]:
    return [x.unflatten(3, (2, 2, -1)).transpose(2, 3).contiguous().flatten(3, 4).flatten(1, 2)]


def _stitch(x_indices: Tensor, y_indices: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
    # It is spared finding the largest index, and clearing the rows that none names.
    result = x.new_empty((len(x) + len(y), *x.shape[1:]))
    return [result.index_copy_(0, x_indices, x).index_copy_(0, y_indices, y)]


def _resize(x: Tensor) -> list[Tensor]:
    resized = functional.interpolate(x.permute(0, 3, 1, 2), (128, 128), mode="bilinear", align_corners=False)
    return [resized.permute(0, 2, 3, 1).contiguous()]


_EQUIVALENTS: dict[str, Callable[..., list[Tensor]]] = {
    "BiasAdd": lambda x, bias: [x + bias],
    "BiasAddGrad": lambda x: [x.sum((0, 1, 2))],
    "BatchToSpace": _batch_to_space,
    "SpaceToBatch": _space_to_batch,
    "Concat": lambda x, y: [torch.cat([x, y], 3)],
    "DepthToSpace": _depth_to_space,
    "DynamicStitch": _stitch,
    "ResizeBilinear": _resize,
    "SplitV": lambda x: [part.contiguous() for part in x.split([64, 160, 32], 3)],
    "Tile": lambda x: [x.repeat(1, 2, 2, 1)],
}


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    device, function, repeats = prepare(conditions), _EQUIVALENTS[workload.name], conditions.repeats
    inputs = [torch.from_numpy(x).to(device) for x in workload.feed.values()]
    inputs = [x if x.is_floating_point() else x.long() for x in inputs]

    def call() -> None:
        for _ in range(repeats):
            function(*inputs)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def outputs() -> list[Any]:
        return [x.cpu().numpy() for x in function(*inputs)]

    return [Contestant("pytorch", device_name(device), "data on the device, eager", call, outputs, repeats=repeats)]
