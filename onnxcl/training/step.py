"""The graph of one step: a pass of the model and, in training, its gradients and the update."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NoReturn, TypeAlias

from onnxcl.compiler.sink_permutes import sink_permutes
from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.gradients import gradients, obstacle, with_histories
from onnxcl.gradients.tapes import Deferred, Watched, resolve, tag_of
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.graph.graph import Graph, in_order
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
RATE = "onnxcl:rate"  # an input that a pass may have: the learning rate
TARGET = "\0target"  # what is differentiated, where that is not the loss
PENDING = "\0pending\0"  # before a weight's name, the input that stands for that tape's gradient
BATCH_NORM = "onnxcl.batch_norm"  # in the names of the nodes that a batch norm was written out as
_NEXT = "\0next\0"

# From the weights and their gradients, each by the weight's name, more outputs.
Update: TypeAlias = Callable[[dict[str, Tensor], dict[str, Tensor]], dict[str, Tensor]]


def slot_name(slot: str, variable: str) -> str:
    return f"\0{slot}\0{variable}"


def next_name(variable: str) -> str:
    return _NEXT + variable


def is_next(output: str) -> bool:
    return output.startswith(_NEXT)


def variable_name(output: str) -> str:
    return output.removeprefix(_NEXT)


def gradient_name(variable: str) -> str:
    return f"\0gradient\0{variable}"


def blame(label: Callable[[int], str], origin: Iterable[int]) -> str:
    nodes = " or ".join(map(label, origin))
    return f"{nodes} was given an index that is out of range. Check the labels, and the inputs that are indices."


def lower_pass(
    model: Model, mode: Pass, specs: Mapping[str, Spec], lacking: frozenset[str], with_gradients: bool = False
) -> Graph:
    """Its outputs are the loss, the predictions, and the next value of whatever the pass updates.

    `with_gradients` asks for the loss and the gradients instead, if the pass takes its own.
    """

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
        if with_gradients and mode.loss_scale:
            unscaled = {
                name: values[x] / values[mode.loss_scale].cast(values[x].dtype) for name, x in mode.gradients.items()
            }
            outputs = {LOSS: outputs[LOSS], **unscaled}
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
        order = orders.get(op.name, tuple(range(node.rank)))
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
        target = outputs.pop(TARGET, outputs[LOSS])
        found = dict(zip(weights, gradients(target, list(weights.values())), strict=True))
        for name in (name for name, gradient in found.items() if gradient is None):
            _refuse_obstacle(model, outputs[LOSS], weights[name])
        by_weight = {name: gradient for name, gradient in found.items() if gradient is not None}
        if not by_weight:
            raise ModelError("The loss depends on no trainable weight. Unfreeze a layer, or check the loss.")
        return Graph(outputs | use(weights, by_weight))


def with_tapes(graph: Graph, model: Model) -> Graph:
    """With the gradients that the pass itself asks for."""
    return resolve(graph, lambda target, x: _refuse_obstacle(model, target, x))


def _refuse_obstacle(model: Model, target: Tensor, x: Tensor) -> None:
    if (node := obstacle(target, x)) is not None and node.origin:
        while isinstance(tag_of(x), Watched):
            (x,) = x.inputs
        what = f"the weights {x.op.name!r}" if isinstance(x.op, Input) else "the weights"
        raise UnsupportedError(
            f"{model.label(node.origin[0])} has no gradient, so {what} before it cannot be trained. "
            "Freeze them, or take that node out."
        )


def without_tape(graph: Graph) -> tuple[Graph, list[str]]:
    """For workers to share: a pass with its TARGET as an output and its gradients as inputs, and their weights."""
    deferred = [x for x in graph.nodes if isinstance(tag_of(x), Deferred)]
    targets = {x.inputs[1] for x in deferred}
    watched = [x.inputs[0] for x in graph.nodes if isinstance(tag_of(x), Watched)]
    unwatched = in_order(targets, lambda x: () if isinstance(tag_of(x), Watched) else x.inputs)
    if len(targets) > 1 or not all(isinstance(x.op, Input) for x in watched) or not set(watched).isdisjoint(unwatched):
        raise UnsupportedError(
            "Workers share a train_step with one gradient, of weights that it only reads under the tape. This one "
            "takes several, has a custom gradient, or changes a weight first. Train it with onnxcl.Trainer."
        )
    names: list[str] = []

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if isinstance(tag_of(node), Deferred) and isinstance(weight := inputs[0].op, Input):
            names.append(weight.name)
            return Tensor.make(Input(PENDING + weight.name, *node.spec))
        return inputs[0] if isinstance(tag_of(node), Watched) else None

    return Graph(graph.outputs | dict.fromkeys([TARGET], next(iter(targets), graph.outputs[LOSS]))).rewrite(rule), names


def as_pending(weights: dict[str, Tensor], by_weight: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `Update` for a graph from `without_tape`."""
    return {PENDING + name: gradient for name, gradient in by_weight.items()}


def feed_pending(graph: Graph) -> Graph:
    """With each gradient from `as_pending` in place of the input that stood for it."""

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        return graph.outputs[node.op.name] if isinstance(node.op, Input) and node.op.name.startswith(PENDING) else None

    if not any(name.startswith(PENDING) for name in graph.outputs):
        return graph
    kept = Graph({name: x for name, x in graph.outputs.items() if not name.startswith(PENDING)})
    return kept.rewrite(rule).rewrite(lambda node, inputs: None)  # which merges the nodes of the two scopes


def update(optimizer: Optimizer, weights: dict[str, Tensor], by_weight: dict[str, Tensor]) -> dict[str, Tensor]:
    """The next weights and slots."""
    rates = Tensor.make(Input(RATES, (2,), FLOAT32))
    outputs = {}
    for name, gradient in zip(by_weight, optimizer._clipped(list(by_weight.values())), strict=True):
        weight = weights[name]
        with coming_from(gradient.origin):
            rate, size = (rates.slice(0, n, 1).reshape(()).cast(weight.dtype) for n in range(2))
            slots = {slot: Tensor.make(Input(slot_name(slot, name), *weight.spec)) for slot in optimizer._slots}
            change, after = optimizer._move(gradient, slots, size)
            if optimizer.weight_decay:
                weight = weight - weight * optimizer.weight_decay * rate
            outputs[next_name(name)] = weight + change
        outputs |= {next_name(slot_name(slot, name)): value for slot, value in after.items()}
    return outputs
