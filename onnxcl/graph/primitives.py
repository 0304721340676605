"""The primitives that compute. Each keeps its shape rule (`infer`) and its NumPy rule (`evaluate`) side by side.

The NumPy rules fold constants and are the reference in tests. They never stand in for the device on a model's data.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dims import Dim, Shape, product, same
from onnxcl.graph.dtypes import BOOL, INT64, Data, DType, element, extremes, is_integer, widened
from onnxcl.graph.functions import FUNCTIONS

ENTROPY = "\0entropy"  # the input that the runtime supplies itself: the call's number, and two random words


class Spec(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Primitive:
    folds: ClassVar[bool] = True  # whether known inputs make the result known

    def infer(self, *inputs: Spec) -> Spec:
        """The result's shape and type. Raises ModelError when the inputs do not fit."""
        raise NotImplementedError

    def evaluate(self, *inputs: Data) -> Data:
        """The result, in any type that converts to the right one. 16-bit floats arrive as float32."""
        raise NotImplementedError

    def evaluate_sizes(self, *inputs: Data) -> Data | None:
        """The same on object arrays of symbolic sizes, or None to leave the work to the device."""
        return None

    def from_nothing(self, dtype: DType) -> float:
        """What fills the result when an input is empty and the result is not."""
        return 0

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return 0


class Rearrangement(Primitive):
    """A primitive that only moves elements, so that its NumPy rule suits symbolic sizes too."""

    def evaluate_sizes(self, *inputs: Data) -> Data | None:
        return self.evaluate(*inputs)


@dataclass(frozen=True)
class Input(Primitive):
    folds: ClassVar[bool] = False
    name: str
    shape: Shape
    dtype: DType

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, self.dtype)


