"""Loops whose trip count is known on entry. A loop's body is ordinary nodes, so every pass handles it as it is.

A node runs in each iteration if it depends on an `Iteration` or a `Carried`; all others are thereby hoisted. Each
carried value has one buffer of slots: `Start` writes the first, an iteration reads one and writes the `Next`, and
`Outcome` reads the last or, if they are kept, all but the first.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from onnxcl.errors import UnsupportedError
from onnxcl.graph.dims import Dim, divide, index_symbol, product
from onnxcl.graph.dtypes import INT32
from onnxcl.graph.node import Node
from onnxcl.graph.primitives import Copy, Primitive, Spec

ITERATION = "iteration"  # the symbol that counts a loop's iterations
N = TypeVar("N", bound=Node)


@dataclass(frozen=True, kw_only=True)
class InLoop(Primitive):
    loop: int
    iterations: Dim
    folds: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class Iteration(InLoop):
    """The number of the current iteration."""

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((), INT32)


@dataclass(frozen=True, kw_only=True)
class Slot(InLoop):
    """A tensor that lives in the buffer of the loop's carried value `number`."""

    number: int
    kept: bool  # whether every iteration's value stays; otherwise two slots alternate

    def infer(self, *inputs: Spec) -> Spec:
        return inputs[0]

    @property
    def slots(self) -> Dim:
        return self.iterations + 1 if self.kept else 2

    def offset(self, spec: Spec) -> Dim:
        """Where in the buffer the tensor starts, in elements."""
        return 0

    def _after(self, iterations: Dim, spec: Spec) -> Dim:
        slot = iterations if self.kept else divide(iterations, 2)[1]
        return slot * product(spec.shape)


@dataclass(frozen=True, kw_only=True)
class Start(Slot, Copy):
    """The value before the first iteration."""


@dataclass(frozen=True, kw_only=True)
class Carried(Slot):
    """The value at the start of an iteration. Its input is the `Start`."""

    def offset(self, spec: Spec) -> Dim:
        return self._after(index_symbol(ITERATION, self.iterations), spec)


@dataclass(frozen=True, kw_only=True)
class Next(Slot, Copy):
    """The value at the end of an iteration."""

    def offset(self, spec: Spec) -> Dim:
        return self._after(index_symbol(ITERATION, self.iterations) + 1, spec)


@dataclass(frozen=True, kw_only=True)
class Outcome(Slot):
    """The value after the last iteration or, if kept, after each. Its inputs are each `Next`, then each `Start`."""

    def infer(self, *inputs: Spec) -> Spec:
        shape, dtype = inputs[self.number]
        return Spec((self.iterations, *shape) if self.kept else shape, dtype)

    def offset(self, spec: Spec) -> Dim:
        return product(spec.shape[1:]) if self.kept else self._after(self.iterations, spec)


def loops_of(nodes: Iterable[N]) -> dict[N, Iteration]:
    """For each node that runs in every iteration of a loop, that loop. `nodes` come after their inputs."""
    loops: dict[N, Iteration] = {}
    for node in nodes:
        op, inside = node.op, [loops[x] for x in node.inputs if x in loops]
        if isinstance(op, Iteration | Carried | Next):
            inside.append(Iteration(loop=op.loop, iterations=op.iterations))
        if any(loop.loop != inside[0].loop for loop in inside) or (inside and isinstance(op, Start)):
            raise UnsupportedError("it needs a loop inside a loop")
        if inside and not isinstance(op, Outcome):
            loops[node] = inside[0]
    return loops
