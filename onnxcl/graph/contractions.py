"""The primitives that the compiler makes of products. Each has a kernel template of its own."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnxcl.graph.dims import Dim, Shape, product
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.graph.primitives import Primitive, Spec
from onnxcl.graph.tiles import PLAIN_UNITS, Precision, Problem, Tile

Reading: TypeAlias = Literal["along", "across"]  # which way a side's vectors lie in memory: along the sum, or across it
# When attention gives a query zeros, and not NaN: if all of its keys are masked out, or if its softmax has any NaN.
Zeros: TypeAlias = Literal["never", "if masked", "if undefined"]
Matrix: TypeAlias = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Contract(Primitive):
    """[batch, rows, taps, run] by packed [batch, panels, taps, run, tile.columns], giving [batch, rows, columns].

    The left side is a view of memory in which each run is contiguous. For a convolution that view is the image's
    windows, so addresses and padding are worked out once per row and tap, never per element. For a matrix unit,
    taps and runs are merged and cut into steps, and the right side is [batch, panels, steps, tile.columns, tile.depth].

    A GPU also reads a left side across its rows, and a right side that is not packed at all: a view of
    [batch, taps, run, columns]. A matrix unit does both or neither.
    """

    problem: Problem
    tile: Tile
    columns: Dim
    right: Reading | None = None  # None if it is packed
    is_grouped: bool = False  # whether its tiles are too few for the device, and count on sharing a launch

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((*inputs[0].shape[:2], self.columns), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        a, b = inputs
        if self.right is not None:
            b = b[:, None]
        elif self.tile.unit not in PLAIN_UNITS:
            b = b.swapaxes(3, 4)
        a = a.reshape(*a.shape[:2], -1)
        b = np.moveaxis(b, 1, 3).reshape(len(b), b.shape[2] * b.shape[3], -1)
        return a @ b[:, : a.shape[2], : self.columns]

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 2 * product(result.shape) * self.problem.taps * self.problem.run


@dataclass(frozen=True)
class Scores(Primitive):
    """Queries […, M, D] by keys […, N, D]. It exists only inside the kernel of the `Attend` that it leads to."""

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((*inputs[0].shape[:-1], inputs[1].shape[-2]), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0] @ inputs[1].swapaxes(-1, -2)

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 2 * product(result.shape) * inputs[0].shape[-1]


@dataclass(frozen=True)
class Attend(Primitive):
    """The softmax of an elementwise function of `Scores`, by the first `columns` of values […, N, E].

    A third input, of the shape of the scores, is a factor of the weights after the softmax.
    """

    operands: Precision
    columns: int
    zeros: Zeros = "never"

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((*inputs[0].shape[:-1], self.columns), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        logits, values, *factor = inputs
        peak = logits.max(-1, keepdims=True)
        powers: Data = np.exp(logits - peak)
        weights = powers / powers.sum(-1, keepdims=True)
        is_zero = {"never": False, "if masked": peak == -np.inf, "if undefined": np.isnan(weights)}[self.zeros]
        weights = np.where(is_zero, 0, weights)
        return np.asarray((weights * factor[0] if factor else weights) @ values[..., : self.columns])

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 2 * product(inputs[0].shape) * result.shape[-1]


@dataclass(frozen=True)
class Mix(Primitive):
    """[…, n, n, channels] to […, m, m, channels]: `matrix` by each square by its transpose.

    With `image`, the squares of [N, down, across, n, n, channels] tile [N, *image, channels], and may overhang it.

    Two further inputs are the factors of the direct sum that each result stands for, […, y, x, *terms] and
    [*terms, channels]. They are read only where an outlier elsewhere in the square would spoil a result.
    """

    matrix: Matrix
    image: Shape = ()

    def infer(self, *inputs: Spec) -> Spec:
        *lead, _, _, channels = inputs[0].shape
        size = len(self.matrix)
        return Spec((lead[0], *self.image, channels) if self.image else (*lead, size, size, channels), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        *lead, n, _, channels = inputs[0].shape
        m, both = len(self.matrix), np.kron(self.matrix, self.matrix).astype(FLOAT32)
        squares: Data = (both @ inputs[0].reshape(*lead, n * n, channels)).reshape(*lead, m, m, channels)
        if not self.image:
            return squares
        whole = squares.swapaxes(2, 3).reshape(lead[0], lead[1] * m, lead[2] * m, channels)
        return whole[:, : int(self.image[0]), : int(self.image[1])]

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        *lead, n, _, channels = inputs[0].shape
        return 2 * int(np.count_nonzero(self.matrix)) * (n + len(self.matrix)) * product(lead) * channels
