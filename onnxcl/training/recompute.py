"""Rematerialisation: the backward pass computes elementwise results again, so that the forward pass keeps fewer."""

from onnxcl.compiler.drop_marks import drop_marks
from onnxcl.graph.dims import hint
from onnxcl.graph.dtypes import is_float
from onnxcl.graph.graph import Graph, ancestors, in_order
from onnxcl.graph.halves import ROUNDINGS
from onnxcl.graph.primitives import Conv, Correlate, Map, MatMul
from onnxcl.graph.recurrence import loops_of
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Permute, Reshape
from onnxcl.training.step import LOSS

_LARGE = 2**18  # elements; a smaller tensor is not worth any work
_MOST_NODES = 12  # from the tensors that are kept to a result


def recomputed(graph: Graph) -> Graph:
    if LOSS not in graph.outputs or not any(map(_is_large, graph.nodes)):
        return graph
    graph = drop_marks(graph)
    forward, loops = set(ancestors([graph.outputs[LOSS]])), loops_of(graph.nodes)
    again = _choose(graph, forward, set(loops))

    def rule(node: Tensor, inputs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The node as the forward pass has it, and as the backward pass reads it."""
        early, late = [x for x, _ in inputs], [x for _, x in inputs]
        if (node in forward and node not in again) or _finds_extreme(node) or node in loops:
            x = Tensor.make(node.op, *early)
            return x, x
        if isinstance(node.op, Map) and _is_large(node):
            for place, x in enumerate(node.inputs):
                if x in forward and _is_computed(x) and late[place] is early[place]:
                    late[place] = late[place].map("recall")
        x = Tensor.make(node.op, *late)
        return Tensor.make(node.op, *early) if node in forward else x, x

    return graph.sweep(rule, lambda both: both[0])


def _choose(graph: Graph, forward: set[Tensor], in_loops: set[Tensor]) -> set[Tensor]:
    """The nodes of the forward pass to compute again."""
    backward = [x for x in graph.nodes if x not in forward and x not in in_loops and not _finds_extreme(x)]
    wanted = {y for x in backward for y in x.inputs if y in forward and _is_large(y)}
    # Products read from memory, so their operands are kept anyway.
    kept = {y.base for x in backward if isinstance(x.op, MatMul | Conv | Correlate) for y in x.inputs}
    again: set[Tensor] = set()

    def sources(x: Tensor) -> list[Tensor]:
        """The large inputs from which to compute `x`, or none if it is better kept itself."""
        is_simple = isinstance(x.op, Map | Reshape | Permute) and x.op not in ROUNDINGS and is_float(x.dtype)
        if not is_simple or x.base in kept:
            return []
        large = [y for y in x.inputs if hint(y.size) == hint(x.size)]
        are_at_hand = all(y.base in kept or y in again or not _is_computed(y) for y in large)
        return large if len(set(large)) == 1 or are_at_hand else []

    # A node's source is as large, but may be narrower, and may serve others too.
    for node in (x for x in graph.nodes if x in wanted):
        chain = in_order([node], sources)
        steps = {x for x in chain if sources(x)} if len(chain) <= _MOST_NODES else set()
        again |= steps
        kept |= {x.base for x in chain if x not in again} if steps else {node.base}
    return again


def _is_large(x: Tensor) -> bool:
    return hint(x.size) >= _LARGE


def _is_computed(x: Tensor) -> bool:
    return is_float(x.dtype) and bool(x.base.inputs)


def _finds_extreme(x: Tensor) -> bool:
    """Such a comparison stays beside its reduction, whose result a matrix unit may have had stored rounded."""
    return x.op == Map("equal") and all(y.value is None for y in x.inputs)
