"""ONNX to the primitive graph, one stage at a time.

A stage takes every node that can be lowered from the values at hand. It ends where the host must step in: at a node
without a lowering, or at one whose shape depends on data. Most models are a single stage.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx

from onnxcl.errors import DeviceError, InputError, ModelError, UnsupportedError
from onnxcl.graph.dims import hint
from onnxcl.graph.dtypes import FLOAT16, element
from onnxcl.graph.graph import Graph, in_order, is_in_loop
from onnxcl.graph.node import SMALL, building
from onnxcl.graph.primitives import ENTROPY, Concat, Constant, Input, Iota, Spec
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.updates import write_in_place
from onnxcl.importer.float16_range import WIDE, as_operand, may_overflow
from onnxcl.importer.model import Model
from onnxcl.importer.operator_sets import is_driven
from onnxcl.importer.small_inputs import from_settings
from onnxcl.importer.validation import check_types
from onnxcl.metadata import STOP_GRADIENT
from onnxcl.operators.registry import find

_MOST_DERIVATIVES = 4  # gradients of gradients: each multiplies the graph
NO_LOWERING = "it has no lowering"


class _Waiting(Exception):
    """A lowering needs the contents of a tensor that the device has yet to compute."""


@dataclass(frozen=True)
class Stage:
    graph: Graph
    known: dict[str, Constant]  # small results that follow from shapes alone, so the device need not compute them
    lowered: tuple[int, ...]  # the ONNX nodes in `graph`
    hosted: tuple[int, ...]  # the nodes that the host runs or drives after it, in order
    fallback: dict[int, str]  # those of them that it computes itself, each with the reason
    live: frozenset[str]  # the values that outlast the stage
    is_last: bool


def lower(
    model: Model,
    specs: Mapping[str, Spec | None],
    read: Callable[[str, bool], Tensor],
    lacking: frozenset[str] = frozenset(),
    donated: frozenset[str] = frozenset(),
) -> Stage:
    """Lower the next stage.

    `specs` describes the values at hand; None stands for one that is no tensor. `read(name, sizes)` gives the contents
    of one as a constant, symbolic if `sizes` allows. `lacking` names C types that the device does not have.
    The `donated` values may be overwritten, once nothing else needs them.
    """
    builder = _StageBuilder(model, specs, read, lacking)
    with building() as scope:
        scope.read, scope.keep = builder.contents, builder.keep
        for number in model.needed(builder.wanted, specs):
            scope.origin = (number,)
            builder.add(number)
    stage = builder.finish()
    if spare := donated.difference(stage.live, *(model.reads[number] for number in stage.hosted)):
        return replace(stage, graph=write_in_place(stage.graph, spare, scope.updates))
    return stage


@dataclass
class _Requests:
    """What one node's lowering has asked for, with `Tensor.dims`, `Tensor.kept` and their like.

    A node that must wait is lowered again in a later stage, which knows each tensor by the order of the requests.
    Every request counts, since what is a constant or a result in one stage may be an input in the next.
    """

    number: int  # of the node
    count: int = 0
    answered: list[str] = field(default_factory=list)  # those that an earlier stage has computed
    to_keep: dict[str, Tensor] = field(default_factory=dict)  # which the stage outputs if the node must wait

    def next_name(self) -> str:
        self.count += 1
        return f"\0{self.number}.{self.count - 1}"


class _StageBuilder:
    """Sorts the nodes, in order, into those that are lowered, those that the host runs and those that wait."""

    def __init__(
        self,
        model: Model,
        specs: Mapping[str, Spec | None],
        read: Callable[[str, bool], Tensor],
        lacking: frozenset[str],
    ) -> None:
        self.model, self.specs, self.read, self.lacking = model, specs, read, lacking
        self.wanted = [value.name for value in model.outputs]
        self.values: dict[str, Tensor] = {}
        self.lowered: list[int] = []
        self.hosted: list[int] = []
        self.waiting: list[int] = []
        self.fallback: dict[int, str] = {}
        self.on_host: set[str] = set()  # the results of the hosted nodes
        self.fixed = set(model.initializers) - set(specs)  # they depend on no input: a later stage lowers them afresh
        self.views: dict[str, frozenset[str]] = {}  # rearrangements of the values at hand, with the names of those
        self.requested: dict[str, Tensor] = {}  # tensors that the waiting nodes need from this stage
        self.answered: list[str] = []  # and those that they have from earlier ones
        self.supported: set[Tensor] = set()  # known to have types that the device has
        self.deterministic: set[Tensor] = set()  # known to draw no random numbers

    def add(self, number: int) -> None:
        self.requests = _Requests(number)
        missing = {name for name in self.model.reads[number] if not self._is_at_hand(name)}
        if not missing:
            try:
                self._lower(number)
            except _Waiting:
                self.waiting.append(number)
                self.answered += self.requests.answered
                self.requested |= self.requests.to_keep
            except UnsupportedError as error:
                self._host(number, str(error))
        elif missing <= self.on_host and _is_for_the_host(self.model, number):
            self._host(number, NO_LOWERING)
        else:
            self.waiting.append(number)

    def finish(self) -> Stage:
        model, specs = self.model, self.specs
        for_host = [name for number in self.hosted for name in model.reads[number]]
        later = self._read_later(exported={*self.wanted, *for_host})
        computed = {name for n in self.lowered for name in model.nodes[n].output if name and name not in specs}
        outputs = {name: self.values[name] for name in (*self.wanted, *later, *for_host) if name in computed}
        known = {
            name: x.op
            for name, x in outputs.items()
            if isinstance(x.op, Constant) and x.op.value.size <= SMALL and name not in self.wanted
        }
        wide = {WIDE + name: outputs[name].widen() for name in later if name in outputs and may_overflow(outputs[name])}
        graph = Graph({name: x for name, x in outputs.items() if name not in known} | wide | self.requested)
        available = {*computed, *self.on_host, *specs, *wide}
        live = available & {*self.wanted, *later, *(WIDE + name for name in later)}
        live.update(self.requested)
        lowered, hosted = tuple(self.lowered), tuple(self.hosted)
        return Stage(graph, known, lowered, hosted, self.fallback, frozenset(live), is_last=not self.waiting)

    def value(self, name: str) -> Tensor:
        if name in self.values:
            return self.values[name]
        if name not in self.specs:
            self.values[name] = constant(self.model.initializer(name))
        elif wide := self.specs.get(WIDE + name):
            self.values[name] = Tensor.make(Input(WIDE + name, *wide)).cast(FLOAT16)
        elif (spec := self.specs[name]) is not None:
            self.values[name] = Tensor.make(Input(name, *spec))
        else:
            raise UnsupportedError(f"its input {name!r} is not a tensor")
        return self.values[name]

    def contents(self, x: Tensor, as_sizes: bool) -> Tensor:
        """`x` as a constant. Raises `_Waiting` if the device must compute it first."""
        name = self.requests.next_name()
        if isinstance(x.op, Constant):
            return x
        if isinstance(x.op, Input):
            name = x.op.name
        elif self.requests.number in self.model.bodies and is_in_loop(x):
            raise UnsupportedError("its shapes depend on the iteration")
        if name in self.specs:
            self.requests.answered.append(name)
            return self.read(name, as_sizes)
        if folded := from_settings(x, lambda name: self.read(name, as_sizes)):
            return folded
        self.requested[name] = x
        raise _Waiting

    def keep(self, x: Tensor) -> Tensor:
        """See `Tensor.kept`."""
        name = self.requests.next_name()
        if name in self.specs:
            self.requests.answered.append(name)
            return self.value(name).reshape(x.shape)
        if self.requests.number not in self.model.bodies and not isinstance(x.op, Constant | Input):
            self.requests.to_keep[name] = x
        return x

    def _lower(self, number: int) -> None:
        node = self.model.nodes[number]
        results = lower_node(self.model, number, self.value)
        if self.lacking:
            check_device_types(results, self.supported, self.lacking)
        self.values.update(named(node, results))
        self.lowered.append(number)
        if self.requests.answered:
            return
        varying = [name for name in self.model.reads[number] if name not in self.fixed]
        if not varying and not is_random(results, self.deterministic):
            self.fixed.update(node.output)
        elif all(map(_is_view, results)):
            sources = [self._sources_of(name) for name in varying]
            if None not in sources:
                self.views |= dict.fromkeys(node.output, frozenset[str]().union(*filter(None, sources)))

    def _host(self, number: int, reason: str) -> None:
        node = self.model.nodes[number]
        self.hosted.append(number)
        self.on_host.update(node.output)
        if not is_driven(node):
            self.fallback[number] = reason

    def _is_at_hand(self, name: str) -> bool:
        return name in self.values or name in self.specs or name in self.model.initializers

    def _sources_of(self, name: str) -> frozenset[str] | None:
        """The values from which a later stage can have `name` without computing anything, if there are such."""
        x = self.values.get(name)
        is_size = x is not None and isinstance(x.op, Constant) and hint(x.size) <= SMALL
        return frozenset([name]) if name in self.specs or is_size else self.views.get(name)

    def _read_later(self, exported: set[str]) -> list[str]:
        """What the waiting nodes read. A large view is not stored for them, but made again from its sources."""
        names = list(self.answered)
        for number in self.waiting:
            for name in self.model.reads[number]:
                if name in self.fixed:
                    continue
                if name in self.views and name not in exported and hint(self.values[name].size) > SMALL:
                    names += sorted(self.views[name])
                else:
                    names.append(name)
        return names


def without_lowering(model: Model) -> list[tuple[Model, int]]:
    """The nodes that fall back whatever their inputs, in the model and in its subgraphs."""
    found = []
    for number in model.needed(value.name for value in model.outputs):
        if find(model.nodes[number], model.opsets) is None and not is_driven(model.nodes[number]):
            found.append((model, number))
        for body in model.bodies.get(number, {}).values():
            found += without_lowering(body)
    return found


def named(node: onnx.NodeProto, results: Sequence[Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in zip(node.output, results, strict=False) if name}


def _is_view(x: Tensor) -> bool:
    """Whether a later stage could read `x` where its elements are now, rather than from a copy."""
    parts = x.base.inputs if isinstance(x.base.op, Concat) else [x]
    return all(isinstance(part.base.op, Input | Constant | Iota) for part in parts)


def _is_for_the_host(model: Model, number: int) -> bool:
    """Whether a node that reads the host's results gains nothing by waiting for the next stage."""
    return find(model.nodes[number], model.opsets) is None or model.nodes[number].op_type == "Identity"


