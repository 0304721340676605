"""A graph: named outputs, and the nodes that they need, in an order that can be executed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from onnxcl.graph import dims
from onnxcl.graph.dtypes import Data
from onnxcl.graph.node import apply, building
from onnxcl.graph.primitives import ENTROPY, Constant, Input, Primitive
from onnxcl.graph.recurrence import Carried, Iteration, Next, Outcome, Start, loops_of
from onnxcl.graph.tensor import Tensor

T = TypeVar("T")


class Graph:
    def __init__(self, outputs: Mapping[str, Tensor]) -> None:
        self.outputs = dict(outputs)
        self.nodes = ancestors(self.outputs.values())
        self.inputs = {node.op.name: node for node in self.nodes if isinstance(node.op, Input)}

    def uses(self) -> Counter[Tensor]:
        """How often each node is read, by another node or by the caller."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *self.outputs.values()])

    def sweep(self, rule: Callable[[Tensor, list[T]], T], finish: Callable[[T], Tensor]) -> Graph:
        """A new graph. `rule` gets each node in order, with what it returned for the node's inputs."""
        results: dict[Tensor, T] = {}
        with building() as scope:
            # What a pass leaves alone need not be checked and folded again.
            scope.nodes = {(node.op, node.inputs): node for node in self.nodes if node.inputs}
            for node in self.nodes:
                scope.origin = node.origin
                results[node] = rule(node, [results[x] for x in node.inputs])
            outputs = {}
            for name, node in self.outputs.items():
                scope.origin = node.origin
                outputs[name] = finish(results[node])
        return Graph(outputs)

    def rewrite(self, rule: Callable[[Tensor, list[Tensor]], Tensor | None]) -> Graph:
        """A sweep in which `rule` returns a node's replacement, or None to keep it."""
        return self.sweep(lambda node, inputs: rule(node, inputs) or Tensor.make(node.op, *inputs), lambda x: x)

    def evaluate(self, feed: Mapping[str, Data], sizes: Mapping[str, int] | None = None) -> dict[str, Data]:
        """Run the NumPy rules: the reference that passes and kernels are tested against."""
        inputs = {ENTROPY: np.arange(3, dtype=np.uint32), **feed}
        values: dict[Tensor, Data] = {}
        loops = loops_of(self.nodes)
        histories: dict[tuple[int, int], list[Data]] = {}

        def run(node: Tensor, iteration: int) -> None:
            op = _bound(node.op, sizes)
            if isinstance(op, Input):
                values[node] = np.asarray(inputs[op.name])
            elif isinstance(op, Iteration):
                values[node] = np.array(iteration, node.dtype)
            elif isinstance(op, Carried):
                values[node] = histories[op.loop, op.number][iteration]
            elif isinstance(op, Outcome):
                history = histories[op.loop, op.number]
                for later in range(len(history) - 1, int(op.iterations)):
                    for inner in (x for x, loop in loops.items() if loop.loop == op.loop):
                        run(inner, later)
                values[node] = np.stack(history[1:]) if op.kept else history[-1]
            else:
                values[node] = apply(op, [values[x] for x in node.inputs], node.dtype)
                if isinstance(op, Start | Next):
                    histories.setdefault((op.loop, op.number), []).append(values[node])

        for node in self.nodes:
            if node not in loops:
                run(node, 0)
        return {name: values[node] for name, node in self.outputs.items()}

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = [
            f"{names[node]}: {node.dtype}{list(node.shape)} = {type(node.op).__name__}"
            f"({', '.join([*(names[x] for x in node.inputs), *_attributes(node.op)])})"
            for node in self.nodes
        ]
        return "\n".join([*lines, "return " + ", ".join(f"{name}={names[x]}" for name, x in self.outputs.items())])


def in_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything that `roots` need, in topological order. Depth first, and without recursion."""
    order: list[T] = []
    seen: set[T] = set()
    pending = [iter(roots)]
    path: list[T] = []
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(needs(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def ancestors(roots: Iterable[Tensor]) -> list[Tensor]:
    """`roots` and all the nodes that they are computed from, in topological order."""
    return in_order(roots, lambda node: node.inputs)


def is_in_loop(x: Tensor) -> bool:
    """Whether `x` is computed anew in each iteration of a loop."""
    return x in loops_of(ancestors([x]))


def _attributes(op: Primitive) -> list[str]:
    if isinstance(op, Constant):
        return [str(op.value.tolist()) if op.value.size <= 8 else "…"]
    return [f"{item.name}={getattr(op, item.name)}" for item in fields(op) if item.name not in ("shape", "dtype")]


def _bound(op: Primitive, sizes: Mapping[str, int] | None) -> Primitive:
    """`op` with numbers in the place of its symbolic sizes."""

    def bind(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object:
            return np.array([bind(size) for size in value.flat]).reshape(value.shape)
        if type(value) is tuple:
            return tuple(map(bind, value))
        return dims.evaluate(value, sizes) if isinstance(value, dims.Expr) else value

    return replace(op, **{name: bind(value) for name, value in vars(op).items()})
