"""A TensorFlow Lite graph in plain objects, between its file and its translation."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

COPY = "Identity"  # of the stored values, whatever their scales
RECURRENT = {
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    "BIDIRECTIONAL_SEQUENCE_RNN",
    "LSTM",
    "RNN",
    "SVDF",
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "UNIDIRECTIONAL_SEQUENCE_RNN",
}


@dataclass(frozen=True)
class Quantization:
    scale: tuple[float, ...]  # one, or one for each place along `axis`
    zero_point: tuple[int, ...]
    axis: int = 0

    def dequantize(self, values: NDArray[Any]) -> NDArray[np.float32]:
        shape = [len(self.scale) if axis == self.axis else 1 for axis in range(values.ndim)]
        return np.asarray((values - np.reshape(self.zero_point, shape)) * np.reshape(self.scale, shape), np.float32)


@dataclass(eq=False)
class Tensor:
    name: str  # perhaps empty, or another's too
    dtype: np.dtype[Any] | None  # None for a handle
    shape: list[int] | None  # with -1 for an open size
    quantization: Quantization | None = None
    value: NDArray[Any] | None = None
    variable: Hashable = None  # identifies the state that it holds, or is a handle to
    index: int = -1  # in its subgraph of the file
    stored_shape: tuple[int, ...] = ()  # that of one call
    has_rank: bool = False  # without it, an empty shape may also be an unknown one

    @property
    def sizes(self) -> list[int | None] | None:
        """The shape as TensorFlow spells it."""
        return None if self.shape is None else [None if size < 0 else size for size in self.shape]


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list[Tensor | None]  # None for an omitted operand
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    index: int = -1  # in its subgraph of the file
    is_custom: bool = False

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def bodies(self) -> list[Graph]:
        return [option for option in self.options.values() if isinstance(option, Graph)]

    @property
    def is_flex(self) -> bool:
        """Whether it is an operation of TensorFlow's."""
        return self.is_custom and self.kind.startswith("Flex")

    def __str__(self) -> str:
        place = f"at '{self.outputs[0].name}'" if self.outputs and self.outputs[0].name else f"operator {self.index}"
        return f"{self.kind} ({place})"


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]

    def all_operators(self) -> Iterator[Operator]:
        """Those of loops and branches too."""
        for operator in self.operators:
            yield operator
            for body in operator.bodies:
                yield from body.all_operators()

    def all_tensors(self) -> list[Tensor]:
        used = (x for operator in self.all_operators() for x in (*operator.operands, *operator.outputs))
        return list(dict.fromkeys([*self.inputs, *self.outputs, *used]))

    def prune(self) -> None:
        """Drop the operators that no output needs."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if needed.intersection(operator.outputs):
                needed.update(operator.operands)
                kept.append(operator)
                for body in operator.bodies:
                    body.prune()
        self.operators = kept[::-1]