def lower_node(
    model: Model, number: int, value: Callable[[str], Tensor], asking: tuple[int, ...] = ()
) -> Sequence[Tensor]:
    """A node's results. `asking` holds the Gradient nodes that it is being lowered for."""
    node = model.nodes[number]
    if (lowering := find(node, model.opsets)) is None:
        raise UnsupportedError(NO_LOWERING)
    inputs = [as_operand(value(name), node.op_type) if name else None for name in node.input]
    subgraphs = {name: partial(_lower_body, body, value) for name, body in model.bodies.get(number, {}).items()}
    evaluate = partial(_lower_again, model, (*asking, number))
    try:
        check_types(node, model.opsets, inputs)
        results = lowering(node, inputs, subgraphs, opset=model.opset, evaluate=evaluate)
    except (ModelError, InputError, DeviceError) as error:
        raise model.blame(number, error) from None
    stops = any(entry.key == STOP_GRADIENT for entry in node.metadata_props)
    return [x.stop_gradient() for x in results] if stops else results


def _lower_again(model: Model, asking: tuple[int, ...], wanted: str, given: Mapping[str, Tensor]) -> Tensor:
    """Lower the value `wanted` once more, with the tensors in `given` in the place of the values that they name."""
    values = dict(given)

    def value(name: str) -> Tensor:
        if name not in values:
            if name not in model.initializers:
                raise ModelError(f"{wanted!r} depends on {name!r}, which it is not given")
            values[name] = constant(model.initializer(name))
        return values[name]

    numbers = model.needed([wanted], given)
    if not set(asking).isdisjoint(numbers):
        raise ModelError(f"{wanted!r} depends on the node itself")
    if len(asking) > _MOST_DERIVATIVES:
        raise ModelError(f"it nests more than {_MOST_DERIVATIVES} gradients")
    for number in numbers:
        try:
            results = lower_node(model, number, value, asking)
        except UnsupportedError as error:
            raise UnsupportedError(f"{model.label(number)} has no gradient: {error}") from None
        values.update(named(model.nodes[number], results))
    return value(wanted)


