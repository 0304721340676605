"""The primitives that sort, select, scatter and sum up. `compiler/expand_searches.py` picks each backend's way."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcl.graph.dims import Dim, product
from onnxcl.graph.dtypes import FLOAT64, INT32, INT64, Data
from onnxcl.graph.functions import FUNCTIONS
from onnxcl.graph.primitives import Map, Primitive, Spec, common_dtype


class Procedure(Primitive):
    """Its kernel writes in an order of its own. So other nodes can run in its loads, but none in its stores."""


@dataclass(frozen=True)
class Sort(Procedure):
    """The positions of the `count` least in each row of unsigned keys [rows, n], in order. Equal keys keep theirs.

    If it `drops` the keys that have every bit set, those get -1 for a position.
    """

    count: Dim
    drops: bool = False

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((inputs[0].shape[0], self.count), INT32)

    def evaluate(self, *inputs: Data) -> Data:
        order = np.argsort(inputs[0], stable=True)[:, : int(self.count)]
        return np.where(self.drops & (~np.take_along_axis(inputs[0], order, 1) == 0), -1, order)


@dataclass(frozen=True)
class Merge(Procedure):
    """One pass of a merge sort, from keys and their positions [rows, n] to both [2, rows, length].

    Each `ways` neighbouring sorted runs of `run` keys become one, of which the first `kept` stay.
    """

    run: Dim
    ways: int
    kept: Dim
    length: Dim

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((2, inputs[0].shape[0], self.length), common_dtype(*inputs))

    def evaluate(self, *inputs: Data) -> Data:
        keys, span, kept = inputs[0], self.ways * int(self.run), int(self.kept)
        runs = [at + np.argsort(keys[:, at : at + span], stable=True)[:, :kept] for at in range(0, keys.shape[1], span)]
        return np.stack([np.take_along_axis(x, np.concatenate(runs, 1), 1) for x in inputs])


@dataclass(frozen=True)
class Compact(Primitive):
    """The positions at which a vector is true. There are `count` of them."""

    count: Dim

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((self.count,), INT64)

    def evaluate(self, *inputs: Data) -> Data:
        return np.flatnonzero(inputs[0])


@dataclass(frozen=True)
class RunningSum(Procedure):
    """Along the middle one of three axes. One that `is_exclusive` leaves each element's own term out."""

    is_exclusive: bool

    def infer(self, *inputs: Spec) -> Spec:
        return Map("add").infer(inputs[0], inputs[0])

    def evaluate(self, *inputs: Data) -> Data:
        sums = inputs[0].cumsum(1, FLOAT64 if inputs[0].dtype.kind == "f" else inputs[0].dtype)
        return np.concatenate([np.zeros_like(sums[:, :1]), sums[:, :-1]], 1) if self.is_exclusive else sums

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return product(result.shape)


@dataclass(frozen=True)
class Latest(Procedure):
    """For each of `size` places, the last position in a vector of places that names it, or else -1."""

    size: Dim

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((self.size,), INT32)

    def evaluate(self, *inputs: Data) -> Data:
        result = np.full(int(self.size), -1)
        np.maximum.at(result, inputs[0], np.arange(inputs[0].size))
        return result


@dataclass(frozen=True)
class _Scattering(Primitive):
    """Fold updates [n, width], one after another, into x [rows, width] at rows [n], which are in range.

    Without a function the last update wins.
    """

    function: str | None

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].shape, common_dtype(inputs[0], inputs[2]))

    def evaluate(self, *inputs: Data) -> Data:
        x, rows, updates = inputs
        result = x.copy()
        if self.function is None:
            result[rows] = updates
        else:
            ufunc: Any = FUNCTIONS[self.function].numpy
            ufunc.at(result, rows, updates)
        return result


@dataclass(frozen=True)
class Scatter(_Scattering, Procedure):
    """The rows come in any order."""


@dataclass(frozen=True)
class SortedScatter(_Scattering):
    """The rows ascend. So each element can look for its own updates, and it fuses as a gather does."""


@dataclass(frozen=True)
class Suppress(Procedure):
    """Greedy non-maximum suppression: the first `count` boxes of each list that overlap no earlier survivor too much.

    The inputs are lists of boxes' numbers [batch, lists, n], the most that an intersection over a union may be, and
    the boxes' tops, bottoms, lefts and rights [batch, n]. A list ends at -1, and so does the result.
    """

    count: Dim

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((*inputs[0].shape[:2], self.count), INT32)

    def evaluate(self, *inputs: Data) -> Data:
        def area(top: Data, bottom: Data, left: Data, right: Data) -> Data:
            return np.asarray(np.maximum(bottom - top, 0) * np.maximum(right - left, 0))

        lists, threshold, *sides = inputs
        result = np.full((*lists.shape[:2], int(self.count)), -1)
        for image, number in np.ndindex(lists.shape[:2]):
            alive = lists[image, number][lists[image, number] >= 0]
            for place in range(int(self.count)):
                if not alive.size:
                    break
                result[image, number, place], alive = alive[0], alive[1:]
                a, b = ([side[image, chosen] for side in sides] for chosen in (result[image, number, place], alive))
                shared = area(*(inner(x, y) for inner, x, y in zip([np.maximum, np.minimum] * 2, a, b, strict=True)))
                alive = alive[~((shared > 0) & (shared / (area(*a) + area(*b) - shared) > threshold))]
        return result
