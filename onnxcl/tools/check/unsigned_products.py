"""Rewriting integer products to unsigned bytes, with which onnxruntime computes them exactly.

On an x86 CPU without VNNI it adds pairs of products with signed bytes in 16 bits, which saturate. It does not with
unsigned bytes, and adding 128 to both a tensor and its zero point changes no product.
"""

from copy import deepcopy

import numpy as np
import onnx
from onnx import TensorProto

from onnxcl.importer.editing import NodeBuilder
from onnxcl.importer.protos import graphs_in, nodes_in, outline

# The place of each factor among a node's inputs, and that of its zero point.
_FACTORS = {
    "MatMulInteger": {0: 2, 1: 3},
    "ConvInteger": {0: 2, 1: 3},
    "QLinearMatMul": {0: 2, 3: 5},
    "QLinearConv": {0: 2, 3: 5},
}
_RESULT_ZERO = 7  # the place of the zero point of a QLinear node's result


def with_unsigned_products(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy if it has such products."""
    if not any(node.op_type in _FACTORS for node in nodes_in(model)):
        return model
    signed, copy = _signed_values(model), deepcopy(model)
    for graph, _ in reversed(list(graphs_in(copy))):  # a graph before the node that holds it is copied
        nodes = [new for node in graph.node for new in _unsigned(node, signed)]
        del graph.node[:]
        graph.node.extend(nodes)
    return copy


def _signed_values(model: onnx.ModelProto) -> set[str]:
    names = set()
    for graph, _ in graphs_in(onnx.shape_inference.infer_shapes(outline(model)[0])):
        if isinstance(graph, onnx.GraphProto):
            values = (*graph.input, *graph.value_info, *graph.output)
            names |= {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.INT8}
            names |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    return names


def _unsigned(node: onnx.NodeProto, signed: set[str]) -> list[onnx.NodeProto]:
    if node.domain or node.op_type not in _FACTORS:
        return [node]
    result = node.output[0]
    before, after = NodeBuilder(f"onnxcl before {result}"), NodeBuilder(f"onnxcl after {result}")
    places = [place for pair in _FACTORS[node.op_type].items() if _reads_any(node, pair, signed) for place in pair]
    if _reads_any(node, (_RESULT_ZERO,), signed):
        places.append(_RESULT_ZERO)
        node.output[0] = after.name()
        after.add("Cast", _shifted(after, node.output[0], -128), to=TensorProto.INT8, result=result)
    node.input.extend([""] * (max(places, default=0) + 1 - len(node.input)))
    for place in places:
        if node.input[place]:
            node.input[place] = before.add("Cast", _shifted(before, node.input[place], 128), to=TensorProto.UINT8)
        else:
            node.input[place] = before.constant(np.uint8(128))
    return [*before.nodes, node, *after.nodes]


def _reads_any(node: onnx.NodeProto, places: tuple[int, ...], names: set[str]) -> bool:
    return any(place < len(node.input) and node.input[place] in names for place in places)


def _shifted(builder: NodeBuilder, source: str, amount: int) -> str:
    return builder.add("Add", builder.add("Cast", source, to=TensorProto.INT32), builder.constant(np.int32(amount)))
