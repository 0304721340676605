"""The graph of one step: a pass of the model and, in training, its gradients and the update."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NoReturn, TypeAlias

from onnxcl.compiler.sink_permutes import sink_permutes
from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.gradients import gradients, obstacle, with_histories
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import building, coming_from
from onnxcl.graph.primitives import Input, Primitive, Spec
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.views import Permute, inverse
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.source import Pass

LOSS = "\0loss"
RATES = "\0rates"  # the input that holds the learning rate and the optimizer's step size
STEPS, RATE = "onnxcl:steps", "onnxcl:rate"  # inputs that a pass may have: the steps taken, and the learning rate
UPDATED = "onnxcl:updated:"
BATCH_NORM = "onnxcl.batch_norm"  # in the names of the nodes that a batch norm was written out as

# From the weights and their gradients, each by the weight's name, more outputs.
Update: TypeAlias = Callable[[dict[str, Tensor], dict[str, Tensor]], dict[str, Tensor]]


def slot_name(slot: str, variable: str) -> str:
    return f"\0{slot}\0{variable}"


def next_name(variable: str) -> str:
    return f"\0next\0{variable}"


def gradient_name(variable: str) -> str:
    return f"\0gradient\0{variable}"


def updated_name(variable: str) -> str:
    """The input through which a pass reads a weight as the optimizer leaves it."""
    return UPDATED + variable


def blame(label: Callable[[int], str], origin: Iterable[int]) -> str:
    nodes = " or ".join(map(label, origin))
    return f"{nodes} was given an index that is out of range. Check the labels, and the inputs that are indices."


def lower_pass(model: Model, mode: Pass, specs: Mapping[str, Spec], lacking: frozenset[str]) -> Graph:
    """Its outputs are the loss, the predictions, and the next value of whatever the pass updates."""

    def refuse(name: str, as_sizes: bool) -> NoReturn:
        raise UnsupportedError("its shapes depend on data")

    stage = lower(model, specs, refuse, lacking)
    if stage.hosted or not stage.is_last:
        done = set(stage.lowered)
        pending = (n for n in model.needed((value.name for value in model.outputs), specs) if n not in done)
        number = stage.hosted[0] if stage.hosted else next(pending)
        reason = stage.fallback.get(number) or "it needs the host, for a branch, an open loop or a size"
        raise UnsupportedError(f"{model.label(number)} cannot be part of a training step: {reason}.")
    with building():
        values = dict(stage.graph.outputs)

        def given(name: str) -> Tensor:
            if name in specs:
                return Tensor.make(Input(name, *specs[name]))
            return constant(model.initializer(name))

        values |= {value.name: given(value.name) for value in model.outputs if value.name not in values}
        values |= mode.finish(values, given) if mode.finish else {}
        outputs = {LOSS: values[mode.loss].reshape(())} if mode.loss else {}
        outputs |= {name: values[name] for name in mode.predictions}
        outputs |= {next_name(name): values[output] for name, output in mode.updates.items()}
    return Graph(outputs).rewrite(lambda node, inputs: None)  # which merges the nodes of the two scopes


def natural_orders(graph: Graph) -> dict[str, tuple[int, ...]]:
    """For each input, the order of its axes in which it is used: ONNX's convolution weights are not channels-last."""
    readers = defaultdict[Tensor, set[Primitive]](set)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].add(node.op)
    orders = {}
    for name, x in graph.inputs.items():
        op = next(iter(readers[x]), None)
        orders[name] = op.order if isinstance(op, Permute) and len(readers[x]) == 1 else tuple(range(x.rank))
    return orders


def bind(graph: Graph, constants: Mapping[str, Data], orders: Mapping[str, tuple[int, ...]]) -> Graph:
    """With numbers for the inputs that never change, and with each variable read and written as it is stored."""

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if not isinstance(op := node.op, Input):
            return None
        if op.name in constants:
            return constant(constants[op.name])
        order = orders.get(op.name.removeprefix(UPDATED), tuple(range(node.rank)))
        stored = Input(op.name, tuple(op.shape[axis] for axis in order), op.dtype)
        return Tensor.make(stored).permute(inverse(order))

    outputs = graph.rewrite(rule).outputs
    with building():
        for name, order in orders.items():
            if next_name(name) in outputs:
                outputs[next_name(name)] = outputs[next_name(name)].permute(order)
    return sink_permutes(Graph(outputs))  # now, so that the backward pass is channels-last from the start


def differentiate(graph: Graph, model: Model, trainable: Collection[str], use: Update) -> Graph:
    """With the outputs that `use` makes of the weights and their gradients."""
    weights = {name: x for name, x in graph.inputs.items() if name in trainable}
    with building():
        outputs = dict(zip(graph.outputs, with_histories(list(graph.outputs.values())), strict=True))
        found = dict(zip(weights, gradients(outputs[LOSS], list(weights.values())), strict=True))
        for name in (name for name, gradient in found.items() if gradient is None):
            if (node := obstacle(outputs[LOSS], weights[name])) is not None and node.origin:
                raise UnsupportedError(
                    f"{model.label(node.origin[0])} has no gradient, so the weights {name!r} before it cannot be "
                    "trained. Freeze them, or take that node out."
                )
        by_weight = {name: gradient for name, gradient in found.items() if gradient is not None}
        if not by_weight:
            raise ModelError("The loss depends on no trainable weight. Unfreeze a layer, or check the loss.")
        return Graph(outputs | use(weights, by_weight))


def feed_updates(graph: Graph) -> Graph:
    """With the next value of each weight in place of the input that stood for it."""

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if not isinstance(op := node.op, Input) or not op.name.startswith(UPDATED):
            return None
        name = op.name.removeprefix(UPDATED)
        if name == STEPS:
            return Tensor.make(Input(name, *node.spec)) + 1
        return graph.outputs.get(next_name(name)) or Tensor.make(Input(name, *node.spec))

    if not any(name.startswith(UPDATED) for name in graph.inputs):
        return graph
    return graph.rewrite(rule).rewrite(lambda node, inputs: None)  # which merges the nodes of the two scopes


def update(
    optimizer: Optimizer, undecayed: Collection[str], weights: dict[str, Tensor], by_weight: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The next weights and slots."""
    rates = Tensor.make(Input(RATES, (2,), FLOAT32))
    outputs = {}
    for name, gradient in zip(by_weight, optimizer._clipped(list(by_weight.values())), strict=True):
        weight = weights[name]
        with coming_from(gradient.origin):
            rate, size = (rates.slice(0, n, 1).reshape(()).cast(weight.dtype) for n in range(2))
            slots = {slot: Tensor.make(Input(slot_name(slot, name), *weight.spec)) for slot in optimizer._slots}
            change, after = optimizer._move(gradient, slots, size)
            if optimizer.weight_decay and name not in undecayed:
                weight = weight - weight * optimizer.weight_decay * rate
            outputs[next_name(name)] = weight + change
        outputs |= {next_name(slot_name(slot, name)): value for slot, value in after.items()}
    return outputs
