"""ONNX to the primitive graph, one stage at a time.

A stage takes every node that can be lowered from the values at hand. It ends where the host must step in: at a node
without a lowering, or at one whose shape depends on data. Most models are a single stage.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from onnxcl.errors import DeviceError, InputError, ModelError, UnsupportedError
from onnxcl.graph.dims import hint
from onnxcl.graph.dtypes import FLOAT16, element
from onnxcl.graph.graph import Graph, in_order
from onnxcl.graph.node import SMALL, building
from onnxcl.graph.primitives import ENTROPY, Concat, Constant, Input, Iota, Spec
from onnxcl.graph.recurrence import loops_of
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.importer.halves import WIDE, as_operand, may_overflow
from onnxcl.importer.model import Model
from onnxcl.importer.small_inputs import from_settings
from onnxcl.importer.validation import check_types
from onnxcl.metadata import STOP_GRADIENT
from onnxcl.operators.registry import find, is_driven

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
) -> Stage:
    """Lower the next stage.

    `specs` describes the values at hand; None stands for one that is no tensor. `read(name, sizes)` gives the contents
    of one as a constant, symbolic if `sizes` allows. `lacking` names C types that the device does not have.
    """
    wanted = [value.name for value in model.outputs]
    values: dict[str, Tensor] = {}
    lowered: list[int] = []
    fallback: dict[int, str] = {}
    hosted: list[int] = []
    waiting: list[int] = []
    on_host: set[str] = set()
    fixed = set(model.initializers) - set(specs)  # values that depend on no input: a later stage lowers them afresh
    asked: dict[str, Tensor] = {}  # tensors whose contents a waiting node needs
    carried: list[str] = []  # and those that it has had already
    arranged: dict[str, set[str]] = {}  # mere rearrangements of the values at hand, with the names of those
    supported: set[Tensor] = set()
    certain: set[Tensor] = set()

    def value(name: str) -> Tensor:
        if name in values:
            return values[name]
        if name not in specs:
            values[name] = constant(model.initializer(name))
        elif wide := specs.get(WIDE + name):
            values[name] = Tensor.make(Input(WIDE + name, *wide)).cast(FLOAT16)
        elif (spec := specs[name]) is not None:
            values[name] = Tensor.make(Input(name, *spec))
        else:
            raise UnsupportedError(f"its input {name!r} is not a tensor")
        return values[name]

    def sources_of(name: str) -> set[str] | None:
        is_size = name in values and isinstance(values[name].op, Constant) and hint(values[name].size) <= SMALL
        return {name} if name in specs or is_size else arranged.get(name)

    def at_hand(name: str) -> bool:
        return name in values or name in specs or name in model.initializers

    def contents(x: Tensor, as_sizes: bool) -> Tensor:
        """A later stage lowers the waiting node again, and knows the tensor by the order in which it was asked for.

        Every question counts, since what is a constant or a result in one stage may be an input in the next.
        """
        name = f"\0{scope.origin[0]}.{next(questions)}"
        if isinstance(x.op, Constant):
            return x
        if isinstance(x.op, Input):
            name = x.op.name
        elif scope.origin[0] in model.bodies and x in loops_of(in_order([x], lambda x: x.inputs)):
            raise UnsupportedError("its shapes depend on the turn")
        if name not in specs and (found := from_settings(x, lambda name: read(name, as_sizes))) is not None:
            return found
        if name not in specs:
            asked[name] = x
            raise _Waiting
        answered.append(name)
        return read(name, as_sizes)

    def keep(x: Tensor) -> Tensor:
        name = f"\0{scope.origin[0]}.{next(questions)}"
        if name in specs:
            answered.append(name)
            return value(name).reshape(x.shape)
        if scope.origin[0] not in model.bodies and not isinstance(x.op, Constant | Input):
            offered[name] = x
        return x

    with building() as scope:
        for number in model.needed(wanted, specs):
            scope.keep, offered = keep, dict[str, Tensor]()
            scope.origin, scope.read, questions, answered = (number,), contents, count(), list[str]()
            node, reads = model.nodes[number], model.reads[number]
            refusal = None
            if all(map(at_hand, reads)):
                try:
                    results = _lower_node(model, number, value)
                    if lacking:
                        _check_types(list(results), supported, lacking)
                    values.update((name, x) for name, x in zip(node.output, results, strict=False) if name)
                    lowered.append(number)
                    if not answered and all(name in fixed for name in reads) and not _is_random(results, certain):
                        fixed.update(node.output)
                    elif not answered and all(map(_is_arranged, results)):
                        sources = [sources_of(name) for name in reads if name not in fixed]
                        if None not in sources:
                            arranged |= dict.fromkeys(node.output, set[str]().union(*filter(None, sources)))
                except _Waiting:
                    waiting.append(number)
                    carried += answered
                    asked |= offered
                except UnsupportedError as error:
                    refusal = str(error)
            elif _is_for_the_host(model, number) and all(at_hand(name) or name in on_host for name in reads):
                refusal = NO_LOWERING
            else:
                waiting.append(number)
            if refusal is not None:
                hosted.append(number)
                on_host.update(node.output)
                if not is_driven(node):
                    fallback[number] = refusal

    exported = {*wanted, *(name for number in hosted for name in model.reads[number])}
    later = carried
    for name in (name for number in waiting for name in model.reads[number] if name not in fixed):
        is_put_off = name in arranged and name not in exported and hint(values[name].size) > SMALL
        later += sorted(arranged[name]) if is_put_off else [name]
    computed = {name for number in lowered for name in model.nodes[number].output if name and name not in specs}
    exports = [*wanted, *later, *(name for number in hosted for name in model.reads[number])]
    outputs = {name: values[name] for name in exports if name in computed}
    known = {
        name: x.op
        for name, x in outputs.items()
        if isinstance(x.op, Constant) and x.op.value.size <= SMALL and name not in wanted
    }
    unrounded = {
        WIDE + name: outputs[name].widen() for name in later if name in outputs and may_overflow(outputs[name])
    }
    graph = Graph({name: x for name, x in outputs.items() if name not in known} | unrounded | asked)
    live = frozenset(name for name in [*wanted, *later] if name in computed or name in on_host or name in specs)
    live |= {WIDE + name for name in later if WIDE + name in unrounded or WIDE + name in specs}
    return Stage(graph, known, tuple(lowered), tuple(hosted), fallback, live.union(asked), is_last=not waiting)


def without_lowering(model: Model) -> list[tuple[Model, int]]:
    """The nodes that fall back whatever their inputs, in the model and in its subgraphs."""
    found = []
    for number in model.needed(value.name for value in model.outputs):
        if find(model.nodes[number], model.opsets) is None and not is_driven(model.nodes[number]):
            found.append((model, number))
        for body in model.bodies.get(number, {}).values():
            found += without_lowering(body)
    return found


def _is_arranged(x: Tensor) -> bool:
    """Whether a later stage could read `x` where its elements are now, rather than from a copy."""
    parts = x.base.inputs if isinstance(x.base.op, Concat) else [x]
    return all(isinstance(part.base.op, Input | Constant | Iota) for part in parts)


def _is_for_the_host(model: Model, number: int) -> bool:
    """Whether a node that reads the host's results gains nothing by waiting for the next stage."""
    return find(model.nodes[number], model.opsets) is None or model.nodes[number].op_type == "Identity"


