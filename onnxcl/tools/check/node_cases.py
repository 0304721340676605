"""A model cut into steps of one node, which either runtime can run on values of our choosing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import Model

_RESULT = "onnxcl result "  # before a step's outputs, which other steps take as inputs under their own names
_OLDEST_IR = 4  # in which an initializer need not be an input


class NodeCase(NamedTuple):
    number: int  # of its node
    nodes: list[int]  # that, after those that compute its constants and the values that cannot be handed over
    inputs: list[str]
    outputs: list[str]

    @property
    def results(self) -> list[str]:
        """What `as_model` calls its outputs."""
        return [_RESULT + name for name in self.outputs]


def node_cases(model: Model, outputs: Sequence[str], given: Iterable[str]) -> list[NodeCase]:
    """The steps that compute `outputs` from the values named in `given`, in order."""
    have = set(given)
    order, varying, cases = model.needed(outputs, have), set(have), []
    used = {*outputs, *(name for number in order for name in model.reads[number])}
    for number in order:
        node = model.nodes[number]
        names = [name for name in node.output if name in used]
        if is_varying := is_random(node) or not varying.isdisjoint(model.reads[number]):
            varying.update(names)
        if set(names) & set(outputs) or (is_varying and all(_can_be_handed_over(model, name) for name in names)):
            nodes = model.needed(names, have)
            inputs = {name for n in nodes for name in model.reads[n] if name in have}
            cases.append(NodeCase(number, nodes, sorted(inputs), names))
            have.update(names)
    return cases


def is_random(node: onnx.NodeProto) -> bool:
    return bool(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")))


def as_model(model: Model, cases: Sequence[NodeCase], values: Mapping[str, Any]) -> onnx.ModelProto:
    """The steps side by side: each reads `values`, and none reads another's result."""
    proto = onnx.ModelProto(ir_version=max(model.proto.ir_version, _OLDEST_IR), opset_import=model.proto.opset_import)
    graph, inputs = proto.graph, sorted({name for case in cases for name in case.inputs})
    graph.name = "steps"
    for name in inputs:
        if isinstance(value := values[name], np.ndarray):
            code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, value.shape))
        else:
            graph.input.add(name=name, type=model.type_of(name))
    reads = {name for case in cases for number in case.nodes for name in model.reads[number]}
    graph.initializer.extend(model.initializers[name] for name in sorted(reads & model.initializers.keys() - {*inputs}))
    graph.node.extend(model.nodes[number] for number in dict.fromkeys(n for case in cases for n in case.nodes[:-1]))
    for case in cases:
        graph.node.append(model.nodes[case.number])
        graph.node[-1].output[:] = [name and _RESULT + name for name in model.nodes[case.number].output]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in case.results)
    return proto


def cut_short(model: Model, outputs: Iterable[str]) -> onnx.ModelProto:
    """A copy that gives these values in place of its outputs."""
    proto = deepcopy(model.proto)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return proto


def sample_of(model: Model, name: str) -> Data | None:
    """An empty array of a value's type, if it is known to be a tensor."""
    code = model.type_of(name).tensor_type.elem_type
    return np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(code)) if code else None


def _can_be_handed_over(model: Model, name: str) -> bool:
    """onnxruntime's Python interface has only NumPy's own types, and a sequence's type is often unknown."""
    if (sample := sample_of(model, name)) is None:
        return model.type_of(name).WhichOneof("value") in (None, "tensor_type")
    return sample.dtype.isbuiltin != 2
