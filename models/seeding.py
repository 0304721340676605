"""Random weights under which the signal of a deep network neither vanishes nor explodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray


@dataclass(frozen=True)
class Recipe:
    """Uniform values with this mean and standard deviation. A kernel also names the axis of its output channels."""

    mean: float
    deviation: float
    output_axis: int | None = None

    def draw(self, rng: np.random.Generator, shape: Sequence[int]) -> NDArray[np.float32]:
        # Uniform, and in place, because VGG16 has 138 million weights.
        values = rng.random(shape, dtype=np.float32)
        values -= 0.5
        if self.output_axis is None:
            values *= self.deviation * math.sqrt(12)
        else:
            # Each filter sums to zero, as if a batch norm followed. Otherwise the positive mean that an activation
            # leaves would grow layer by layer and drown the input. Equal lengths make one scale fit every seed.
            filters = np.moveaxis(values, self.output_axis, 0).reshape(shape[self.output_axis], -1)
            filters -= filters.mean(axis=1, keepdims=True)
            lengths = np.sqrt(np.einsum("ij,ij->i", filters, filters) / filters.shape[1])
            filters *= (self.deviation / lengths)[:, None]
        if self.mean:
            values += self.mean
        return values


BIAS, SCALE, EMBEDDING = Recipe(0, 0.1), Recipe(1, 0.1), Recipe(0, 1)  # of the language models


def add_weight(graph: onnx.GraphProto, name: str, values: NDArray[np.float32]) -> None:
    # Filled in place, since appending a finished tensor would copy it again.
    tensor = graph.initializer.add(name=name, dims=values.shape, data_type=onnx.TensorProto.FLOAT)
    tensor.raw_data = onnx.numpy_helper.tobytes_little_endian(values)
