"""A training step in PyTorch at its best: cuDNN autotuned, the faster memory format, a fused optimizer."""

import math
from collections.abc import Callable
from functools import partial

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from onnxcl.bench.contest import fastest
from onnxcl.bench.contestant import Conditions, Contestant
from onnxcl.bench.peers.torch.operators import OPERATORS
from onnxcl.bench.peers.torch.peer import capture, device_name, prepare
from onnxcl.bench.peers.torch.program import as_tensor
from onnxcl.bench.training import stepping
from onnxcl.bench.workload import Workload
from onnxcl.training.optimizers import SGD


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, momentum: float
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, True, 1 - momentum, epsilon)


# Enough for the recipes' graphs, in which nothing else reads a Relu's input.
_LAYERS: dict[str, Callable[..., Tensor]] = OPERATORS | {
    "BatchNormalization": _batch_norm,
    "Flatten": lambda x: x.flatten(1),
    "Gemm": lambda x, weight, bias: torch.addmm(bias, x, weight),
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "Relu": lambda x: x.relu_(),
}


def enter(workload: Workload, conditions: Conditions) -> list[Contestant]:
    return _enter("pytorch", workload, conditions, in_graph=conditions.device.kind != "cpu")


def enter_eager(workload: Workload, conditions: Conditions) -> list[Contestant]:
    return _enter("pytorch-eager", workload, conditions, in_graph=False)


def _enter(name: str, workload: Workload, conditions: Conditions, *, in_graph: bool) -> list[Contestant]:
    device = prepare(conditions)

    def contestant(channels_last: bool) -> Contestant:
        state = TrainingState(workload, device, channels_last, in_graph)
        step: Callable[[], Tensor] = state.step
        if in_graph:
            step = capture(state.step)
            state.restart()  # warming up has trained it
        layout = "channels-last" if channels_last else "channels-first"
        setup = f"data on the device, {'CUDA graph' if in_graph else 'eager'}, {layout}, fused optimizer"
        return stepping(name, device_name(device), setup, step, conditions.repeats)

    return fastest(partial(contestant, channels_last) for channels_last in (False, True))


class TrainingState:
    def __init__(self, workload: Workload, device: torch.device, channels_last: bool, capturable: bool) -> None:
        def place(x: Tensor) -> Tensor:
            # Not `contiguous`, which leaves the strides of a single channel or a 1 × 1 kernel as they were.
            layout = torch.channels_last if channels_last and x.ndim == 4 else torch.contiguous_format
            return torch.empty(x.shape, dtype=x.dtype, device=device, memory_format=layout).copy_(x)

        graph, (image, labels) = workload.model.graph, map(as_tensor, workload.feed.values())
        self._start = {x.name: as_tensor(onnx.numpy_helper.to_array(x)) for x in graph.initializer}
        self._given = {name: place(x) for name, x in self._start.items()}
        self._given[graph.input[0].name] = place(image.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        self._labels, self._logits = place(labels.long()), graph.output[0].name
        self._layers = [
            (
                partial(_LAYERS[node.op_type], **{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}),
                tuple(node.input),
                node.output[0],
            )
            for node in graph.node
        ]
        last_reader = {x: result for _, inputs, result in self._layers for x in inputs}
        self._last_uses = {
            result: {x for x in inputs if last_reader[x] == result} for _, inputs, result in self._layers
        }
        statistics = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
        weights = [self._given[name].requires_grad_() for name in self._start if name not in statistics]
        optimizer = workload.optimizer
        assert optimizer is not None
        if isinstance(optimizer, SGD):
            self._optimizer = torch.optim.SGD(weights, optimizer.learning_rate, optimizer.momentum, fused=True)
        else:
            # Keras adds its epsilon before correcting the bias. This makes the first step the same.
            betas, epsilon = (optimizer.beta_1, optimizer.beta_2), optimizer.epsilon / math.sqrt(1 - optimizer.beta_2)
            self._optimizer = torch.optim.Adam(
                weights, optimizer.learning_rate, betas, epsilon, fused=True, capturable=capturable
            )

    def step(self) -> Tensor:
        self._optimizer.zero_grad(set_to_none=True)
        values = dict(self._given)
        for layer, inputs, result in self._layers:
            values[result] = layer(*[values[name] for name in inputs])
            for name in self._last_uses[result]:
                del values[name]
        loss = functional.cross_entropy(values[self._logits], self._labels)
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def restart(self) -> None:
        """In place, since a CUDA graph holds the addresses."""
        with torch.no_grad():
            for name, x in self._start.items():
                self._given[name].copy_(x)
            for slots in self._optimizer.state.values():
                for slot in slots.values():
                    slot.zero_()
