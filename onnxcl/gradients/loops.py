"""The gradient of a counted loop: another loop, which recomputes the iterations from last to first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnxcl.gradients.products import summed_product
from onnxcl.gradients.rules import gather_gradient
from onnxcl.gradients.sweep import Cotangents, active_nodes
from onnxcl.graph.algorithms import Loop, loop_number
from onnxcl.graph.dims import Shape
from onnxcl.graph.dtypes import is_float
from onnxcl.graph.graph import ancestors
from onnxcl.graph.node import coming_from
from onnxcl.graph.primitives import Gather, Marked, MatMul
from onnxcl.graph.recurrence import Carried, InLoop, Iteration, Outcome, Slot, loops_of
from onnxcl.graph.tensor import Tensor, full, where


def with_histories(roots: Sequence[Tensor]) -> list[Tensor]:
    """The same tensors, from loops that keep every iteration's values, which their gradients need."""
    nodes = ancestors(roots)
    wanted = {x.op.loop for x in nodes if isinstance(x.op, Outcome) and is_float(x.dtype)}
    wanted &= {x.op.loop for x in nodes if isinstance(x.op, Slot) and not x.op.kept}
    if not wanted:
        return list(roots)
    numbers = {x.op.loop: loop_number() for x in nodes if isinstance(x.op, Outcome)}
    new: dict[Tensor, Tensor] = {}
    for node in nodes:
        op = replace(node.op, loop=numbers[node.op.loop]) if isinstance(node.op, InLoop) else node.op
        if isinstance(op, Slot) and isinstance(node.op, Slot) and node.op.loop in wanted:
            op = replace(op, kept=True)
        with coming_from(node.origin):
            inputs = tuple(new[x] for x in node.inputs)
            result = node if op is node.op and inputs == node.inputs else Tensor.make(op, *inputs)
            if isinstance(op, Outcome) and result.rank > node.rank:
                result = result.slice(0, op.iterations - 1, 1).reshape(node.shape)
        new[node] = result
    return [new[x] for x in roots]


class _Deferred(NamedTuple):
    """The gradient of `x` is `finish` of the loop's outcomes with the indices in `stacks`."""

    x: Tensor
    finish: Callable[..., Tensor]
    stacks: list[int]


class _InBody(Cotangents):
    """Cotangents in a loop's body. Loop-invariant weights get theirs after the loop, in one product or scatter."""

    def __init__(self, active: set[Tensor], body: set[Tensor], loop: Loop) -> None:
        super().__init__(active)
        self._body, self._loop = body, loop
        self.deferred: list[_Deferred] = []

    def pull(self, y: Tensor, g: Tensor, position: int) -> None:
        x = y.inputs[position]
        if x not in self._body and isinstance(y.op, MatMul) and position == 1:
            self._defer(x, partial(summed_product, shape=(1, *x.shape)), y.inputs[0], g)
        elif x not in self._body and isinstance(y.op, Gather):
            self._defer(x, partial(_stacked_gather_gradient, x.shape, y.op.axis), g, *y.inputs[1:])
        else:
            super().pull(y, g, position)

    def _defer(self, x: Tensor, finish: Callable[..., Tensor], *values: Tensor) -> None:
        self.deferred.append(_Deferred(x, finish, [self._loop.stack(value) for value in values]))


def _stacked_gather_gradient(shape: Shape, axis: int, g: Tensor, *indices: Tensor) -> Tensor:
    return gather_gradient(g.move_axis(0, axis), shape, axis, indices)


def through_loop(outcomes: Sequence[Tensor], outside: Cotangents) -> None:
    """Hand the cotangents of one loop's `outcomes` to its first values, and to whatever else its body reads."""
    given = {x.op.number: g for x in outcomes if isinstance(x.op, Outcome) and (g := outside.take(x)) is not None}
    if not given:
        return
    op, ends = outcomes[0].op, outcomes[0].inputs
    assert isinstance(op, Outcome)
    count = len(ends) // 2
    results, initial = [x.inputs[0] for x in ends[:count]], [x.inputs[0] for x in ends[count:]]
    loop = Loop(op.iterations)
    iteration = (op.iterations - 1) - loop.iteration

    def value_before(number: int) -> Tensor:
        earlier = Tensor.make(replace(op, number=number), *ends).gather(0, (iteration - 1).maximum(0))
        return Tensor.make(Marked(tag=(loop.number, number)), where(iteration.equal(0), initial[number], earlier))

    before = [value_before(number) for number in range(count)]
    again, body = _replay(results, op.loop, iteration, before)
    carried = {n: loop.carry(full(x.shape, 0, x.dtype)) for n, x in enumerate(initial) if is_float(x.dtype)}
    inside = _InBody(active_nodes([*outside.active, *(before[n] for n in carried)], body), {*body, *before}, loop)
    for number, (_, g) in carried.items():
        inside.add(again[number], g + given[number].gather(0, iteration) if number in given else g)
    for node in reversed(body):
        inside.pass_through(node)

    for number, (index, g) in carried.items():
        loop.advance(index, inside.take(before[number]) or full(g.shape, 0, g.dtype))
    totals = {x: loop.carry(full(x.shape, 0, x.dtype)) for x in inside.sums}
    for x, (index, total) in totals.items():
        loop.advance(index, total + inside.sums[x])
    last = loop.outcomes()
    for number, (index, _) in carried.items():
        outside.add(initial[number], last[index])
    for x, (index, _) in totals.items():
        outside.add(x, last[index])
    for x, finish, stacks in inside.deferred:
        outside.add(x, finish(*(last[index] for index in stacks)))


def _replay(
    results: Sequence[Tensor], loop: int, iteration: Tensor, before: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """A loop's body once more, at `iteration` and on the values `before`: its results, and its nodes in order."""
    new: dict[Tensor, Tensor] = {}
    body: dict[Tensor, None] = {}
    for node, owner in loops_of(ancestors(results)).items():
        if owner.loop != loop:
            continue
        if isinstance(node.op, Iteration | Carried):
            new[node] = before[node.op.number] if isinstance(node.op, Carried) else iteration
        else:
            new[node] = Tensor.make(node.op, *(new.get(x, x) for x in node.inputs))
            body[new[node]] = None
    return [new.get(x, x) for x in results], list(body)
