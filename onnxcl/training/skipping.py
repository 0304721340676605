"""Steps that change nothing after all. The device decides that itself, since the host does not wait for a step."""

from collections.abc import Collection, Iterator
from functools import reduce
from operator import and_

from onnxcl.compiler.trust_indices import is_safe
from onnxcl.graph.dtypes import INT64, is_float
from onnxcl.graph.graph import Graph, ancestors
from onnxcl.graph.node import building, coming_from
from onnxcl.graph.primitives import ENTROPY, Gather, Input, Map
from onnxcl.graph.recurrence import loops_of
from onnxcl.graph.tensor import Tensor, iota, where
from onnxcl.training import step


def only_if(is_taken: Tensor, graph: Graph, variables: Collection[str]) -> Graph:
    """Otherwise these variables keep their values."""
    updates = {name: graph.outputs[step.next_name(name)] for name in variables}
    # A weight follows from the slots that were chosen, so that its whole update is still one kernel.
    before_choice = set(ancestors([is_taken, *(x for name, x in graph.outputs.items() if name == step.LOSS)]))
    names = {x: name for name, x in updates.items() if isinstance(x.op, Map) and x not in before_choice}

    def chosen(name: str, x: Tensor) -> Tensor:
        return where(is_taken, x, Tensor.make(Input(name, *x.spec)))

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor:
        x = node if node in before_choice else Tensor.make(node.op, *inputs)
        return chosen(names[node], x) if node in names else x

    outputs = graph.rewrite(rule).outputs
    for name, x in updates.items():
        if names.get(x) != name:
            outputs[step.next_name(name)] = chosen(name, outputs[step.next_name(name)])
    return Graph(outputs).rewrite(lambda node, inputs: None)  # which merges the nodes of the scopes


def skipping_bad_batches(graph: Graph, variables: Collection[str]) -> Graph:
    """A label or another index of the batch that is out of range is reported, and is not learnt from."""
    updated = [step.variable_name(name) for name in graph.outputs if step.is_next(name)]
    with building():
        if not (checks := list(_checks(graph, variables)) if updated else []):
            return graph
        is_taken = reduce(and_, checks)
    return only_if(is_taken, graph, updated)


def _checks(graph: Graph, variables: Collection[str]) -> Iterator[Tensor]:
    """Whether the indices are in range, for each gather whose indices follow from the batch without any weight."""
    fed = {x for name, x in graph.inputs.items() if name not in variables and name != ENTROPY}
    others = {x for name, x in graph.inputs.items() if name in variables and is_float(x.dtype)}
    others.update(loops_of(graph.nodes))
    for node in graph.nodes:
        for found in (fed, others):
            if not found.isdisjoint(node.inputs):
                found.add(node)
        if not isinstance(node.op, Gather) or is_safe(node):
            continue
        for index, size in zip(node.inputs[1:], node.inputs[0].shape[node.op.axis :], strict=False):
            if index in fed and index not in others:
                with coming_from(node.origin):
                    is_outside = ((index.cast(INT64) < -size) | (index.cast(INT64) >= size)).cast(INT64)
                    count = is_outside.sum().minimum(1)
                    # A gather reports only the indices that are read, and no step may be skipped in silence.
                    check = (count + iota(1).gather(0, count)).equal(0)
                yield check