def _lower_node(
    model: Model, number: int, value: Callable[[str], Tensor], asking: tuple[int, ...] = ()
) -> Sequence[Tensor]:
    """`asking` holds the Gradient nodes that it is being lowered for."""
    node = model.nodes[number]
    if (lowering := find(node, model.opsets)) is None:
        raise UnsupportedError(NO_LOWERING)
    inputs = [as_operand(value(name), node.op_type) if name else None for name in node.input]
    subgraphs = {name: partial(_lower_body, body, value) for name, body in model.bodies.get(number, {}).items()}
    try:
        check_types(node, model.opsets, inputs)
        results = lowering(
            node, inputs, model.opset, subgraphs, evaluate=partial(_lower_again, model, (*asking, number))
        )
    except (ModelError, InputError, DeviceError) as error:
        raise model.blame(number, error) from None
    stops = any(entry.key == STOP_GRADIENT for entry in node.metadata_props)
    return [x.stop_gradient() for x in results] if stops else results


def _lower_again(model: Model, asking: tuple[int, ...], wanted: str, given: Mapping[str, Tensor]) -> Tensor:
    """One of the model's values, in line, from other values in the place of those named in `given`."""
    values = dict(given)

    def value(name: str) -> Tensor:
        if name not in values and name not in model.initializers:
            raise ModelError(f"{wanted!r} depends on {name!r}, which it is not given")
        return values.get(name) or values.setdefault(name, constant(model.initializer(name)))

    if not set(asking).isdisjoint(numbers := model.needed([wanted], given)):
        raise ModelError(f"{wanted!r} depends on the node itself")
    if len(asking) > _MOST_DERIVATIVES:
        raise ModelError(f"it nests more than {_MOST_DERIVATIVES} gradients")
    for number in numbers:
        try:
            results = _lower_node(model, number, value, asking)
        except UnsupportedError as error:
            raise UnsupportedError(f"{model.label(number)} has no gradient: {error}") from None
        values.update((name, x) for name, x in zip(model.nodes[number].output, results, strict=False) if name)
    return value(wanted)


def _lower_body(body: Model, outer: Callable[[str], Tensor], *inputs: Tensor) -> list[Tensor]:
    """A subgraph in line. Its primitives are credited to the outermost node."""
    values = body.bind(inputs)

    def value(name: str) -> Tensor:
        if name not in values:
            values[name] = outer(name) if name in body.captured else constant(body.initializer(name))
        return values[name]

    wanted = [output.name for output in body.outputs]
    for number in body.needed(wanted):
        node = body.nodes[number]
        results = _lower_node(body, number, value)
        # A draw depends on no turn, so it would be hoisted out of a loop.
        if _is_random(results, {value(name) for name in node.input if name}):
            raise UnsupportedError("it draws random numbers")
        values.update((name, x) for name, x in zip(node.output, results, strict=False) if name)
    return list(map(value, wanted))


def _is_random(results: Sequence[Tensor], certain: set[Tensor]) -> bool:
    """Whether `results` draw random numbers other than through `certain`, to which they are added if not."""
    fresh = in_order(results, lambda x: [] if x in certain else x.inputs)
    if any(isinstance(x.op, Input) and x.op.name == ENTROPY for x in fresh):
        return True
    certain.update(fresh)
    return False


def _check_types(results: list[Tensor], supported: set[Tensor], lacking: frozenset[str]) -> None:
    fresh = in_order(results, lambda x: [] if x in supported else x.inputs)
    for x in fresh:
        if element(x.dtype).compute in lacking:
            raise UnsupportedError(f"the device has no {x.dtype} arithmetic")
    supported.update(fresh)
