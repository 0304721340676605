"""An ONNX graph, for fixed input shapes, as a list of PyTorch calls that can be rewritten."""

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import onnx
import torch
from torch import Tensor

from onnxcl.bench.contestant import Unavailable
from onnxcl.bench.peers.torch.operators import FUSED, OPERATORS, STATIC_INPUTS
from onnxcl.bench.workload import Workload
from onnxcl.graph.graph import in_order

FUNCTIONS = OPERATORS | FUSED
_OLDEST_OPSET = 13  # before which Softmax flattens its input


@dataclass(frozen=True)
class Call:
    """A call of one of FUNCTIONS, on values that it names."""

    op: str
    inputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def with_attributes(self, **attributes: Any) -> Self:
        return replace(self, attributes={**self.attributes, **attributes})


@dataclass
class Program:
    outputs: list[str]
    calls: dict[str, Call] = field(default_factory=dict)  # by the name of the result
    constants: dict[str, Tensor] = field(default_factory=dict)
    specs: dict[str, Tensor] = field(default_factory=dict)  # every value's shape and type, as a tensor without data

    def copy(self) -> "Program":
        return Program(list(self.outputs), dict(self.calls), dict(self.constants), dict(self.specs))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.specs[name].shape)

    def made_by(self, name: str, *ops: str) -> Call | None:
        call = self.calls.get(name)
        return call if call and call.op in ops else None

    def constant(self, value: Tensor, name: str = "") -> str:
        name = name or self._fresh_name()
        self.constants[name], self.specs[name] = value, value.to("meta")
        return name

    def add(self, call: Call, name: str = "") -> str:
        """Append a call, or its result if all that it reads is constant."""
        function, name = FUNCTIONS[call.op], name or self._fresh_name()
        if all(x in self.constants for x in call.inputs):
            return self.constant(function(*(self.constants[x] for x in call.inputs), **call.attributes), name)
        self.specs[name] = function(*(self.specs[x] for x in call.inputs), **call.attributes)
        self.calls[name] = call
        return name

    def sort_and_prune(self) -> None:
        """Put the calls in order, and drop whatever no output needs."""
        needed = in_order(self.outputs, lambda name: self.calls[name].inputs if name in self.calls else ())
        self.calls = {name: self.calls[name] for name in needed if name in self.calls}
        self.constants = {name: self.constants[name] for name in needed if name in self.constants}

    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for call in self.calls.values() for name in call.inputs)])

    def _fresh_name(self) -> str:
        return f"\0{len(self.specs)}"  # no exporter's names look like this


def translate(workload: Workload) -> Program:
    """A call for each node, except that arithmetic on shapes and weights is done now."""
    model, graph = workload.model, workload.model.graph
    known = {*OPERATORS, "Constant", "Identity", "Shape"}
    standard = ("", "ai.onnx")
    if lacking := {node.op_type for node in graph.node if node.op_type not in known or node.domain not in standard}:
        raise Unavailable(f"the translation to PyTorch lacks {', '.join(sorted(lacking))}")
    if any(opset.domain in standard and opset.version < _OLDEST_OPSET for opset in model.opset_import):
        raise Unavailable(f"the translation to PyTorch needs opset {_OLDEST_OPSET} or later")
    program = Program([value.name for value in graph.output])
    program.specs |= {name: as_tensor(x).to("meta") for name, x in workload.feed.items()}
    for tensor in graph.initializer:
        program.constant(as_tensor(onnx.numpy_helper.to_array(tensor)), tensor.name)
    for node in graph.node:
        _add_node(program, node)
    program.sort_and_prune()
    return program


def as_tensor(array: Any) -> Tensor:
    try:
        return torch.from_numpy(np.array(array))
    except TypeError:
        raise Unavailable(f"the translation to PyTorch lacks tensors of {array.dtype}") from None


def _add_node(program: Program, node: onnx.NodeProto) -> None:
    values = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    attributes: dict[str, Any] = {key: x.decode() if isinstance(x, bytes) else x for key, x in values.items()}
    lacking = Unavailable(f"the translation to PyTorch lacks the form of {node.op_type} in node {node.name!r}")
    result, inputs = node.output[0], list(node.input)
    if any(node.output[1:]) or (node.op_type == "Constant" and "value" not in attributes):
        raise lacking
    if node.op_type == "Constant":
        program.constant(as_tensor(onnx.numpy_helper.to_array(attributes["value"])), result)
    elif node.op_type == "Shape":
        sizes = program.shape(inputs[0])[attributes.get("start") : attributes.get("end")]
        program.constant(torch.tensor(sizes, dtype=torch.int64), result)
    elif node.op_type == "Identity":
        program.add(Call("Reshape", (inputs[0],), {"shape": program.shape(inputs[0])}), result)
    else:
        if keywords := STATIC_INPUTS.get(node.op_type):
            static = {key: name for key, name in zip(keywords, inputs[1:], strict=False) if name}
            if any(name not in program.constants for name in static.values()):
                raise lacking
            attributes |= {key: program.constants[name].tolist() for key, name in static.items()}
            del inputs[1 : 1 + len(keywords)]
        call = Call(node.op_type, tuple(filter(None, inputs)), attributes)
        try:
            inspect.signature(OPERATORS[call.op]).bind(*call.inputs, **attributes)
        except TypeError:
            raise lacking from None
        program.add(call, result)
