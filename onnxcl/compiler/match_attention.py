"""Recognise attention, however it is spelled: a product, an elementwise function, a softmax, and another product.

Exports reshape and transpose between those steps. So one symbolic element of the weights is followed back through
them, and must arrive at the same batch, query and key of the scores.
"""

import math
from collections import Counter
from typing import NamedTuple

from onnxcl.graph.contractions import Zeros
from onnxcl.graph.dims import Shape, index_symbol, names, product, same
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.indexing import flatten, unflatten
from onnxcl.graph.primitives import Cast, Map, MatMul, Reduce
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Permute, Reshape, View

_STEPS = 12  # nodes between the scores and the softmax


class Arranged(NamedTuple):
    """A tensor, and the views that bring it into the order of the weights."""

    tensor: Tensor
    shape: Shape  # to which it is broadcast first
    views: tuple[View, ...]


class Mask(NamedTuple):
    """A condition by which weights are replaced with zeros, after the softmax."""

    condition: Arranged
    keeps_if: bool
    key_axis: int  # of the condition's own tensor


class Match(NamedTuple):
    scores: Tensor
    has_keys_first: bool  # whether `scores` is a product of keys by queries
    logits: Arranged
    factor: Arranged | None  # of the weights, after the softmax
    mask: Mask | None  # in place of a factor
    zeros: Zeros
    has_values_first: bool  # whether the second product is of values by weights


def match_attention(node: Tensor, uses: Counter[Tensor]) -> Match | None:
    """`node` would be the second product."""
    if not isinstance(node.op, MatMul):
        return None
    return _Matcher(node, uses, has_values_first=False).match() or _Matcher(node, uses, has_values_first=True).match()


