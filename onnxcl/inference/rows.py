"""Whether a model computes each row of a batch by itself. Only then may batches be split or joined.

The model is lowered with a symbol for the number of rows. A tensor that holds rows has that symbol in exactly one of
its sizes, so most ways to mix them show in the shapes alone.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from onnxcl.errors import Error, UnsupportedError
from onnxcl.graph.dims import Dim, Expr, Shape, Symbol, TooLong, hint, names, product, recording, same
from onnxcl.graph.dtypes import INT32, INT64
from onnxcl.graph.primitives import Cast, Constant, Conv, Gather, Input, Iota, Spec
from onnxcl.graph.recurrence import Carried, InLoop, Next, Outcome
from onnxcl.graph.searches import Latest, Merge, Scatter
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import AxisView, Broadcast, Permute, Reshape
from onnxcl.inference.interruptions import Cold, warm_only
from onnxcl.inference.source import Source
from onnxcl.operators.lower import lower
from onnxcl.operators.model import Model

_MOST_ROWS = 2**20  # well below the 2**31 - 1 that exporters write for "to the end"
_MOST_REMEMBERED = 1024  # combinations of the other sizes
_SAMPLE_COUNTS = (*range(1, 258), 1000, 4097, _MOST_ROWS)  # of rows, for which a lowering's guards must hold


class Coupling(NamedTuple):
    cause: str  # a part of a sentence
    is_certain: bool = False  # otherwise the rows could only not be followed


_FIXED = Coupling("its shapes do not hold for every number of rows")


class Rows:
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


class _Layout(NamedTuple):
    """Of a tensor with rows. Along `axis`, position `i` belongs to row `i // run % rows`."""

    axis: int
    run: int | None  # None if all rows are alike, so that any layout describes it
    is_numbering: bool = False  # each element is its own position along `axis`


class _Lost(Exception):
    def __init__(self, is_certain: bool) -> None:
        self.is_certain = is_certain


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
        layouts: dict[Tensor, _Layout | None] = {}
        for node in stage.graph.nodes:
            try:
                layouts[node] = _layout(node, [layouts[x] for x in node.inputs], rows)
            except _Lost as lost:
                return _at(model.label(node.origin[0]) if node.origin else "the model", lost.is_certain)
    if stage.hosted or not stage.is_last:
        waiting = [n for n in model.needed(value.name for value in model.outputs) if n not in stage.lowered]
        return _at(model.label(waiting[0]), is_certain=False)
    if not all(guard.holds({"rows": count}) for count in _SAMPLE_COUNTS for guard in guards):
        return _FIXED
    for name in (value.name for value in model.outputs if value.name not in batched):
        result = stage.graph.outputs.get(name)
        layout = None if result is None else layouts[result]
        if result is None or layout is None or layout.is_numbering or not same(result.shape[0], rows):
            return Coupling(f"the output {name!r} does not have a row for each row of the inputs")
    return None


def _at(label: str, is_certain: bool) -> Coupling:
    cause = f"{label} mixes the rows" if is_certain else f"the rows cannot be followed through {label}"
    return Coupling(cause, is_certain)


def _layout(node: Tensor, inputs: list[_Layout | None], rows: Expr) -> _Layout | None:
    """None for a tensor that has nothing to do with the rows."""
    op, axes = node.op, [axis for axis, size in enumerate(node.shape) if names(size)]
    if isinstance(op, Outcome):
        inputs = [inputs[op.number]]
    given = [layout for layout in inputs if layout]
    if isinstance(op, InLoop) and names(op.turns):
        raise _Lost(True)
    if _depends_on_count(node):
        raise _Lost(False)
    if not axes and not given:
        return None
    if isinstance(op, Latest | Scatter):
        raise _Lost(False)
    if len(axes) != 1 or not same(node.shape[axes[0]], _per_row(node.shape[axes[0]], rows) * rows):
        raise _Lost(True)
    (axis,) = axes

    if isinstance(op, Input):
        return _Layout(axis, 1)
    if isinstance(op, Iota):
        return _Layout(axis, None, is_numbering=True)
    if isinstance(op, Broadcast) and not given:
        return _Layout(axis, None)
    if not given:
        raise _Lost(False)
    if isinstance(op, Reshape):
        if given[0].is_numbering and not _keeps_axis(node.inputs[0].shape[given[0].axis :], node.shape[axis:]):
            raise _Lost(False)
        return given[0]._replace(axis=axis, run=_reshaped_run(given[0], node, axis, rows))
    if isinstance(op, Permute | Broadcast) or (isinstance(op, Cast) and op.dtype in (INT32, INT64)):
        return given[0]._replace(axis=axis)
    if isinstance(op, Carried | Next):  # later turns differ by row, even if the start does not
        run = _per_row(node.shape[axis], rows)
        if given[0].run not in (None, run) or given[0].is_numbering:
            raise _Lost(False)
        return _Layout(axis, run)
    if isinstance(op, AxisView) and op.axis == given[0].axis:
        raise _Lost(True)
    if (isinstance(op, Merge) and axis == 1) or (isinstance(op, Conv) and axis != 0):
        raise _Lost(True)
    if isinstance(op, Gather) and (source := inputs[0]) and 0 <= (place := source.axis - op.axis) < len(inputs) - 1:
        # Each row may pick from itself.
        index = inputs[1 + place]
        if not (index and index.is_numbering and same(node.inputs[0].shape[source.axis], node.shape[axis])):
            raise _Lost(False)
        given = [x for n, x in enumerate(inputs) if x and n != 1 + place]
    runs = {layout.run for layout in given} - {None}
    if len(runs) > 1 or any(layout.is_numbering for layout in given):
        raise _Lost(False)
    return _Layout(axis, runs.pop() if runs else None)


def _depends_on_count(node: Tensor) -> bool:
    """Whether the number of rows enters its values."""
    if isinstance(op := node.op, Constant):
        return op.value.dtype == object and any(map(names, op.value.flat))
    return isinstance(op, AxisView) and any(map(names, (getattr(op, key, 0) for key in ("start", "before", "after"))))


def _keeps_axis(before: Shape, after: Shape) -> bool:
    """Of the shapes from that axis on."""
    return same(before[0], after[0]) and same(product(before[1:]), product(after[1:]))


def _per_row(size: Dim, rows: Expr) -> int:
    return hint(size) // hint(rows)


def _reshaped_run(before: _Layout, node: Tensor, axis: int, rows: Expr) -> int | None:
    """Rows lie as far apart in memory as they did, which must still be whole steps along the axis."""
    if before.run is None:
        return None
    stride = before.run * hint(product(node.inputs[0].shape[before.axis + 1 :]))
    run, rest = divmod(stride, max(1, hint(product(node.shape[axis + 1 :]))))
    if rest or not run or _per_row(node.shape[axis], rows) % run:
        raise _Lost(True)
    return run
