"""How far two correct runs of a model may differ."""

from dataclasses import dataclass

import onnx
from onnx import TensorProto

from onnxcl.importer.protos import graphs_in


@dataclass(frozen=True)
class Tolerance:
    value: float  # the largest error over the largest value
    reason: str
    is_quantised: bool = False  # then narrow integers are rounded results too, and not exact ones


_FULL = Tolerance(1e-4, "the model computes in 32 bits or more")
_QUANTISED = Tolerance(5e-2, "the model is quantised, so a last bit can move a value by a whole step", True)
_NARROW: dict[int, Tolerance] = {
    TensorProto.FLOAT16: Tolerance(1e-2, "the model computes in float16, which runtimes round in different places"),
    TensorProto.BFLOAT16: Tolerance(5e-2, "the model computes in bfloat16, which runtimes round in different places"),
}
_PRECISIONS = {
    "tf32": Tolerance(1e-2, "precision tf32 rounds the factors of products to 11 bits"),
    "fp16": Tolerance(1e-2, "precision fp16 rounds values to 11 bits"),
    "bf16": Tolerance(5e-2, "precision bf16 rounds values to 8 bits"),
}
_QUANTISING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")


def choose_tolerance(model: onnx.ModelProto, precision: str) -> Tolerance:
    """The loosest tolerance that the model's arithmetic calls for. Narrow weights that are only widened are exact."""
    graphs = [graph for graph, _ in graphs_in(model)]
    nodes = [node for graph in graphs for node in graph.node]
    type_of = {tensor.name: tensor.data_type for graph in graphs for tensor in getattr(graph, "initializer", ())}
    for node in nodes:  # a Constant holds a weight too
        type_of |= {name: a.t.data_type for name in node.output[:1] for a in node.attribute if a.HasField("t")}
    if any(node.op_type.startswith(_QUANTISING) and type_of.keys().isdisjoint(node.input[:1]) for node in nodes):
        return _QUANTISED  # it quantises something other than a weight
    type_of |= {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    types = {type_of.get(name) for node in nodes if node.op_type != "Cast" for name in node.input}
    types |= {a.i for node in nodes for a in node.attribute if a.name in ("to", "dtype")}
    candidates = [*(t for code, t in _NARROW.items() if code in types), _PRECISIONS.get(precision, _FULL)]
    return max(candidates, key=lambda tolerance: tolerance.value)
