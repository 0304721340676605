"""Pool a wide window one axis at a time, which reads the sum of its sides instead of their product."""

from onnxcl.graph.dims import hint
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Reduce
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Window

_GAIN = 2  # times fewer reads, which pay for storing the result in between


def separate_pools(graph: Graph) -> Graph:
    return graph.rewrite(lambda node, inputs: _separated(node.op, inputs[0]) if isinstance(node.op, Reduce) else None)


def _separated(op: Reduce, x: Tensor) -> Tensor | None:
    if not (isinstance(outer := x.op, Window) and isinstance(inner := x.inputs[0].op, Window)):
        return None
    first, second = inner.axis + 1, outer.axis + 1  # the axes of their taps
    if first >= outer.axis or not {first, second} <= set(op.axes):
        return None
    if _GAIN * (hint(inner.size) * outer.stride + hint(outer.size)) > hint(inner.size) * hint(outer.size):
        return None
    lines = Tensor.make(outer, x.inputs[0].reduce(op.function, (first,), keepdims=True))
    return lines.reduce(op.function, (axis for axis in op.axes if axis != first), keepdims=True)
