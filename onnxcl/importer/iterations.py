"""Several iterations of a Loop's body as one stage, so that the host reads the condition once for them all.

The stage always runs the same number. Once the loop has ended, it repeats the last iteration on the same values, which
changes nothing and can meet no index that the loop itself would not.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from onnxcl.errors import InputError, ModelError, UnsupportedError
from onnxcl.graph.algorithms import Loop
from onnxcl.graph.dims import hint, product
from onnxcl.graph.dtypes import BOOL, INT32, INT64
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import building, coming_from
from onnxcl.graph.primitives import Constant, Conv, Input, MatMul, Spec
from onnxcl.graph.recurrence import loops_of
from onnxcl.graph.tensor import Tensor, constant, full, where
from onnxcl.graph.views import View
from onnxcl.importer.lower import Stage, check_device_types, is_random, lower_node, named
from onnxcl.importer.model import Model
from onnxcl.operators.checks import scalar

ALLOWED = "\0allowed"  # the input that asks for such a stage: how many more iterations the trip count allows
CONTINUED = "\0continued"  # the output that counts the iterations after which the loop went on
LENGTH = "\0length"  # how many iterations the stage runs
MOST_ITERATIONS = 128
_WASTE = 2**22  # operations that may be repeated in vain, which take about as long as a few steps of the host
_NODE = 2**12  # operations that any node is taken to cost


def result_name(number: int) -> str:
    """Of the body's output with this number: a state's last value, or else its values in every iteration."""
    return f"\0result {number}"


def lower_iterations(
    body: Model, specs: Mapping[str, Spec | None], read: Callable[[str, bool], Tensor], lacking: frozenset[str]
) -> Stage:
    """The stage has no outputs if an iteration needs the host, or is so long that the host's part does not matter."""

    def contents(x: Tensor, as_sizes: bool) -> Tensor:
        if not isinstance(x.op, Constant | Input):
            raise UnsupportedError("its shapes depend on data")
        return read(x.op.name, as_sizes) if isinstance(x.op, Input) else x

    nothing = Stage(Graph({}), {}, (), (), {}, frozenset(), is_last=True)
    with building() as scope:
        scope.read = contents
        try:
            length = min(_WASTE // _work(_iterations(body, specs, MOST_ITERATIONS)), MOST_ITERATIONS)
            if length < 2:
                return nothing
            graph = _iterations(body, specs, length)
            check_device_types(list(graph.outputs.values()), set(), lacking)
        except (UnsupportedError, ModelError, InputError):  # a single iteration will report what is an error
            return nothing
        known = constant(length).op
    assert isinstance(known, Constant)
    lowered = tuple(body.needed(value.name for value in body.outputs))
    return replace(nothing, graph=graph, known={LENGTH: known}, lowered=lowered)


def _iterations(body: Model, specs: Mapping[str, Spec | None], length: int) -> Graph:
    def given(name: str) -> Tensor:
        if name not in specs:
            return constant(body.initializer(name))
        if (spec := specs[name]) is None:
            raise UnsupportedError(f"{name!r} is not a tensor")
        return Tensor.make(Input(name, *spec))

    def value(name: str) -> Tensor:
        if name not in values:
            values[name] = given(name)
        return values[name]

    counter, condition, *states = (x.name for x in body.inputs)
    wanted = [x.name for x in body.outputs]
    loop = Loop(length)
    count, continued = loop.carry(constant(0, INT32))
    values = {counter: given(counter) + continued.cast(INT64), condition: full(given(condition).shape, True, BOOL)}
    slots: dict[int, int] = {}  # of the states that are tensors and may change, by the number of their output
    for number, name in enumerate(states, 1):
        if specs[name] is None:
            wanted[number] = _appended(body, name, number)
        elif body.source(wanted[number]) != name:
            slots[number], values[name] = loop.carry(given(name))
    for number in body.needed(wanted):
        node = body.nodes[number]
        with coming_from((number,)):
            values.update(named(node, lower_node(body, number, value)))
    again, *_ = results = list(map(value, wanted))
    if again.dtype != BOOL or is_random(results, set()) or any(x.size == 0 for x in results):
        raise UnsupportedError("its results are random, empty or of the wrong type")
    goes_on = scalar(again, "the condition") & (continued + 1 < given(ALLOWED))
    loop.advance(count, continued + goes_on.cast(INT32))
    ends = {CONTINUED: count}
    for number, result in enumerate(results[1:], 1):
        if number in slots:
            before = values[states[number - 1]]
            if result.spec != before.spec:
                raise UnsupportedError("its states change their shapes")
            loop.advance(slots[number], where(goes_on, result, before))
            ends[result_name(number)], _ = loop.carry(given(states[number - 1]))
            loop.advance(ends[result_name(number)], result)
        elif number > len(states) or specs[states[number - 1]] is None:
            ends[result_name(number)] = loop.stack(result)
    outcomes = loop.outcomes()
    return Graph({name: outcomes[index] for name, index in ends.items()})


def _appended(body: Model, sequence: str, number: int) -> str:
    """The tensor that an iteration puts at the end of a sequence, if it does nothing else with that."""
    results = [body.source(x.name) for x in body.outputs]
    node = body.nodes[body.producers[results[number]]] if results[number] in body.producers else None
    if node is None or node.domain or node.op_type != "SequenceInsert" or any(node.input[2:]):
        raise UnsupportedError("it does more than append to a sequence")
    if body.source(node.input[0]) != sequence:
        raise UnsupportedError("it appends to another sequence")
    return str(node.input[1])


def _work(graph: Graph) -> int:
    """Roughly the operations of one iteration."""
    total = 0
    for x in loops_of(graph.nodes):
        terms = x.inputs[0].shape[-1] if isinstance(x.op, MatMul) else 1
        terms = product(x.inputs[1].shape[:-1]) if isinstance(x.op, Conv) else terms
        size = x.size * terms + x.op.flops(x.spec, *(source.spec for source in x.inputs))
        total += 0 if isinstance(x.op, View) or not x.inputs else max(hint(size), _NODE)
    return total
