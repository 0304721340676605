"""Which values of an ONNX model come from its data, and which from its stored tensors alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import onnx
from onnx import numpy_helper

from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import constant_value, nested, remove
from onnxcl.importer.model import Model
from onnxcl.importer.operator_sets import RANDOM
from onnxcl.importer.protos import graphs_of

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
VIEWS = ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile")
_READ_ONLY_SHAPES = ("Shape", "Size", "EyeLike", "RandomUniformLike", "RandomNormalLike")


class Dataflow:
    """Covers the nodes that the outputs need, those of subgraphs included."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.model = model = Model(proto, is_ours=True)
        needed = [model.nodes[n] for n in model.needed(value.name for value in model.outputs)]
        self.nodes = list(nested(needed))
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.readers = defaultdict[str, list[onnx.NodeProto]](list)
        self.varying = {value.name for value in model.inputs}  # computed from the data, or from a random draw
        self.floats = [name for name, x in model.initializers.items() if x.data_type in FLOATS and all(x.dims)]
        # For each value that does not vary, the float initializers that it is computed from.
        self.sources = defaultdict[str, set[str]](set, {name: {name} for name in self.floats})
        self._follow(needed)

    def _follow(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            for body in graphs_of(node.attribute):
                fixed = {inner: outer for inner, outer in _invariants(node, body) if outer not in self.varying}
                self.sources.update({inner: self.sources[outer] for inner, outer in fixed.items()})
                self.varying.update(value.name for value in body.input if value.name not in fixed)
                self._follow(body.node)
            for name in node.input:
                self.readers[name].append(node)
            if node.op_type in RANDOM or graphs_of(node.attribute) or self.varying.intersection(operands(node)):
                self.varying.update(node.output)
            else:
                self.sources.update(dict.fromkeys(node.output, self.sources_of(operands(node))))

    def sources_of(self, values: Iterable[str]) -> set[str]:
        return {name for value in values for name in self.sources[value]}

    def downstream(self, values: Iterable[str]) -> set[str]:
        """These values, and all that are computed from them."""
        reached = set(values)
        for node in self.nodes:
            returned = [value.name for body in graphs_of(node.attribute) for value in body.output]
            if reached.intersection([*operands(node), *returned]):
                reached.update(filter(None, node.output))
        return reached

    def unviewed(self, value: str) -> str:
        """What `value` is a copy, a cast or a rearrangement of."""
        while value in self.producers and self.producers[value].op_type in VIEWS:
            value = self.producers[value].input[0]
        return value

    def stored(self, value: str) -> Data | None:
        """The values of an initializer or a Constant node."""
        if value in self.model.initializers:
            return self.model.initializer(value)
        tensor = constant_value(self.producers[value]) if value in self.producers else None
        return None if tensor is None else numpy_helper.to_array(tensor)


def operands(node: onnx.NodeProto) -> Sequence[str]:
    """The inputs whose values reach the result. The others only give it a size or a type."""
    if node.op_type in _READ_ONLY_SHAPES:
        return []
    inputs = node.input[:1] if node.op_type in (*VIEWS, "Slice", "Split") else node.input
    return [name for name in inputs if name]


def _invariants(node: onnx.NodeProto, body: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    """The inner and outer names of what a loop carries through its iterations unchanged, as tf2onnx's weights are."""
    copies = {x.output[0]: x.input[0] for x in body.node if x.op_type == "Identity"}
    if node.op_type == "Loop":
        for outer, inner, after in zip(node.input[2:], body.input[2:], body.output[1:], strict=False):
            if copies.get(after.name, after.name) == inner.name:
                yield inner.name, outer


def prune(proto: onnx.ModelProto) -> None:
    """Remove the nodes and the initializers that no output needs."""
    graph, flow = proto.graph, Dataflow(proto)
    used = {*flow.readers, *flow.producers, *(value.name for value in graph.output)}
    used.update(x.name for node in flow.nodes for body in graphs_of(node.attribute) for x in body.output)
    unused = flow.model.initializers.keys() - used
    remove(graph.node, lambda node: flow.producers.keys().isdisjoint(node.output))
    remove(graph.initializer, lambda tensor: tensor.name in unused)
    remove(graph.input, lambda value: value.name in unused)
    remove(graph.value_info, lambda value: value.name not in used)
