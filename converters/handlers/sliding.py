"""Windows that slide over a tensor, for the operations and forms that ONNX's own convolutions and pools lack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxcl.converters.handlers.values import Value


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis. Sizes that arrive at run time are vectors of one element."""

    axis: int
    size: int | Value
    stride: int | Value
    dilation: int = 1
    padding: str | Sequence[int] = "VALID"  # or "SAME", or how much goes before and after
    is_centred: bool = False  # whether SAME padding goes below zero where the windows leave elements over

    def reach(self, x: Value) -> Value:
        return (x.vector(self.size) - 1) * self.dilation + 1

    def margins(self, x: Value) -> tuple[Value, Value]:
        if self.padding != "SAME":
            before, after = (0, 0) if isinstance(self.padding, str) else self.padding
            return x.vector(before), x.vector(after)
        total = self.reach(x) - 1
        if self.stride != 1:
            length = x.size(self.axis)
            last_start = ((length + self.stride - 1) / self.stride - 1) * self.stride
            total = last_start + self.reach(x) - length
            total = total if self.is_centred else total.at_least(0)
        return total / 2, total - total / 2

    def count(self, x: Value) -> Value:
        before, after = self.margins(x)
        room = x.size(self.axis) + before + after - self.reach(x)
        return (room + self.stride).at_least(0) / self.stride

    def places(self, x: Value) -> Value:
        """[windows, taps]: where each tap lies on the unpadded axis."""
        starts = self.count(x).count_up() * self.stride - self.margins(x)[0]
        return starts.unsqueeze(1) + x.vector(self.size).count_up() * self.dilation


class Geometry(NamedTuple):
    """TensorFlow's attributes of a convolution or a pool. The sequences speak of every axis, even the batch."""

    strides: Sequence[int]
    padding: str
    dilations: Sequence[int] = (1,) * 5
    explicit_paddings: Sequence[int] = ()
    data_format: str = "NHWC"

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def channel_axis(self) -> int:
        return self.rank - 1 if self.data_format.endswith("C") else 1

    def slide(self, axis: int, size: int | Value) -> Slide:
        padding = self.explicit_paddings[2 * axis : 2 * axis + 2] if self.padding == "EXPLICIT" else self.padding
        return Slide(axis, size, self.strides[axis], self.dilations[axis], padding)


class Windows:
    """Each axis that is slid along becomes two: the windows, and the taps in one window."""

    def __init__(self, x: Value, rank: int, slides: Sequence[Slide]) -> None:
        self.taps = [slide.axis + number + 1 for number, slide in enumerate(slides)]
        self._nearest: list[Value] = []
        self.inside = x.constant(True, bool)  # whether a tap is no padding
        for slide, taps in zip(slides, self.taps, strict=True):
            places = slide.places(x)
            nearest = places
            if slide.padding != "VALID":
                nearest = places.at_least(0).at_most(x.size(slide.axis) - 1)
                others = [axis for axis in range(rank + len(slides)) if axis not in (taps - 1, taps)]
                self.inside &= nearest.equal(places).unsqueeze(*others)
            self._nearest.append(nearest)

    def of(self, x: Value) -> Value:
        """A tap in the padding reads the nearest element."""
        for nearest, taps in zip(self._nearest, self.taps, strict=True):
            x = x.apply("Gather", nearest, axis=taps - 1)
        return x

    def masked(self, values: Value, fill: float) -> Value:
        return values if self.inside.known is not None else self.inside.where(values, fill)


def spatial_axes(data_format: str, rank: int) -> range:
    return range(1, rank - 1) if data_format.endswith("C") else range(2, rank)


def known_sizes(x: Value, rank: int) -> list[int | None]:
    """The shape. Loops and branches can lose even the rank, which these operations imply."""
    return x.shape if x.has_rank else [None] * rank


def suits_auto_pad(x: Value, slides: Sequence[Slide], widest_gap: int = 1) -> bool:
    """tf2onnx leaves SAME padding of open sizes to `auto_pad`. In onnxruntime that has no dilation, and it goes below
    zero where windows leave gaps. That does no harm for a gap of one, except to a pool.
    """
    if slides[0].padding != "SAME":
        return True
    if not x.has_rank:
        return False
    if all(x.shape[slide.axis] is not None for slide in slides):
        return True
    gaps = (x.vector(slide.stride) - slide.size for slide in slides)
    is_dense = all(gap.known is not None and gap.known.item() <= widest_gap for gap in gaps)
    return is_dense and all(slide.dilation == 1 for slide in slides)


def refuse_ambiguous(x: Value, rank: int, slides: Sequence[Slide]) -> None:
    """In 3-D, some of TensorFlow's kernels centre windows that leave elements over, and others start at the first."""
    for slide in slides:
        if rank == 5 and slide.padding == "SAME" and isinstance(slide.stride, int):
            length, reach = known_sizes(x, rank)[slide.axis], slide.reach(x).known
            beyond_last_start = slide.stride - 1 if length is None else (length - 1) % slide.stride
            if reach is not None and beyond_last_start > reach.item():
                raise ValueError("TensorFlow's own kernels disagree on SAME padding with so long a stride; use VALID")


def channels_first(x: Value, data_format: str, rank: int) -> Value:
    return x.transpose(0, rank - 1, *range(1, rank - 1)) if data_format.endswith("C") else x


def in_format(y: Value, data_format: str, rank: int) -> Value:
    """Undoes `channels_first`."""
    return y.transpose(0, *range(2, rank), 1) if data_format.endswith("C") else y
