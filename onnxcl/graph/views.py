"""Views: primitives that read one tensor in another order. They cost index arithmetic, and no memory."""

from dataclasses import dataclass

import numpy as np

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, Shape, divide, hint, product, same
from onnxcl.graph.dtypes import Data, DType
from onnxcl.graph.indexing import reindex
from onnxcl.graph.primitives import Rearrangement, Spec, broadcast_shapes, replaced, window_count

_WIDEST = 2**24  # a window costs time but no memory, so nothing else bounds it


class View(Rearrangement):
    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.reshaped(inputs[0].shape), inputs[0].dtype)

    def reshaped(self, shape: Shape) -> Shape:
        """The view's shape, given that of its input."""
        raise NotImplementedError

    def source(self, index: Shape, shape: Shape) -> Shape:
        """The index into the input, of `shape`, that the view's `index` reads."""
        raise NotImplementedError

    def conditions(self, index: Shape, shape: Shape) -> list[Dim]:
        """Values that are all at least zero exactly where `index` reads the input, rather than a filler."""
        return []


@dataclass(frozen=True)
class Permute(View):
    order: tuple[int, ...]

    def reshaped(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order)

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0].transpose(self.order)

    def source(self, index: Shape, shape: Shape) -> Shape:
        return tuple(index[axis] for axis in inverse(self.order))


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def reshaped(self, shape: Shape) -> Shape:
        if any(size < 0 for size in self.shape) or product(shape) != product(self.shape):
            raise ModelError(f"shape {shape} cannot become {self.shape}")
        return self.shape

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0].reshape(self.shape)

    def source(self, index: Shape, shape: Shape) -> Shape:
        return reindex(index, self.shape, shape)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeat the axes of size 1. The rank stays."""

    shape: Shape

    def reshaped(self, shape: Shape) -> Shape:
        if any(size < 0 for size in self.shape) or broadcast_shapes(self.shape, shape) != self.shape:
            raise ModelError(f"shape {shape} does not broadcast to {self.shape}")
        return self.shape

    def evaluate(self, *inputs: Data) -> Data:
        return np.broadcast_to(inputs[0], tuple(map(int, self.shape)))

    def source(self, index: Shape, shape: Shape) -> Shape:
        return broadcast_index(index, shape)


@dataclass(frozen=True)
class AxisView(View):
    """A view that changes one axis."""

    axis: int


@dataclass(frozen=True)
class Slice(AxisView):
    """`size` elements from `start` on, `step` apart. The step may be negative."""

    start: Dim
    size: Dim
    step: int = 1

    def reshaped(self, shape: Shape) -> Shape:
        ends = (self.start, self.start + (self.size - 1) * self.step)
        if self.size < 0 or (self.size > 0 and not all(0 <= end < shape[self.axis] for end in ends)):
            raise ModelError(f"{self.size} elements from {self.start} do not fit axis {self.axis} of shape {shape}")
        return replaced(shape, self.axis, self.size)

    def evaluate(self, *inputs: Data) -> Data:
        return np.take(inputs[0], int(self.start) + np.arange(int(self.size)) * self.step, self.axis)

    def source(self, index: Shape, shape: Shape) -> Shape:
        return replaced(index, self.axis, self.start + index[self.axis] * self.step)


@dataclass(frozen=True)
class Pad(AxisView):
    """Put `before` and `after` fillers around an axis, and its own elements `step` apart."""

    before: Dim
    after: Dim
    step: int = 1
    fill: float = 0

    def reshaped(self, shape: Shape) -> Shape:
        if self.before < 0 or self.after < 0 or self.step < 1:
            raise ModelError(f"padding of {self.before} and {self.after} with a step of {self.step} is not possible")
        return replaced(shape, self.axis, self.before + self._span(shape) + self.after)

    def evaluate(self, *inputs: Data) -> Data:
        (x,) = inputs
        result = np.full(self.reshaped(x.shape), self.fill, x.dtype)
        inside = slice(self.before, self.before + self._span(x.shape), self.step)
        result.swapaxes(0, self.axis)[inside] = x.swapaxes(0, self.axis)
        return result

    def source(self, index: Shape, shape: Shape) -> Shape:
        return replaced(index, self.axis, divide(index[self.axis] - self.before, self.step)[0])

    def conditions(self, index: Shape, shape: Shape) -> list[Dim]:
        position = index[self.axis] - self.before
        return [
            0 if same(self.before, 0) else position,
            0 if same(self.after, 0) else self._span(shape) - 1 - position,
            -divide(position, self.step)[1],
        ]

    def from_nothing(self, dtype: DType) -> float:
        return self.fill

    def _span(self, shape: Shape) -> Dim:
        return 0 if same(shape[self.axis], 0) else (shape[self.axis] - 1) * self.step + 1


@dataclass(frozen=True)
class Window(AxisView):
    """Turn one axis into two: which window, and the position inside it."""

    size: Dim
    stride: int = 1
    dilation: int = 1

    def reshaped(self, shape: Shape) -> Shape:
        if self.size < 1 or self.stride < 1 or self.dilation < 1:
            raise ModelError("a window's size, stride and dilation must be positive")
        if hint(self.size) > _WIDEST:
            raise ModelError(f"a window of {hint(self.size):,} is beyond the limit of {_WIDEST:,}")
        count = window_count(shape[self.axis], self.size, self.stride, self.dilation)
        return replaced(shape, self.axis, count, self.size)

    def evaluate(self, *inputs: Data) -> Data:
        starts = np.arange(int(self.reshaped(inputs[0].shape)[self.axis])) * self.stride
        return np.take(inputs[0], starts[:, None] + np.arange(int(self.size)) * self.dilation, self.axis)

    def source(self, index: Shape, shape: Shape) -> Shape:
        position = index[self.axis] * self.stride + index[self.axis + 1] * self.dilation
        return (*index[: self.axis], position, *index[self.axis + 2 :])


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """The index into a tensor of `shape` that is broadcast to the one that `index` belongs to."""
    return tuple(0 if same(size, 1) else i for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))
