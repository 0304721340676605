"""ONNX to the primitive graph, one stage at a time.

A stage takes every node that can be lowered from the values at hand. It ends where the host must step in: at a node
without a lowering, or at one whose shape depends on data. Most models are a single stage.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count

from onnxcl.errors import InputError, ModelError, UnsupportedError
from onnxcl.graph.dtypes import element
from onnxcl.graph.graph import Graph, in_order
from onnxcl.graph.node import building
from onnxcl.graph.primitives import Input, Spec
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.operators.model import Model
from onnxcl.operators.randomness import RANDOM
from onnxcl.operators.registry import find

NO_LOWERING = "it has no lowering"


class _Waiting(Exception):
    """A lowering needs the contents of a tensor that the device has yet to compute."""


@dataclass(frozen=True)
class Stage:
    graph: Graph
    lowered: tuple[int, ...]  # the ONNX nodes in `graph`
    fallback: dict[int, str]  # the nodes that the host runs after it, in order, each with the reason
    live: frozenset[str]  # the values that outlast the stage
    is_last: bool


def lower(
    model: Model,
    specs: Mapping[str, Spec | None],
    read: Callable[[str, bool], Tensor],
    lacking: frozenset[str] = frozenset(),
) -> Stage:
    """Lower the next stage.

    `specs` describes the values at hand; None stands for one that is no tensor. `read(name, sizes)` gives the contents
    of one as a constant, symbolic if `sizes` allows. `lacking` names C types that the device does not have.
    """
    wanted = [value.name for value in model.outputs]
    values: dict[str, Tensor] = {}
    lowered: list[int] = []
    fallback: dict[int, str] = {}
    waiting: list[int] = []
    on_host: set[str] = set()
    fixed = set(model.initializers) - set(specs)  # values that depend on no input: a later stage lowers them afresh
    asked: dict[str, Tensor] = {}  # tensors whose contents a waiting node needs
    carried: list[str] = []  # and those that it has had already
    supported: set[Tensor] = set()

    def value(name: str) -> Tensor:
        if name in values:
            return values[name]
        if name not in specs:
            values[name] = constant(model.initializer(name))
        elif (spec := specs[name]) is not None:
            values[name] = Tensor.make(Input(name, *spec))
        else:
            raise UnsupportedError(f"its input {name!r} is not a tensor")
        return values[name]

    def at_hand(name: str) -> bool:
        return name in values or name in specs or name in model.initializers

    def contents(x: Tensor, as_sizes: bool) -> Tensor:
        """A later stage lowers the waiting node again, and knows the tensor by the order in which it was asked for."""
        name = x.op.name if isinstance(x.op, Input) else f"\0{scope.origin[0]}.{next(questions)}"
        if name not in specs:
            asked[name] = x
            raise _Waiting
        answered.append(name)
        return read(name, as_sizes)

    def lower_node(number: int) -> None:
        node = model.nodes[number]
        if (lowering := find(node, model.opset)) is None:
            raise UnsupportedError(NO_LOWERING)
        results = lowering(node, [value(name) if name else None for name in node.input], model.opset)
        if lacking:
            _check_types(list(results), supported, lacking)
        values.update((name, x) for name, x in zip(node.output, results, strict=False) if name)

    with building() as scope:
        for number in model.needed(wanted, specs):
            scope.origin, scope.read, questions, answered = (number,), contents, count(), list[str]()
            node, reads = model.nodes[number], model.reads[number]
            if all(map(at_hand, reads)):
                try:
                    lower_node(number)
                    lowered.append(number)
                except _Waiting:
                    waiting.append(number)
                    carried += answered
                except UnsupportedError as error:
                    fallback[number] = str(error)
                except (ModelError, InputError) as error:
                    raise type(error)(f"{model.label(number)}: {error}.") from None
            elif find(node, model.opset) is None and all(at_hand(name) or name in on_host for name in reads):
                fallback[number] = NO_LOWERING
            else:
                waiting.append(number)
            if number in fallback:
                on_host.update(node.output)
            elif lowered[-1:] == [number] and node.op_type not in RANDOM and all(name in fixed for name in reads):
                fixed.update(node.output)

    later = [name for number in waiting for name in model.reads[number] if name not in fixed] + carried
    computed = {name for number in lowered for name in model.nodes[number].output if name and name not in specs}
    exports = [*wanted, *later, *(name for number in fallback for name in model.reads[number])]
    graph = Graph({name: values[name] for name in exports if name in computed} | asked)
    live = frozenset(name for name in [*wanted, *later] if name in computed or name in on_host or name in specs)
    return Stage(graph, tuple(lowered), fallback, live.union(asked), is_last=not waiting)


def _check_types(results: list[Tensor], supported: set[Tensor], lacking: frozenset[str]) -> None:
    fresh = in_order(results, lambda x: [] if x in supported else x.inputs)
    for x in fresh:
        if element(x.dtype).compute in lacking:
            raise UnsupportedError(f"the device has no {x.dtype} arithmetic")
    supported.update(fresh)
