"""The networks of the training cases in PyTorch's own layers, each on a device with its weights and its inputs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from onnxcl.bench.peers.torch.operators import OPERATORS
from onnxcl.bench.peers.torch.program import as_tensor
from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import attribute
from onnxcl.models.bert import BASE


class Trainable(Protocol):
    tensors: list[Tensor]  # all that it holds. Its weights are those that require a gradient

    def __call__(self) -> Tensor:
        """The logits."""


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float, momentum: float
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, True, 1 - momentum, epsilon)


# Enough for the stored training graphs, in which nothing else reads a Relu's input or an Add's first.
_LAYERS: dict[str, Callable[..., Any]] = OPERATORS | {
    "Add": lambda a, b: a.add_(b),
    "BatchNormalization": _batch_norm,
    "Clip": functional.hardtanh,  # in place, it would copy its input for the gradient
    "Constant": lambda *, value_float: value_float,
    "Flatten": lambda x: x.flatten(1),
    "Gemm": lambda x, weight, bias: torch.addmm(bias, x, weight),
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "Relu": lambda x: x.relu_(),
}


class ConvNet:
    """A call for each node of the graph."""

    def __init__(
        self, graph: onnx.GraphProto, inputs: Mapping[str, Data], device: torch.device, channels_last: bool
    ) -> None:
        def place(x: Tensor) -> Tensor:
            # Not `contiguous`, which leaves the strides of a single channel or a 1 × 1 kernel as they were.
            layout = torch.channels_last if channels_last and x.ndim == 4 else torch.contiguous_format
            return torch.empty(x.shape, dtype=x.dtype, device=device, memory_format=layout).copy_(x)

        statistics = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
        self._given = {x.name: place(_stored(x)).requires_grad_(x.name not in statistics) for x in graph.initializer}
        for name, image in inputs.items():
            self._given[name] = place(as_tensor(image).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        self.tensors, self._logits = list(self._given.values()), graph.output[0].name
        self._layers = [
            (
                partial(_LAYERS[node.op_type], **{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}),
                tuple(node.input),
                node.output[0],
            )
            for node in graph.node
        ]
        last_reader = {x: result for _, reads, result in self._layers for x in reads}
        self._last_uses = {result: {x for x in reads if last_reader[x] == result} for _, reads, result in self._layers}

    def __call__(self) -> Tensor:
        values = dict(self._given)
        for layer, reads, result in self._layers:
            values[result] = layer(*[values[name] for name in reads])
            for name in self._last_uses[result]:
                del values[name]
        return values[self._logits]


class Bert:
    """The built-in classifier, whose graph lists its weights in the order of their use.

    Queries, keys and values come from one product, and attention, GELU and layer norm are PyTorch's fused ones.
    """

    def __init__(self, graph: onnx.GraphProto, inputs: Mapping[str, Data], device: torch.device) -> None:
        stored = map(_stored, graph.initializer)
        norms = [node for node in graph.node if node.op_type == "LayerNormalization"]
        self._epsilon = attribute(norms[0], "epsilon")
        self._ids, self._mask = (as_tensor(inputs[name]).to(device) for name in ("input_ids", "attention_mask"))
        self.tensors = [self._ids, self._mask]

        def place(*weights: Tensor) -> list[Tensor]:
            self.tensors += (placed := [x.contiguous().to(device).requires_grad_() for x in weights])
            return placed

        def norm() -> list[Tensor]:
            return place(next(stored), next(stored))

        def dense(joined: int = 1) -> list[Tensor]:
            matrices, biases = zip(*[(next(stored).T, next(stored)) for _ in range(joined)], strict=True)
            return place(torch.cat(matrices), torch.cat(biases))

        self._tables, self._first_norm = place(next(stored), next(stored), next(stored)), norm()
        self._layers = [(dense(3), dense(), norm(), dense(), dense(), norm()) for _ in range(len(norms) // 2)]
        self._pooler, self._classifier = dense(), dense()

    def __call__(self) -> Tensor:
        (words, types, positions), mask = self._tables, self._mask.bool()[:, None, None]
        x = functional.embedding(self._ids, words)
        x = self._normalize(x + (types[0] + positions[: x.shape[1]]), self._first_norm)
        for project, merge, first_norm, widen, narrow, second_norm in self._layers:
            parts = functional.linear(x, *project).unflatten(-1, (3, BASE.heads, -1)).unbind(2)
            heads = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), mask)
            x = self._normalize(x + functional.linear(heads.transpose(1, 2).flatten(2), *merge), first_norm)
            wide = functional.gelu(functional.linear(x, *widen))
            x = self._normalize(x + functional.linear(wide, *narrow), second_norm)
        return functional.linear(functional.linear(x[:, 0], *self._pooler).tanh(), *self._classifier)

    def _normalize(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *weights, self._epsilon)


def _stored(tensor: onnx.TensorProto) -> Tensor:
    return as_tensor(onnx.numpy_helper.to_array(tensor))
