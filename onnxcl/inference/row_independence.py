"""Whether a model computes each row of a batch by itself. Only then may batches be split or joined.

The model is lowered with a symbol for the number of rows. Its outputs must be sharded by row, and neither that number
nor a row's place may enter their values.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from onnxcl.engine.interruptions import Cold, warm_only
from onnxcl.engine.source import Source
from onnxcl.errors import Error, UnsupportedError
from onnxcl.graph.dims import Expr, Symbol, TooLong, names, recording, same
from onnxcl.graph.primitives import Constant, Gather, Spec
from onnxcl.graph.recurrence import InLoop
from onnxcl.graph.searches import Scatter
from onnxcl.graph.sharding import Layout, Sharding
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Pad, Slice
from onnxcl.importer.lower import lower
from onnxcl.importer.model import Model

_MOST_ROWS = 2**20  # well below the 2**31 - 1 that exporters write for "to the end"
_MOST_REMEMBERED = 1024  # combinations of the other sizes
_SAMPLE_COUNTS = (*range(1, 258), 1000, 4097, _MOST_ROWS)  # of rows, for which a lowering's guards must hold


class Coupling(NamedTuple):
    """Why the rows of a batch may depend on each other."""

    cause: str  # a part of a sentence
    is_certain: bool = False  # otherwise the analysis has only lost track of the rows


_FIXED = Coupling("its shapes do not hold for every number of rows")


class RowIndependence:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._known: dict[Hashable, Coupling | None] = {}

    def coupling(self, feed: Mapping[str, Any], batched: Collection[str]) -> Coupling | None:
        """None if the rows are independent. The inputs in `batched` have equally many rows, and at least two."""
        key = frozenset((name, np.shape(x)[1:] if name in batched else np.shape(x)) for name, x in feed.items())
        known = self._known  # which another thread may replace
        if key not in known:
            if warm_only.get():  # lowering takes a while
                raise Cold
            if len(known) >= _MOST_REMEMBERED:
                known = self._known = {}
            known[key] = _coupling(self._source.model, feed, batched)
        return known[key]


def _coupling(model: Model, feed: Mapping[str, Any], batched: Collection[str]) -> Coupling | None:
    symbol = Symbol("rows", 1, _MOST_ROWS, hint=len(feed[next(iter(batched))]))
    rows = Expr({(symbol,): 1})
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
            return _coupling_at(model, node.origin, is_certain=not isinstance(node.op, Gather | Scatter))
        if stage.hosted or not stage.is_last:
            needed = model.needed(value.name for value in model.outputs)
            return _coupling_at(model, [number for number in needed if number not in stage.lowered])
        results, by_row = stage.graph.outputs, Layout(rows, 0, 1)
        for name in (value.name for value in model.outputs):
            has_rows = name in batched or (name in results and same(results[name].shape[:1], (rows,)))
            if not has_rows:
                return Coupling(f"the output {name!r} does not have a row for each row of the inputs")
        if culprit := _batch_dependent_node(sharding, [(x, by_row) for x in results.values()]):
            return _coupling_at(model, culprit.origin)
    return None if all(guard.holds({"rows": count}) for count in _SAMPLE_COUNTS for guard in guards) else _FIXED


def _coupling_at(model: Model, numbers: Sequence[int], is_certain: bool = False) -> Coupling:
    label = model.label(numbers[0]) if numbers else "the model"
    cause = f"{label} mixes the rows" if is_certain else f"the rows cannot be followed through {label}"
    return Coupling(cause, is_certain)


def _batch_dependent_node(sharding: Sharding, pending: list[tuple[Tensor, Layout | None]]) -> Tensor | None:
    """A node behind those `pending` whose values change with the batch's size, although no row's data reaches it."""
    seen = set[tuple[Tensor, str]]()
    while pending:
        node, layout = pending.pop()
        if (key := (node, str(layout))) in seen:
            continue
        seen.add(key)
        operands, own = sharding.operands(node, layout), sharding.layouts.get(node)
        is_read_across_rows = own is not None and (layout is None or not same(own, layout))
        if operands is None or is_read_across_rows or _depends_on_count(node, layout):
            return node
        reads = list(zip(node.inputs, operands, strict=True))
        if isinstance(node.op, Gather) and operands[0] is not None:
            row_index = 1 + operands[0].axis - node.op.axis  # the input with which each row picks from itself
            if 1 <= row_index < len(reads):
                del reads[row_index]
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
