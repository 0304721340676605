"""The primitives behind sorting and scattering. Those that search sorted keys fuse, as a gather does."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import INT32, Data
from onnxcl.graph.functions import FUNCTIONS
from onnxcl.graph.primitives import Primitive, Spec, common_dtype


@dataclass(frozen=True)
class Merge(Primitive):
    """One step of a merge sort: the source of each element when neighbouring sorted runs merge in pairs.

    The inputs are keys [rows, n] and the runs' length. Equal keys keep their order. NaN is greater than any number.
    """

    descending: bool

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].shape, INT32)

    def evaluate(self, *inputs: Data) -> Data:
        keys, width = inputs[0], 2 * int(inputs[1])
        ranks = np.unique(keys, return_inverse=True)[1].reshape(keys.shape) * (-1 if self.descending else 1)
        runs = range(0, keys.shape[1], width)
        return np.concatenate([start + np.argsort(ranks[:, start : start + width], stable=True) for start in runs], 1)


@dataclass(frozen=True)
class Latest(Primitive):
    """For each of `size` places, the last position in a vector of places that names it, or else -1."""

    size: Dim

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((self.size,), INT32)

    def evaluate(self, *inputs: Data) -> Data:
        result = np.full(int(self.size), -1)
        np.maximum.at(result, inputs[0], np.arange(inputs[0].size))
        return result


@dataclass(frozen=True)
class Scatter(Primitive):
    """Fold updates [n, width], one after another, into x [rows, width] at ascending rows [n].

    Without a function the last update wins. Each element looks for its own updates, so there are no atomics.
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
