"""A step's graph, cut in two: what workers compute for their shards of the batch, and what needs the whole batch.

Both parts are the graph that one process would run, so they have its sizes, its random numbers and its reductions. The
tensors on the cut go to the driver, and their cotangents come back. Only a local batch norm is changed: within a
shard, the shard's statistics stand for the batch's.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from onnxcl.gradients import gradients, with_histories
from onnxcl.gradients.sweep import active_nodes
from onnxcl.graph.algorithms import loop_number
from onnxcl.graph.dims import Dim, Shape, product
from onnxcl.graph.graph import Graph, in_order
from onnxcl.graph.node import building
from onnxcl.graph.primitives import Input, replaced
from onnxcl.graph.recurrence import InLoop
from onnxcl.graph.sharding import Layout, Sharding
from onnxcl.graph.shards import Piece, needs, rebuilt, repeats
from onnxcl.graph.tensor import Tensor, full
from onnxcl.training import step


class Partition:
    """A tensor on the cut is a sum, whose parts the host adds, or else has its rows along the second of three axes."""

    def __init__(self, sharding: Sharding, graph: Graph, trained: Collection[str]) -> None:
        """`trained` are the weights that have gradients."""
        self.sharding, self._graph = sharding, graph
        self._target = step.TARGET if step.TARGET in graph.outputs else step.LOSS
        self._weights = {name: graph.inputs[name] for name in trained}
        reached = in_order(graph.outputs.values(), lambda x: () if self._is_on_cut(x) else x.inputs)
        self.cut = {f"\0cut\0{number}": x for number, x in enumerate(reached) if self._is_on_cut(x)}

    def inputs(self, cut: Iterable[str]) -> set[str]:
        """What these tensors of the cut are computed from."""
        nodes = in_order((self.cut[name] for name in cut), lambda x: x.inputs)
        return {x.op.name for x in nodes if isinstance(x.op, Input)}

    def is_sum(self, name: str) -> bool:
        return self.cut[name] in self.sharding.sums

    def cotangents(self) -> Graph:
        """For the driver: the loss's gradient for each tensor of the cut that the weights move, under its name."""
        graph, moving = self._after_cut(), active_nodes(self._weights.values(), self._graph.nodes)
        names = [name for name, x in self.cut.items() if x in moving]
        with building():
            found = gradients(graph.outputs[self._target], [graph.inputs[name] for name in names])
        return Graph({name: g for name, g in zip(names, found, strict=True) if g is not None})

    def finish(self, given: Collection[str], update: step.Update) -> Graph:
        """For the driver: the rest of the step, from the cut and from the workers' gradients of the weights `given`."""
        graph = self._after_cut()
        with building():
            outputs = dict(zip(graph.outputs, with_histories(list(graph.outputs.values())), strict=True))
            weights = {name: graph.inputs.get(name, x) for name, x in self._weights.items()}
            by_weight = {}
            for (name, x), own in zip(
                weights.items(), gradients(outputs[self._target], [*weights.values()]), strict=True
            ):
                parts = [] if own is None else [own]
                parts += [Tensor.make(Input(step.gradient_name(name), *x.spec))] if name in given else []
                by_weight[name] = sum(parts[1:], parts[0]) if parts else full(x.shape, 0, x.dtype)
            return Graph(outputs | update(weights, by_weight))

    def shard(self, first: Dim, count: Dim, wanted: Collection[str], weighed: Collection[str]) -> Graph:
        """For a worker: its part of each `wanted` tensor, and the weights' gradients from those that are `weighed`."""
        with building() as scope:
            built: dict[Piece, Tensor] = {}
            parts: dict[Tensor, Tensor] = {}
            loops = defaultdict[int, int](loop_number)  # the driver's numbers are not unique in this process
            roots = {name: (x, self.sharding.layouts.get(x)) for name, x in self.cut.items()}
            for node, layout in in_order((roots[name] for name in (*wanted, *weighed)), partial(needs, self.sharding)):
                scope.origin, inputs = node.origin, [built[piece] for piece in needs(self.sharding, (node, layout))]
                operands = self.sharding.operands(node, layout)
                if layout is not None and operands is None:
                    built[node, layout] = _rows_of(inputs[0], layout, first, count)
                elif isinstance(node.op, InLoop):
                    built[node, layout] = Tensor.make(replace(node.op, loop=loops[node.op.loop]), *inputs)
                else:
                    built[node, layout] = rebuilt(node, inputs, layout, next(iter(operands or ()), None), count)
                if node in self.sharding.sums and layout is None:
                    parts[node] = built[node, None]
                    built[node, None] = parts[node] * self.sharding.rows / count  # only batch norm reads it
            names = list(dict.fromkeys((*wanted, *weighed)))
            values = [
                parts.get(x) or built[x, at].reshape(_on_cut(x, at, count)) for x, at in (roots[n] for n in names)
            ]
            if not weighed:
                return Graph(dict(zip(names, values, strict=True)))
            outputs = dict(zip(names, with_histories(values), strict=True))
            terms = [(outputs[x] * Tensor.make(Input(step.gradient_name(x), *outputs[x].spec))).sum() for x in weighed]
            total = sum((term.cast(terms[0].dtype) for term in terms[1:]), terms[0])
            weights = {name: built[self._weights[name], None] for name in self.weights_behind(weighed)}
            by_weight = {
                step.gradient_name(name): g or full(x.shape, 0, x.dtype)
                for (name, x), g in zip(weights.items(), gradients(total, list(weights.values())), strict=True)
            }
        return Graph({name: outputs[name] for name in wanted} | by_weight)

    def weights_behind(self, cut: Iterable[str]) -> list[str]:
        inputs = self.inputs(cut)
        return [name for name in self._weights if name in inputs]

    def _is_on_cut(self, x: Tensor) -> bool:
        """The driver has the batch itself. And a loop is never cut: if the driver needs its insides, it runs it."""
        is_sharded = x in self.sharding.layouts or x in self.sharding.sums
        return is_sharded and x not in self.sharding.in_loops and not isinstance(x.op, Input)

    def _after_cut(self) -> Graph:
        names = {x: name for name, x in self.cut.items()}

        def rule(x: Tensor, inputs: list[Tensor]) -> Tensor | None:
            if x not in names:
                return None
            shape = _on_cut(x, self.sharding.layouts.get(x), self.sharding.rows)
            return Tensor.make(Input(names[x], shape, x.dtype)).reshape(x.shape)

        return self._graph.rewrite(rule)


def _on_cut(x: Tensor, layout: Layout | None, count: Dim) -> Shape:
    """The shape in which `count` rows of `x` travel."""
    if layout is None:
        return x.shape
    each = layout.run * product(x.shape[layout.axis + 1 :])
    return product(x.shape[: layout.axis]) * repeats(x, layout), count, each


def _rows_of(x: Tensor, layout: Layout, first: Dim, count: Dim) -> Tensor:
    axis, times = layout.axis, repeats(x, layout)
    rows = x.reshape(replaced(x.shape, axis, times, layout.rows, layout.run)).slice(axis + 1, first, count)
    return rows.reshape(replaced(x.shape, axis, times * count * layout.run))
