"""A model cut into test cases of one node each, which either runtime can run on values of our choosing."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxcl.data.tensor_files import is_outside_numpy
from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import Model
from onnxcl.importer.operator_sets import RANDOM

_RESULT = "onnxcl result "  # before a case's outputs, which other cases take as inputs under their own names
_OLDEST_IR = 4  # in which an initializer need not be an input


class NodeCase(NamedTuple):
    number: int  # of the node under test
    helpers: list[int]  # the nodes that compute its constants, and those of its inputs that cannot be fed
    inputs: list[str]
    outputs: list[str]

    @property
    def results(self) -> list[str]:
        """What `as_model` calls its outputs."""
        return [_RESULT + name for name in self.outputs]


def node_cases(model: Model, outputs: Sequence[str], given: Iterable[str]) -> list[NodeCase]:
    """The cases that compute `outputs` from the values named in `given`, in order."""
    available = set(given)
    varying = set(available)  # the values that are no constants
    order = model.needed(outputs, available)
    used = {*outputs, *(name for number in order for name in model.reads[number])}
    cases = []
    for number in order:
        node = model.nodes[number]
        names = [name for name in node.output if name in used]
        is_varying = is_random(node) or not varying.isdisjoint(model.reads[number])
        if is_varying:
            varying.update(names)
        if set(names) & set(outputs) or (is_varying and all(_can_be_fed(model, name) for name in names)):
            nodes = model.needed(names, available)
            inputs = {name for n in nodes for name in model.reads[n] if name in available}
            cases.append(NodeCase(number, nodes[:-1], sorted(inputs), names))
            available.update(names)
    return cases


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in RANDOM


def as_model(model: Model, cases: Sequence[NodeCase], values: Mapping[str, Any]) -> onnx.ModelProto:
    """A model of the cases side by side: each reads `values`, and none reads another's result."""
    proto = onnx.ModelProto(ir_version=max(model.proto.ir_version, _OLDEST_IR), opset_import=model.proto.opset_import)
    graph, inputs = proto.graph, sorted({name for case in cases for name in case.inputs})
    graph.name = "steps"
    for name in inputs:
        if isinstance(value := values[name], np.ndarray):
            code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, value.shape))
        else:
            graph.input.add(name=name, type=model.type_of(name))
    reads = {name for case in cases for number in (*case.helpers, case.number) for name in model.reads[number]}
    graph.initializer.extend(model.tensor(name) for name in sorted(reads & model.initializers.keys() - {*inputs}))
    graph.node.extend(model.nodes[number] for number in dict.fromkeys(n for case in cases for n in case.helpers))
    for case in cases:
        graph.node.append(model.nodes[case.number])
        graph.node[-1].output[:] = [_RESULT + name if name else "" for name in model.nodes[case.number].output]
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


def _can_be_fed(model: Model, name: str) -> bool:
    """onnxruntime's Python interface has only NumPy's own types, and a sequence's type is often unknown."""
    if (sample := sample_of(model, name)) is None:
        return model.type_of(name).WhichOneof("value") in (None, "tensor_type")
    return not is_outside_numpy(sample.dtype)