class _Matcher:
    def __init__(self, node: Tensor, uses: Counter[Tensor], *, has_values_first: bool) -> None:
        self.uses, self.has_values_first = uses, has_values_first
        self.weights, self.batch = node.inputs[1 if has_values_first else 0], node.shape[:-2]
        self.rows, self.length = _swapped(self.weights.shape, has_values_first)[-2:]

    def match(self) -> Match | None:
        if self.uses[self.weights] != 1 or not same(self.weights.shape[:-2], self.batch):
            return None
        (node, views), factor = self._behind_views(self.weights, ()), None
        if (mask := self._mask(node, views)) is not None:
            node, views = self._behind_views(node.inputs[1 if mask.keeps_if else 2], views)
        elif node.op == Map("mul") and self.uses[node] == 1:
            for weights, other in (node.inputs, node.inputs[::-1]):
                if same(weights.shape, node.shape) and self._softmax(self._behind_views(weights, ())[0]):
                    factor = Arranged(other, node.shape, views)
                    node, views = self._behind_views(weights, views)
                    break
        if (softmax := self._softmax(node)) is None:
            return None
        logits, axis, zeros = softmax
        index = self._index(logits, views)
        if not same(index[axis], self._element()[-1]) or "j" in names(sum(index[:axis] + index[axis + 1 :])):
            return None
        if (found := self._scores(logits, index, _STEPS)) is None:
            return None
        return Match(*found, Arranged(logits, logits.shape, views), factor, mask, zeros, self.has_values_first)

    def _mask(self, node: Tensor, views: tuple[View, ...]) -> Mask | None:
        if node.op != Map("where") or self.uses[node] != 1:
            return None
        condition, yes, no = node.inputs
        keeps_if = _is(no, 0)
        weights, other = (yes, no) if keeps_if else (no, yes)
        if not (_is(other, 0) and same(weights.shape, node.shape) and condition.rank == node.rank):
            return None
        if not self._softmax(self._behind_views(weights, ())[0]):
            return None
        axes = [axis for axis, place in enumerate(self._index(node, views)) if same(place, self._element()[-1])]
        return Mask(Arranged(condition, node.shape, views), keeps_if, axes[0]) if len(axes) == 1 else None

    def _element(self) -> Shape:
        batch = unflatten(index_symbol("g", product(self.batch)), self.batch)
        return (*batch, index_symbol("m", self.rows), index_symbol("j", self.length))

    def _index(self, x: Tensor, views: tuple[View, ...]) -> Shape:
        """Where the element lies in `x`."""
        shapes = [x.shape]
        for view in views[:-1]:
            shapes.append(view.reshaped(shapes[-1]))
        index = _swapped(self._element(), self.has_values_first)
        for view, shape in zip(reversed(views), reversed(shapes), strict=False):
            index = view.source(index, shape)
        return index

    def _behind_views(self, node: Tensor, views: tuple[View, ...]) -> tuple[Tensor, tuple[View, ...]]:
        while self.uses[node] == 1 and (isinstance(node.op, Reshape | Permute) or self._is_mild_cast(node)):
            if isinstance(node.op, View):
                views = (node.op, *views)
            (node,) = node.inputs
        return node, views

    def _is_mild_cast(self, node: Tensor) -> bool:
        """Whether the kernel may leave it out. A cast to a type that the product does not need is meant to round."""
        return isinstance(node.op, Cast) and node.dtype in (FLOAT32, self.weights.dtype)

    def _softmax(self, node: Tensor) -> tuple[Tensor, int, Zeros] | None:
        """Its input and its axis, if `node` is a softmax of which nothing else reads a part."""
        uses = self.uses
        zeros: Zeros = "never"
        if uses[node] != 1:
            return None
        if (weights := _without_nan(node)) is not None:
            is_nan = node.inputs[0]
            if uses[weights] != 3 or uses[is_nan] != 1 or uses[is_nan.inputs[0]] != 1:
                return None
            node, zeros = weights.inputs[0] if self._is_mild_cast(weights) else weights, "if undefined"
            if node is not weights and uses[node] != 1:
                return None
        if node.op != Map("div") or node.inputs[0].op != Map("exp") or node.inputs[0].inputs[0].op != Map("sub"):
            return None
        powers, total = node.inputs
        (shifted,) = powers.inputs
        x, peak = shifted.inputs
        private, peak_uses = [shifted, total], 1
        if peak.op == total.op == Map("where"):  # as the operator Attention has it, for a query that sees no key
            (is_blind, zero, own_peak), (also_blind, one, total) = peak.inputs, total.inputs
            is_test = is_blind.op == Map("equal") and is_blind.inputs[0] is own_peak and is_blind is also_blind
            if not (is_test and _is(is_blind.inputs[1], -math.inf) and _is(zero, 0) and _is(one, 1)):
                return None
            if uses[is_blind] != 2:
                return None
            private, peak, peak_uses = [*private, peak, total], own_peak, 2
            zeros = "if masked" if zeros == "never" else zeros
        if not isinstance(total.op, Reduce) or len(total.op.axes) != 1:
            return None
        is_total = total.op.function == "add" and total.inputs == (powers,)
        is_peak = peak.op == Reduce("max", total.op.axes) and peak.inputs == (x,)
        is_private = uses[x] == uses[powers] == 2 and uses[peak] == peak_uses and all(uses[y] == 1 for y in private)
        return (x, total.op.axes[0], zeros) if is_total and is_peak and is_private else None

    def _scores(self, node: Tensor, index: Shape, steps: int) -> tuple[Tensor, bool] | None:
        """The product that `node` is an elementwise function of, if nothing else reads it or a step on the way."""
        if isinstance(node.op, MatMul):
            *batch, m, j = self._element()
            if not same(product(node.shape[:-2]), product(self.batch)):
                return None
            if not same(flatten(index[:-2], node.shape[:-2]), flatten(tuple(batch), self.batch)):
                return None
            for has_keys_first in (False, True):
                sizes, place = _swapped(node.shape, has_keys_first)[-2:], _swapped(index, has_keys_first)[-2:]
                if same(sizes, (self.rows, self.length)) and same(place, (m, j)):
                    return node, has_keys_first
            return None
        if steps and isinstance(node.op, Reshape | Permute) and self.uses[node.inputs[0]] == 1:
            return self._scores(node.inputs[0], node.op.source(index, node.inputs[0].shape), steps - 1)
        if not steps or not isinstance(node.op, Map | Cast):
            return None
        own = (x for x in node.inputs if self.uses[x] == 1 and same(x.shape, node.shape))
        return next(filter(None, (self._scores(x, index, steps - 1) for x in own)), None)


def _swapped(shape: Shape, is_due: bool) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if is_due else shape


def _is(node: Tensor, number: float) -> bool:
    return node.value is not None and node.value.size == 1 and node.value.item() == number


def _without_nan(node: Tensor) -> Tensor | None:
    """`x`, if `node` is `where(isnan(x), 0, x)`, which PyTorch writes behind a softmax."""
    if node.op != Map("where"):
        return None
    is_nan, zero, x = node.inputs
    is_test = is_nan.op == Map("not") and is_nan.inputs[0].op == Map("equal") and is_nan.inputs[0].inputs == (x, x)
    return x if is_test and _is(zero, 0) else None
