"""The primitives that the compiler makes of products. Each has a kernel template of its own."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnxcl.graph.dims import Dim, Shape, product
from onnxcl.graph.dtypes import FLOAT32, INT64, Data, DType
from onnxcl.graph.primitives import Primitive, Spec
from onnxcl.graph.quantized import WORD, Dequantize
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

    With `integers`, each element of the left side is a word of such numbers, and each of the right side has as many
    signed bytes. The result is the bits of an int32.
    """

    problem: Problem
    tile: Tile
    columns: Dim
    right: Reading | None = None  # None if it is packed
    is_grouped: bool = False  # whether its tiles are too few for the device, and count on sharing a launch
    integers: DType | None = None
    has_finite_weights: bool = False  # where that is known, and there is padding to skip

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((*inputs[0].shape[:2], self.columns), FLOAT32 if self.integers is None else WORD)

    def evaluate(self, *inputs: Data) -> Data:
        a, b = inputs
        if self.integers is not None:
            a = np.ascontiguousarray(a).view(self.integers).astype(INT64)
            b = np.ascontiguousarray(b[..., None]).view(np.int8).swapaxes(4, 5).reshape(*b.shape[:3], -1, b.shape[4])
        if self.right is not None:
            b = b[:, None]
        elif self.tile.unit not in PLAIN_UNITS:
            b = b.swapaxes(3, 4)
        a = a.reshape(*a.shape[:2], -1)
        b = np.moveaxis(b, 1, 3).reshape(len(b), b.shape[2] * b.shape[3], -1)
        return a @ b[:, : a.shape[2], : self.columns]

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        per_word = 1 if self.integers is None else WORD.itemsize // self.integers.itemsize
        return 2 * product(result.shape) * self.problem.terms * per_word


@dataclass(frozen=True)
class PanelProduct(Primitive):
    """On a CPU: [rows, terms] by packed weights, which lie in panels of columns, giving [rows, columns].

    The next three inputs are those of `weights`, as [panels, words or blocks, columns of a panel]. A left side of
    bytes comes with two more, [rows, pieces]: the scale of each piece of a row, and the sum of the piece.
    """

    weights: Dequantize
    columns: int

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((inputs[0].shape[0], self.columns), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        left = inputs[0]
        if len(inputs) > 4:
            left = left * np.repeat(inputs[4], left.shape[1] // inputs[4].shape[1], 1)
        rows = (x.swapaxes(1, 2).reshape(-1, x.shape[1]) if x.ndim else x for x in inputs[1:4])
        return left @ self.weights.evaluate(*rows)[: self.columns].T

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 2 * product(result.shape) * self.weights.length


@dataclass(frozen=True)
class MatrixVector(Primitive):
    """On a GPU: a few rows by packed weights, whose three inputs follow, giving [rows, columns].

    The rows are [rows, quads of a step, steps, 4]. A fifth input is the gain of an RMS norm, which the rows go
    through first. Any terms beyond `normed` are zeros.
    """

    weights: Dequantize
    normed: int = 0
    epsilon: float = 0

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((inputs[0].shape[0], inputs[1].shape[0]), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        left, *gain = (x.swapaxes(1, 2).reshape(len(x), -1) for x in (inputs[0], *inputs[4:]))
        if self.normed:
            left = left * gain[0] / np.sqrt((left * left).sum(1, keepdims=True) / self.normed + self.epsilon)
        return np.asarray(left @ self.weights.evaluate(*inputs[1:4]).T)

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 2 * product(result.shape) * self.weights.length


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
class AttendInParts(Attend):
    """For a few queries, which alone would leave most cores idle: attention to each of `parts` runs of `keys` keys.

    It gives […, parts, M, E + tail]: the weighted sums of the values, then the greatest logit, from which the weights
    are measured, and then the sum of the weights.
    """

    parts: Dim = 1
    keys: Dim = 1
    tail: int = 2

    def infer(self, *inputs: Spec) -> Spec:
        *batch, rows, _ = inputs[0].shape
        return Spec((*batch, self.parts, rows, inputs[1].shape[-1] + self.tail), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        (logits, values), results = inputs, []
        for part in range(int(self.parts)):
            own = slice(part * int(self.keys), (part + 1) * int(self.keys))
            peak = logits[..., own].max(-1, keepdims=True, initial=-np.inf)
            powers = np.exp(logits[..., own] - np.where(peak == -np.inf, 0, peak))
            totals = powers.sum(-1, keepdims=True).repeat(self.tail - 1, -1)
            results.append(np.concatenate([powers @ values[..., own, :], peak, totals], -1))
        return np.stack(results, -3)

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 2 * product(inputs[0].shape) * self.columns


@dataclass(frozen=True)
class JoinParts(Primitive):
    """The result of attention, from that of an `AttendInParts` with the same attributes."""

    columns: int
    zeros: Zeros
    tail: int

    def infer(self, *inputs: Spec) -> Spec:
        *batch, _, rows, _ = inputs[0].shape
        return Spec((*batch, rows, self.columns), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        sums, peaks, totals = inputs[0], *np.moveaxis(inputs[0][..., -self.tail :, None], -2, 0)[:2]
        peak = peaks.max(-3, keepdims=True)
        weights = np.exp(peaks - np.where(peak == -np.inf, 0, peak))
        total = (weights * totals).sum(-3)
        is_zero = {"never": False, "if masked": total == 0, "if undefined": ~(total > 0)}[self.zeros]
        return np.where(is_zero, 0, (weights * sums[..., : self.columns]).sum(-3) / total)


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