@dataclass(frozen=True)
class Constant(Primitive):
    """A known value. An object array holds symbolic sizes: the result of arithmetic on shapes."""

    value: Data = field(compare=False)
    dtype: DType
    identity: object  # what small constants are compared by; large ones are never compared by their contents

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.value.shape, self.dtype)

    def evaluate(self, *inputs: Data) -> Data:
        return self.value


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, … `size - 1`."""

    size: Dim
    dtype: DType = INT64

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((self.size,), self.dtype)

    def evaluate(self, *inputs: Data) -> Data:
        return np.arange(int(self.size))


@dataclass(frozen=True)
class Map(Primitive):
    """A scalar function of tensors that have one rank, or are scalars. Axes of size 1 broadcast."""

    function: str

    def infer(self, *inputs: Spec) -> Spec:
        values = inputs[1:] if self.function == "where" else inputs
        dtype = common_dtype(*values)
        if element(dtype).kind not in FUNCTIONS[self.function].c:
            raise ModelError(f"{self.function} does not take {dtype} values")
        if self.function == "where" and inputs[0].dtype != BOOL:
            raise ModelError(f"the condition is {inputs[0].dtype}, not bool")
        shape = broadcast_shapes(*(x.shape for x in inputs))
        return Spec(shape, BOOL if FUNCTIONS[self.function].predicate else dtype)

    def evaluate(self, *inputs: Data) -> Data:
        return np.asarray(FUNCTIONS[self.function].numpy(*inputs))

    def evaluate_sizes(self, *inputs: Data) -> Data | None:
        rule = FUNCTIONS[self.function].sizes
        return None if rule is None else np.asarray(np.frompyfunc(rule, len(inputs), 1)(*inputs), object)

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return product(result.shape)


@dataclass(frozen=True)
class Cast(Primitive):
    """Floats round towards zero on their way to integers; whatever is not zero is true.

    Unless it `rounds`, it only names the type: the value may keep the range and the precision of a float32.
    """

    dtype: DType
    rounds: bool = True

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].shape, self.dtype)

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0].astype(self.dtype if self.rounds else widened(self.dtype))

    def evaluate_sizes(self, *inputs: Data) -> Data | None:
        # Exporters pass shapes through int32 and float32. That is harmless while the sizes are exact there.
        exact = {"int32": 2**31 - 1, "int64": 2**63 - 1, "float32": 2**24, "float64": 2**53}.get(self.dtype.name)
        return inputs[0] if exact and all(-exact <= size <= exact for size in inputs[0].flat) else None


@dataclass(frozen=True)
class Bitcast(Primitive):
    """The same bits, read as another type of the same size."""

    dtype: DType

    def infer(self, *inputs: Spec) -> Spec:
        if inputs[0].dtype.itemsize != self.dtype.itemsize:
            raise ModelError(f"{inputs[0].dtype} and {self.dtype} differ in size")
        return Spec(inputs[0].shape, self.dtype)

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0].view(self.dtype)


@dataclass(frozen=True)
class Copy(Primitive):
    """The same values, stored in memory in row-major order. Copies with different `tag`s are kept apart."""

    tag: str = ""

    def infer(self, *inputs: Spec) -> Spec:
        return inputs[0]

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0]


@dataclass(frozen=True)
class Marked(Primitive):
    """An identity for differentiation: it `stops` the gradient, or its `tag` keeps equal values from being merged."""

    folds: ClassVar[bool] = False
    stops: bool = False
    tag: Hashable = None

    def infer(self, *inputs: Spec) -> Spec:
        return inputs[0]

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0]


@dataclass(frozen=True)
class Concat(Rearrangement):
    axis: int

    def infer(self, *inputs: Spec) -> Spec:
        first = inputs[0].shape
        for x in inputs:
            if len(x.shape) != len(first) or replaced(x.shape, self.axis, 0) != replaced(first, self.axis, 0):
                raise ModelError(f"shapes {first} and {x.shape} cannot be joined along axis {self.axis}")
        return Spec(replaced(first, self.axis, sum(x.shape[self.axis] for x in inputs)), common_dtype(*inputs))

    def evaluate(self, *inputs: Data) -> Data:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Gather(Primitive):
    """`x[:, …, i, j, …]`: index tensors, which broadcast together, replace one axis each from `axis` on.

    A negative index counts from the end. One that is out of range is an InputError.
    """

    axis: int
    is_safe: bool = False  # whether every index is known to be in range, and not negative

    def infer(self, *inputs: Spec) -> Spec:
        x, *indices = inputs
        if not all(is_integer(index.dtype) for index in indices):
            raise ModelError("indices must be integers")
        if self.axis + len(indices) > len(x.shape):
            raise ModelError(f"{len(indices)} indices from axis {self.axis} are too many for shape {x.shape}")
        picked = broadcast_shapes(*(index.shape for index in indices))
        if 0 in x.shape[self.axis : self.axis + len(indices)] and 0 not in picked:
            raise InputError(f"an index is out of range: shape {x.shape} has nothing to pick from")
        return Spec((*x.shape[: self.axis], *picked, *x.shape[self.axis + len(indices) :]), x.dtype)

    def evaluate(self, *inputs: Data) -> Data:
        x, *indices = inputs
        key: Any = (*[slice(None)] * self.axis, *(index.astype(INT64) for index in indices), ...)
        try:
            return np.asarray(x[key])
        except IndexError as error:
            raise InputError(f"an index is out of range: {error}") from None

    def evaluate_sizes(self, *inputs: Data) -> Data | None:
        known = all(isinstance(position, int) for index in inputs[1:] for position in index.flat)
        return self.evaluate(*inputs) if known else None


@dataclass(frozen=True)
class Reduce(Primitive):
    """Fold `axes` with "add", "mul", "max" or "min". They stay, with size 1."""

    function: str
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> Spec:
        (x,) = inputs
        Map(self.function).infer(x, x)
        return Spec(tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)), x.dtype)

    def evaluate(self, *inputs: Data) -> Data:
        ufunc: Any = FUNCTIONS[self.function].numpy
        return np.asarray(ufunc.reduce(inputs[0], self.axes, keepdims=True))

    def evaluate_sizes(self, *inputs: Data) -> Data | None:
        rule: Any = FUNCTIONS[self.function].sizes
        ufunc = np.frompyfunc(rule, 2, 1)
        return reduce(lambda x, axis: ufunc.reduce(x, axis, keepdims=True), self.axes, inputs[0])

    def from_nothing(self, dtype: DType) -> float:
        least, greatest = extremes(dtype)
        return {"add": 0, "mul": 1, "max": least, "min": greatest}[self.function]

    def flops(self, result: Spec, *inputs: Spec) -> Dim:
        return product(inputs[0].shape)


@dataclass(frozen=True)
class MatMul(Primitive):
    """[…, M, K] by […, K, N], both of one rank. Leading axes of size 1 broadcast."""

    def infer(self, *inputs: Spec) -> Spec:
        a, b = inputs
        if a.shape[-1] != b.shape[-2]:
            raise ModelError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
        return Spec((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), common_dtype(a, b))

    def evaluate(self, *inputs: Data) -> Data:
        return inputs[0] @ inputs[1]


@dataclass(frozen=True)
class Conv(Primitive):
    """An unpadded, channels-last correlation of [N, *space, C] with [*taps, C / groups, features].

    Padding, and the gaps of a transposed convolution, are views of the input.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int = 1

    def infer(self, *inputs: Spec) -> Spec:
        x, w = inputs
        if not len(x.shape) == len(w.shape) == len(self.strides) + 2 == len(self.dilations) + 2:
            raise ModelError("the ranks of the input, the weights, the strides and the dilations do not agree")
        if min(*self.strides, *self.dilations, self.groups) < 1:
            raise ModelError("strides, dilations and the number of groups must be positive")
        if x.shape[-1] != w.shape[-2] * self.groups or w.shape[-1] % self.groups:
            raise ModelError(
                f"the input has {x.shape[-1]} channels, but the weights map {self.groups} group(s) "
                f"of {w.shape[-2]} channels to {w.shape[-1]} features"
            )
        space = map(window_count, x.shape[1:-1], w.shape, self.strides, self.dilations)
        return Spec((x.shape[0], *space, w.shape[-1]), common_dtype(x, w))

    def evaluate(self, *inputs: Data) -> Data:
        x, w = inputs
        shape = tuple(map(int, self.infer(Spec(x.shape, x.dtype), Spec(w.shape, w.dtype)).shape))
        total = np.zeros((self.groups, int(product(shape[:-1])), shape[-1] // self.groups), widened(x.dtype))
        for tap in np.ndindex(w.shape[:-2]):
            axes = zip(np.multiply(tap, self.dilations), self.strides, shape[1:-1], strict=True)
            seen = x[:, *(slice(start, start + count * stride, stride) for start, stride, count in axes)]
            rows = seen.reshape(-1, self.groups, w.shape[-2]).swapaxes(0, 1)
            total += rows @ w[tap].reshape(w.shape[-2], self.groups, -1).swapaxes(0, 1)
        return total.swapaxes(0, 1).reshape(shape)


@dataclass(frozen=True)
class Correlate(Primitive):
    """The gradient of a convolution's weights, of `shape`, from its image and the cotangent of its result."""

    conv: Conv
    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, common_dtype(*inputs))

    def evaluate(self, *inputs: Data) -> Data:
        """It is a convolution too, in which the batch and the channels have traded places."""
        (x, g), groups = inputs, self.conv.groups
        image = x.reshape(*x.shape[:-1], groups, -1).swapaxes(0, -1).reshape(-1, *x.shape[1:-1], groups * len(x))
        whole = Conv(self.conv.dilations, self.conv.strides, groups).evaluate(image, np.moveaxis(g, 0, -2))
        return np.moveaxis(whole, 0, -2)[tuple(slice(int(size)) for size in self.shape)]


def is_arithmetic(op: Primitive) -> bool:
    """Whether a float result can need rounding, or overflow, although the inputs fit their types exactly."""
    if isinstance(op, Map | Reduce):
        return op.function not in ("max", "min", "where", "neg", "abs", "recall")
    return isinstance(op, MatMul | Conv | Correlate) or (isinstance(op, Cast) and not op.rounds)


def window_count(length: Dim, size: Dim, stride: int, dilation: int) -> Dim:
    """How many whole windows fit along an axis."""
    reach = (size - 1) * dilation + 1
    if length < reach:
        raise ModelError(f"a window that spans {reach} does not fit an axis of {length}")
    return (length - reach) // stride + 1


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def common_dtype(*inputs: Spec) -> DType:
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise ModelError(f"the inputs must have one type, not {' and '.join(str(x.dtype) for x in inputs)}")
    return inputs[0].dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. A symbolic size counts as 1 only where nothing else would fit."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(size, 1):
                continue
            if same(result[axis], 1):
                result[axis] = size
            elif result[axis] == size:
                result[axis] = size if isinstance(size, int) else result[axis]
            elif result[axis] == 1:
                result[axis] = size
            elif size != 1:
                raise ModelError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)