def _lower_body(body: Model, outer: Callable[[str], Tensor], *inputs: Tensor) -> list[Tensor]:
    """Inline a subgraph. Its primitives are credited to the outermost node."""
    values = body.bind(inputs)

    def value(name: str) -> Tensor:
        if name not in values:
            values[name] = outer(name) if name in body.captured else constant(body.initializer(name))
        return values[name]

    wanted = [output.name for output in body.outputs]
    for number in body.needed(wanted):
        node = body.nodes[number]
        results = lower_node(body, number, value)
        # A draw depends on no iteration, so it would be hoisted out of a loop.
        if is_random(results, {value(name) for name in node.input if name}):
            raise UnsupportedError("it draws random numbers")
        values.update(named(node, results))
    return list(map(value, wanted))


def is_random(results: Sequence[Tensor], deterministic: set[Tensor]) -> bool:
    """Whether `results` draw random numbers. The search ends at the `deterministic`, which they join if they do not."""
    fresh = in_order(results, lambda x: [] if x in deterministic else x.inputs)
    if any(isinstance(x.op, Input) and x.op.name == ENTROPY for x in fresh):
        return True
    deterministic.update(fresh)
    return False


def check_device_types(results: Sequence[Tensor], supported: set[Tensor], lacking: frozenset[str]) -> None:
    fresh = in_order(results, lambda x: [] if x in supported else x.inputs)
    for x in fresh:
        if element(x.dtype).compute in lacking:
            raise UnsupportedError(f"the device has no {x.dtype} arithmetic")
    supported.update(fresh)
