"""Whether a model computes each row of a batch by itself. Only then may batches be split or joined.

The model is lowered with a symbol for the number of rows. Its outputs must be sharded by row, and neither that number
nor a row's place may enter their values.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from onnxcl.engine.interruptions import Cold, warm_only
from onnxcl.engine.source import Source
from onnxcl.errors import Error, UnsupportedError
from onnxcl.graph.dims import Expr, Symbol, TooLong, names, recording, same
from onnxcl.graph.primitives import Constant, Gather, Spec
from onnxcl.graph.recurrence import InLoop
from onnxcl.graph.searches import Latest, Scatter
from onnxcl.graph.sharding import Layout, Sharding
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Pad, Slice
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model

_MOST_ROWS = 2**20  # well below the 2**31 - 1 that exporters write for "to the end"
_MOST_REMEMBERED = 1024  # combinations of the other sizes
_SAMPLE_COUNTS = (*range(1, 258), 1000, 4097, _MOST_ROWS)  # of rows, for which a lowering's guards must hold


class Coupling(NamedTuple):
    cause: str  # a part of a sentence
    is_certain: bool = False  # otherwise the rows could only not be followed


_FIXED = Coupling("its shapes do not hold for every number of rows")


class RowIndependence:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._known: dict[Hashable, Coupling | None] = {}

    def coupling(self, feed: Mapping[str, Any], batched: Collection[str]) -> Coupling | None:
        """None if the rows are independent. The inputs in `batched` hold the same two or more on their first axis."""
        key = frozenset((name, np.shape(x)[1:] if name in batched else np.shape(x)) for name, x in feed.items())
        if key not in (known := self._known):
            if warm_only.get():  # lowering takes a while
                raise Cold
            if len(known) >= _MOST_REMEMBERED:
                known = self._known = {}
            known[key] = _coupling(self._source.model, feed, batched)
        return known[key]


def _coupling(model: Model, feed: Mapping[str, Any], batched: Collection[str]) -> Coupling | None:
    rows = Expr({(Symbol("rows", 1, _MOST_ROWS, hint=len(feed[next(iter(batched))])),): 1})
    specs: dict[str, Spec | None] = dict.fromkeys(feed)
    for name, x in feed.items():
        if isinstance(x, np.ndarray):
            specs[name] = Spec((rows, *x.shape[1:]) if name in batched else x.shape, x.dtype)

    def read(name: str, as_sizes: bool) -> NoReturn:
        raise UnsupportedError("its shapes depend on data")

    with recording() as guards:
        try:
            stage = lower(model, specs, read)
        except (Error, TooLong):
            return _FIXED
        sharding = Sharding(stage.graph.nodes, rows, batched, (), lambda _: False)
        if node := next(iter(sharding.coupled), None):
            return _at(model, node.origin, is_certain=not isinstance(node.op, Gather | Latest | Scatter))
        if stage.hosted or not stage.is_last:
            needed = model.needed(value.name for value in model.outputs)
            return _at(model, [number for number in needed if number not in stage.lowered])
        results, by_row = stage.graph.outputs, Layout(rows, 0, 1)
        for name in (value.name for value in model.outputs if value.name not in batched):
            if name not in results or not same(results[name].shape[:1], (rows,)):
                return Coupling(f"the output {name!r} does not have a row for each row of the inputs")
        if culprit := _knows_the_batch(sharding, [(x, by_row) for x in results.values()]):
            return _at(model, culprit.origin)
    return None if all(guard.holds({"rows": count}) for count in _SAMPLE_COUNTS for guard in guards) else _FIXED


def _at(model: Model, numbers: Sequence[int], is_certain: bool = False) -> Coupling:
    label = model.label(numbers[0]) if numbers else "the model"
    cause = f"{label} mixes the rows" if is_certain else f"the rows cannot be followed through {label}"
    return Coupling(cause, is_certain)


def _knows_the_batch(sharding: Sharding, pending: list[tuple[Tensor, Layout | None]]) -> Tensor | None:
    """A node behind those `pending` that would be another in a smaller batch, although no row's data reaches it."""
    seen = set[tuple[Tensor, str]]()
    while pending:
        node, layout = pending.pop()
        if (key := (node, str(layout))) in seen:
            continue
        seen.add(key)
        operands, own = sharding.operands(node, layout), sharding.layouts.get(node)
        if operands is None or (own and not (layout and same(own, layout))) or _depends_on_count(node, layout):
            return node
        reads = list(zip(node.inputs, operands, strict=True))
        if isinstance(node.op, Gather) and (source := operands[0]) and 0 <= source.axis - node.op.axis < len(reads) - 1:
            del reads[1 + source.axis - node.op.axis]  # the numbers with which each row picks from itself
        pending += reads
    return None


def _depends_on_count(node: Tensor, layout: Layout | None) -> bool:
    op, axis = node.op, layout.axis if layout else None
    sizes = [size for n, size in enumerate(node.shape) if n != axis]
    if isinstance(op, Constant) and op.value.dtype == object:
        sizes += op.value.flat
    elif isinstance(op, InLoop):
        sizes.append(op.iterations)
    elif isinstance(op, Slice | Pad) and op.axis != axis:
        sizes.append(op.start if isinstance(op, Slice) else op.before)
    return any(map(names, sizes))
