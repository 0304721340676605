"""Joining, splitting and interleaving tensors.

ONNX wants an axis as an attribute. One that arrives at run time becomes the middle axis of a three-axis reshape.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.values import Value, concatenate, translates


class SizesAround(NamedTuple):
    """The sizes on either side of an axis, whose place is a vector of one number."""

    axis: Value
    before: Value
    after: Value

    def fold(self, x: Value) -> Value:
        length = x.sizes().apply("Gather", self.axis)
        length = length.refusing(x.sizes() - x.vector(self.before, length, self.after))
        return x.reshape(self.before.product(), length, self.after.product())

    def unfold(self, x: Value) -> Value:
        return x.reshape(self.before, x.size(1), self.after)


def sizes_around(x: Value, axis: Value) -> SizesAround:
    # Looking the axis up counts a negative one from the end, and refuses one that is out of range.
    axes = x.constant(range(x.rank)) if x.has_rank else x.sizes().sizes().count_up()
    before = x.sizes().part(0, axes.apply("Gather", axis.reshape(1)))
    place = before.apply("Shape")  # the same number, but as a size, which is known without asking the device again
    return SizesAround(place, before, x.sizes().part(place + 1, axes.sizes()))


@translates("Concat")
def concat(axis: Value, *parts: Value) -> Value:
    if (known := axis.known) is not None:
        return concatenate(parts, known.item())
    around = sizes_around(parts[0], axis)
    return around.unfold(concatenate(map(around.fold, parts), axis=1))


@translates("ConcatV2")
def concat_v2(*inputs: Value) -> Value | None:
    *parts, axis = inputs
    return None if axis.known is not None and parts[0].has_rank else concat(axis, *parts)


@translates("ConcatOffset")
def concat_offsets(axis: Value, *shapes: Value) -> list[Value]:
    """Where each part starts in the whole, which a concatenation's gradient asks."""
    places = shapes[0].sizes().count_up()
    is_axis = places.equal(places.apply("Gather", axis)).cast(shapes[0].dtype)
    return list(accumulate((shape * is_axis for shape in shapes[:-1]), initial=shapes[0] * 0))


@translates("Pack")
def stack(*parts: Value, axis: int = 0) -> Value | None:
    """tf2onnx needs the rank for a negative axis, here as in ConcatV2 and Unpack."""
    return None if parts[0].has_rank else concatenate([part.unsqueeze(axis) for part in parts], axis)


@translates("Unpack")
def unstack(x: Value, *, axis: int = 0, result_types: Sequence[DTypeLike]) -> list[Value] | None:
    return None if x.has_rank else [x.pick(place, axis) for place in range(len(result_types))]


@translates("SplitV")
def split_v(x: Value, sizes: Value, axis: Value, *, num_split: int) -> list[Value]:
    sizes = sizes.cast(np.int64)
    if (known := sizes.known) is None or -1 in known:
        remainder = x.sizes().apply("Gather", axis.reshape(1)) - (sizes.apply("ReduceSum") + 1)
        sizes = sizes.equal(-1).where(remainder, sizes)
    return _split(x, axis, sizes, num_split)


@translates("Split")
def split(axis: Value, x: Value, *, num_split: int) -> list[Value] | None:
    if axis.known is not None:
        return None
    size = x.sizes().apply("Gather", axis.reshape(1)) / num_split
    return _split(x, axis, x.vector(*[size] * num_split), num_split)


def _split(x: Value, axis: Value, sizes: Value, count: int) -> list[Value]:
    if (known := axis.known) is not None:
        return x.several(count, "Split", sizes, axis=known.item())
    around = sizes_around(x, axis)
    return list(map(around.unfold, around.fold(x).several(count, "Split", sizes, axis=1)))


@translates("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(*inputs: Value) -> Value:
    """Only the indices are scattered, to find each row's source. The data is then gathered in one pass."""
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row = data[0].sizes_after(indices[0])
    rows = [part.reshape(places.sizes().product(), row) for places, part in zip(indices, data, strict=True)]
    sources = _sources(row.vector(*(places.reshape(-1).cast(np.int64) for places in indices)))
    if (known := sources.known) is None or -1 in known:
        rows.append(row.vector(1, row).full(0, data[0].dtype))
    return concatenate(rows).apply("Gather", sources)


def _sources(places: Value) -> Value:
    """For each row of the result, the last position in `places` that names it, or else -1."""
    if (known := places.known) is not None:
        if (known < 0).any():
            raise ValueError(f"it has the negative index {known.min()}")
        sources = np.full(known.max(initial=-1) + 1, -1)
        np.maximum.at(sources, known, np.arange(known.size))
        return places.constant(sources)
    length = places.vector(places, -1).apply("ReduceMax") + 1
    positions = places.sizes().count_up()
    return length.full(-1).apply("ScatterElements", places.checked_indices(length), positions, reduction="max")
