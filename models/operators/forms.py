"""What the table's rows are written with: seeded inputs, and the model of a node or of a few."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcl.graph.dtypes import Data

_OPSET = 21


@dataclass(frozen=True)
class Drawn:
    """An input that is drawn only once it is needed."""

    draw: Callable[[np.random.Generator], Data]
    is_fed: bool = True

    def then(self, change: Callable[[Data], Data]) -> "Drawn":
        return replace(self, draw=lambda rng: change(self.draw(rng)))


def normal(*shape: int) -> Drawn:
    return Drawn(lambda rng: rng.standard_normal(shape, np.float32))


def uniform(*shape: int, low: float = 0.05, high: float = 0.95) -> Drawn:
    return Drawn(lambda rng: low + (high - low) * rng.random(shape, np.float32))


def integers(below: int, *shape: int, dtype: Any = np.int64, low: int = 0) -> Drawn:
    return Drawn(lambda rng: rng.integers(low, below, shape, dtype))


def flags(*shape: int, share: float = 0.5) -> Drawn:
    return Drawn(lambda rng: rng.random(shape) < share)


def shuffled(*shape: int) -> Drawn:
    """Each index of such a tensor once."""
    return Drawn(lambda rng: rng.permutation(math.prod(shape)).reshape(shape))


def distinct(*shape: int) -> Drawn:
    """Floats from 0 to 1 without ties, which runtimes may break differently."""
    return shuffled(*shape).then(lambda x: (x / x.size).astype(np.float32))


def fed(value: Any) -> Drawn:
    return Drawn(lambda _: _array(value))


def fixed(values: Drawn) -> Drawn:
    """As a constant of the model."""
    return replace(values, is_fed=False)


def weights(*shape: int) -> Drawn:
    return fixed(normal(*shape).then(lambda x: x * 0.05))


@dataclass(frozen=True)
class Form:
    inputs: Mapping[str, Any]  # each is Drawn, a constant, or None if it is left out
    outputs: tuple[str, ...] = ("y",)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = _OPSET
    text: str = ""  # nodes in ONNX's own syntax, in place of the one node

    def values(self, *, fed: bool) -> dict[str, Data]:
        """The inputs that are fed, or else the constants."""
        return {
            name: x.draw(np.random.default_rng(place)) if isinstance(x, Drawn) else _array(x)
            for place, (name, x) in enumerate(self.inputs.items())
            if x is not None and fed == (isinstance(x, Drawn) and x.is_fed)
        }

    def model(self, operator: str) -> onnx.ModelProto:
        domain, _, op_type = operator.rpartition(".")
        if self.text:
            nodes = list(onnx.parser.parse_graph(f"nodes () => () {{ {self.text} }}").node)
        else:
            names = ["" if x is None else name for name, x in self.inputs.items()]
            nodes = [helper.make_node(op_type, names, self.outputs, domain=domain, **self.attributes)]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.values(fed=True).items()
        ]
        constants = [numpy_helper.from_array(x, name) for name, x in self.values(fed=False).items()]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        opsets = [helper.make_opsetid("", self.opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
        body = helper.make_graph(nodes, op_type, inputs, outputs, constants)
        return helper.make_model(body, opset_imports=opsets, ir_version=10)


Row = Callable[[int], Form]  # from a scale, to which the work is in proportion


def node(*inputs: Any, outputs: int = 1, opset: int = _OPSET, **attributes: Any) -> Form:
    """An attribute that is itself called `opset` takes an underscore after it."""
    named = {f"x{place}": x for place, x in enumerate(inputs)}
    attributes = {name.removesuffix("_"): value for name, value in attributes.items()}
    return Form(named, tuple(f"y{place}" for place in range(outputs)), attributes, opset)


def nodes(text: str, **inputs: Any) -> Form:
    """Their result is `y`."""
    return Form(inputs, text=text)


def each(names: str, row: Row) -> dict[str, Row]:
    return dict.fromkeys(names.split(), row)


def variants(operator: str, words: str, row: Callable[[int, str], Form]) -> dict[str, Row]:
    """A form for each word, which `row` gets after the scale."""

    def row_for(word: str) -> Row:
        return lambda scale: row(scale, word)

    return {f"{operator}-{word}": row_for(word) for word in words.split()}


def _array(value: Any) -> Data:
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array
