"""Outputs that are an input with some positions added or replaced, as a KV cache is. Donated, they share its memory."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from onnxcl.graph.dims import Dim, ceil_div, hint, product, same
from onnxcl.graph.dtypes import INT32, Data
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import current_scope
from onnxcl.graph.primitives import Concat, Input, Primitive, Spec, replaced
from onnxcl.graph.tensor import Tensor, iota

_ROOM = 256  # positions that a cache gains at a time. Moving it then costs a hundredth of reading it meanwhile
_MOST_SPARE = 2**26  # bytes, since a position may also be a whole image


@dataclass(frozen=True)
class Write(Primitive):
    """Put the second input into the first one's own memory, at the positions along `axis` that the third gives.

    Only the first `length` positions count. The rest is room to grow.
    """

    folds: ClassVar[bool] = False
    axis: int
    length: Dim

    def infer(self, *inputs: Spec) -> Spec:
        return inputs[0]

    def evaluate(self, *inputs: Data) -> Data:
        result, new, positions = inputs[0].copy(), *inputs[1:]
        np.put_along_axis(result, np.broadcast_to(positions, new.shape), new, self.axis)
        return result


class Update(NamedTuple):
    """`old`, grown with zeros as far as needed, with `new` at `positions`. Those have its rank, and are in range."""

    old: Tensor
    new: Tensor
    positions: Tensor
    axis: int


def as_update(result: Tensor, update: Update) -> Tensor:
    """`result`, which a lowering has computed into new memory, with a note of how it could be done in place."""
    current_scope().updates[result] = update
    return result


def write_in_place(graph: Graph, donated: Collection[str], noted: Mapping[Tensor, Update]) -> Graph:
    """Each output that is an update of a donated input becomes a `Write`, if nothing else needs the input."""
    results = set(graph.outputs.values())
    found = {x: update for x in graph.nodes if x in results and (update := noted.get(x) or _appending(x))}
    found = {x: update for x, update in found.items() if hint(update.new.size)}
    writers = Counter(update.old for update in found.values())
    names = {x: name for name, x in graph.inputs.items() if name in donated and writers[x] == 1}
    found = {x: update for x, update in found.items() if update.old in names}
    while found:
        rewritten, written = _with_writes(graph, found)
        read = {x.op.name for x in rewritten.nodes if isinstance(x.op, Input) and x not in written}
        safe = {x: update for x, update in found.items() if names[update.old] not in read}
        if len(safe) == len(found):
            return rewritten
        found = safe
    return graph


def _appending(x: Tensor) -> Update | None:
    if not isinstance(x.op, Concat) or len(x.inputs) != 2:
        return None
    (old, new), axis = x.inputs, x.op.axis
    positions = iota(new.shape[axis], INT32) + old.shape[axis]
    return Update(old, new, positions.reshape(replaced((1,) * x.rank, axis, new.shape[axis])), axis)


def _with_writes(graph: Graph, updates: Mapping[Tensor, Update]) -> tuple[Graph, set[Tensor]]:
    """The graph, and the inputs that it writes into."""
    built: dict[Tensor, Tensor] = {}
    writes: dict[Tensor, Tensor] = {}

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor:
        if node not in updates:
            return built.setdefault(node, Tensor.make(node.op, *inputs))
        old, new, positions, axis = updates[node]
        assert isinstance(old.op, Input)
        length = node.shape[axis]
        position_bytes = hint(product(replaced(new.shape, axis, 1))) * new.dtype.itemsize
        step = max(min(_ROOM, _MOST_SPARE // position_bytes), 1)
        room = length if same(length, old.shape[axis]) else ceil_div(length, step) * step
        shape = replaced(built[new].shape, axis, room)
        # A node of its own, so that any other reader of the input shows.
        memory = Tensor(Input(old.op.name, shape, old.dtype), (), Spec(shape, old.dtype), ())
        writes[node] = Tensor.make(Write(axis, length), memory, built[new], built[positions])
        return built.setdefault(node, writes[node].slice(axis, 0, length))

    # The parts of an update come first, although its own way of computing it may not read them.
    parts = {f"\0{n}.{place}": x for n, update in enumerate(updates.values()) for place, x in enumerate(update[1:3])}
    whole = Graph(parts | graph.outputs).rewrite(rule)
    outputs = {name: whole.outputs[name] for name in graph.outputs}
    first_names = {x: name for name, x in reversed(graph.outputs.items())}
    outputs |= {first_names[x]: write for x, write in writes.items()}
    return Graph(outputs), {write.inputs[0] for write in writes.values()}
