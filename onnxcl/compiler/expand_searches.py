"""Choose how to sort, compact, sum up and scatter. A CPU's core goes through a row in order, and a GPU's must not."""

import numpy as np

from onnxcl.graph.algorithms import UINT32, UINT64, in_blocks
from onnxcl.graph.dims import Dim, assume, divide, hint, same, smaller
from onnxcl.graph.dtypes import INT32, INT64
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Gather, Iota
from onnxcl.graph.searches import Compact, Latest, Merge, RunningSum, Scatter, Sort, SortedScatter
from onnxcl.graph.tensor import Tensor, constant, full, iota, where
from onnxcl.plan.target import Target

_FEW_PLACES = 2**20  # up to here, one work-group scatters faster than the whole device sorts
_FIRST_WAYS, _WAYS = 128, 8  # runs that a pass merges. The first are single keys, which need no search
_LEAST_REACH = 2**13  # keys that a plan for a varying number of them can sort


def expand_searches(graph: Graph, target: Target) -> Graph:
    is_cpu = target.backend == "cpu"

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if isinstance(node.op, Sort) and not is_cpu:
            return _merge_sort(node.op, *inputs)
        if isinstance(node.op, RunningSum) and not is_cpu:
            return in_blocks("add", inputs[0], 1, exclusive=node.op.is_exclusive)
        if isinstance(node.op, Compact):
            return (_filtered if is_cpu and inputs[0].size <= 2**30 else _counted)(inputs[0], node.op.count)
        if isinstance(node.op, Scatter):
            return _scatter(node.op, inputs[0], inputs[1], inputs[2], is_cpu)
        return None

    is_needed = any(isinstance(x.op, Sort | Compact | RunningSum | Scatter) for x in graph.nodes)
    return graph.rewrite(rule) if is_needed else graph


def _merge_sort(op: Sort, keys: Tensor) -> Tensor:
    """No run keeps more keys than are wanted, so a selection of few gets shorter with each pass."""
    if keys.value is not None:
        return Tensor.make(op, keys)
    rows, length = keys.shape
    reach = length if isinstance(length, int) else max(_WAYS * hint(length), _LEAST_REACH)
    positions = iota(length, keys.dtype).broadcast_to(keys.shape)
    run: Dim = 1
    ways = span = _FIRST_WAYS
    while True:
        if span >= reach:
            assume(span - length)
            kept = left = op.count
        elif same(op.count, length):
            kept, left = span, length
        else:
            kept, (whole, rest) = smaller(span, op.count), divide(length, span)
            left = whole * kept + smaller(rest, op.count)
        both = Tensor.make(Merge(run, ways, kept, left), keys, positions)
        keys, positions = (both.slice(0, number, 1).reshape((rows, left)) for number in range(2))
        if span >= reach:
            return where((~keys).equal(0), -1, positions.cast(INT32)) if op.drops else positions.cast(INT32)
        run, ways, span = kept, _WAYS, span * _WAYS


def _filtered(mask: Tensor, count: Dim) -> Tensor:
    """A sort of equal keys only drops the others."""
    keys = where(mask, 0, constant(np.iinfo(UINT32).max, UINT32)).reshape((1, mask.size))
    return Tensor.make(Sort(count, drops=True), keys).reshape([count]).maximum(0).cast(INT64)


def _counted(mask: Tensor, count: Dim) -> Tensor:
    """Of the elements with k true ones before them, the last is itself true. Those ranks ascend."""
    ranks = in_blocks("add", mask.cast(INT32 if mask.size < 2**31 else INT64), 0, exclusive=True)
    positions = iota(mask.size).reshape((mask.size, 1))
    places = Tensor.make(SortedScatter(None), full((count + 1, 1), 0, INT64), ranks, positions)
    return places.slice(0, 0, count).reshape([count])


def _scatter(op: Scatter, x: Tensor, rows: Tensor, updates: Tensor, is_cpu: bool) -> Tensor | None:
    """Where the rows are known, their inverse is too, and only a gather is left."""
    # The greatest of ascending numbers is the last, which is how an export inverts indices.
    last_wins = op.function is None or (op.function == "max" and _ascends(updates))
    can_invert = not is_cpu or (rows.value is not None and isinstance(x.shape[0], int))
    if last_wins and can_invert and hint(x.shape[0] + rows.size) <= _FEW_PLACES:
        source = Tensor.make(Latest(x.shape[0]), rows)
        new = _pick(updates, source.maximum(0))
        return where(source.reshape((source.size, 1)) < 0, x, x.maximum(new) if op.function else new)
    if is_cpu:
        return None
    keys = rows.cast(UINT32 if x.shape[0] < 2**32 else UINT64).reshape((1, rows.size))
    order = _merge_sort(Sort(rows.size), keys).reshape(rows.shape)
    return Tensor.make(SortedScatter(op.function), x, _pick(rows, order), _pick(updates, order))


def _pick(x: Tensor, positions: Tensor) -> Tensor:
    return Tensor.make(Gather(0, is_safe=True), x, positions)


def _ascends(column: Tensor) -> bool:
    if not same(column.shape[1], 1):
        return False
    if column.value is not None:
        return bool((column.value[1:] >= column.value[:-1]).all())
    return isinstance(column.reshape([column.size]).op, Iota)
