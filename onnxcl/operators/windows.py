"""The geometry that convolutions and pooling share: kernel sizes, strides, dilations and padding, axis by axis."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, Shape, larger
from onnxcl.graph.primitives import window_count
from onnxcl.graph.tensor import Tensor

Ints = Sequence[int] | None


@dataclass(frozen=True)
class WindowAxis:
    """How a window moves along one spatial axis of `length` elements, with padding `before` and `after` it."""

    length: Dim
    size: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def reach(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> Dim:
        """The number of whole windows."""
        return window_count(self.before + self.length + self.after, self.size, self.stride, self.dilation)


@dataclass(frozen=True)
class Window:
    """The attributes that describe a window."""

    auto_pad: str = "NOTSET"
    dilations: Ints = None
    kernel_shape: Ints = None
    pads: Ints = None
    strides: Ints = None

    def kernel_of(self, w: Tensor) -> Shape:
        if self.kernel_shape and tuple(self.kernel_shape) != w.shape[2:]:
            raise ModelError(f"kernel_shape {list(self.kernel_shape)} does not fit weights of shape {w.shape}")
        return w.shape[2:]

    def axes(self, x: Tensor, kernel: Sequence[Dim]) -> list[WindowAxis]:
        """The window's geometry along each axis of `x` after the batch and the channels."""
        rank, auto_pad = spatial_rank(x), self.auto_pad
        if len(kernel) != rank:
            raise ModelError(f"a kernel of shape {tuple(kernel)} does not fit an input of shape {x.shape}")
        if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise ModelError(f"there is no auto_pad {auto_pad!r}")
        strides, dilations = per_axis("strides", self.strides, rank, 1), per_axis("dilations", self.dilations, rank, 1)
        pads = per_axis("pads", self.pads if auto_pad in ("", "NOTSET") else None, 2 * rank, 0)
        result = []
        for axis, (length, size) in enumerate(zip(x.shape[2:], kernel, strict=True)):
            padding: tuple[Dim, Dim] = pads[axis], pads[rank + axis]
            if auto_pad.startswith("SAME"):
                # The last window starts (length - 1) % stride before the last element.
                total = larger((size - 1) * dilations[axis] - (length - 1) % strides[axis], 0)
                padding = split_padding(total, auto_pad)
            result.append(WindowAxis(length, size, strides[axis], dilations[axis], *padding))
        return result


def spatial_rank(x: Tensor) -> int:
    if x.rank < 3:
        raise ModelError(f"shape {x.shape} has no spatial axis after the batch and the channels")
    return x.rank - 2


def per_axis(name: str, values: Ints, count: int, least: int) -> Sequence[int]:
    """An attribute with `count` values, whose default is also the least that they may be."""
    if values and (len(values) != count or min(values) < least):
        raise ModelError(f"{name} must be {count} number(s) of at least {least}, not {list(values)}")
    return values or [least] * count


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """The padding before and after. An odd element goes after for SAME_UPPER, and otherwise before."""
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)
