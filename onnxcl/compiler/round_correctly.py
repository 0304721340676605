"""Round quotients and roots correctly wherever their last bit can decide a result, as in `floor(6 / 3)`.

OpenCL lets a device be a few bits off. Elsewhere that is as harmless as any other rounding.
"""

from onnxcl.graph.contractions import MatrixVector, PanelProduct
from onnxcl.graph.dtypes import FLOAT32, is_float, widened
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Conv, Correlate, Map, MatMul, Primitive
from onnxcl.graph.recurrence import Carried, Next
from onnxcl.graph.tensor import Tensor
from onnxcl.plan.target import Target

_EXACT: dict[Primitive, Map] = {Map("div"): Map("exact_div"), Map("sqrt"): Map("exact_sqrt")}
_PRODUCTS = MatMul | Conv | Correlate | PanelProduct | MatrixVector
_STEPS = (Map("floor"), Map("ceil"), Map("round"), Map("rem"))


def round_correctly(graph: Graph, target: Target) -> Graph:
    if target.divides_exactly:
        return graph
    inexact = {x for x in _decisive(graph, target) if x.op in _EXACT and widened(x.dtype) == FLOAT32}
    if not inexact:
        return graph
    return graph.rewrite(lambda node, inputs: Tensor.make(_EXACT[node.op], *inputs) if node in inexact else None)


def _decisive(graph: Graph, target: Target) -> set[Tensor]:
    """The floats that lead to a step or to another kind of value, such as a comparison's, without a product between.

    A later stage or the caller may floor an output. That is guarded against on the devices that are known to need it.
    """
    pending = [x for node in graph.nodes if node.op in _STEPS or not is_float(node.dtype) for x in node.inputs]
    pending += [] if target.rounds_correctly else graph.outputs.values()
    ends = {(x.op.loop, x.op.number): x for x in graph.nodes if isinstance(x.op, Next)}
    found: set[Tensor] = set()
    while pending:
        node = pending.pop()
        if node not in found and is_float(node.dtype) and not isinstance(node.op, _PRODUCTS):
            found.add(node)
            pending += node.inputs
            if isinstance(node.op, Carried):
                pending.append(ends[node.op.loop, node.op.number])
    return found
