"""Reading the places that indices or flags name."""

import numpy as np
from onnx import TensorProto

from onnxcl.converters.handlers.joining import sizes_around
from onnxcl.converters.handlers.scattering import with_spare_row
from onnxcl.converters.handlers.values import Value, concatenate, translates


@translates("GatherV2")
def gather(x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    if axis.known is None and batch_dims == 0:
        around = sizes_around(x, axis)
        return around.fold(x).apply("Gather", indices, axis=1).reshape(around.before, indices.sizes(), around.after)
    place = axis.required("axis").item()
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    if batch == 0:
        return x.apply("Gather", indices, axis=place)
    place = place + x.rank if place < 0 else place
    vectors = indices.cast(np.int64).unsqueeze(-1)
    if place == batch:
        return x.apply("GatherND", vectors, batch_dims=batch)
    # GatherND indexes the axis that follows the batch, so the axes in between step aside.
    picked = _swapped(x, batch, place, place + 1, x.rank).apply("GatherND", vectors, batch_dims=batch)
    return _swapped(picked, batch, indices.rank, indices.rank + place - batch, x.rank + indices.rank - batch - 1)


def _swapped(x: Value, start: int, middle: int, end: int, rank: int) -> Value:
    """Two neighbouring runs of axes change places."""
    return x.transpose(*range(start), *range(middle, end), *range(start, middle), *range(end, rank))


@translates("GatherNd")
def gather_nd(x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    indices = indices.cast(np.int64)
    if bad_indices_policy == "IGNORE":
        x, indices = with_spare_row(x, indices)
    return x.apply("GatherND", indices)


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Value | None:
    """ONNX wants the batch and the time to be the first two axes."""
    if {seq_dim, batch_dim} == {0, 1}:
        return None
    leading = [batch_dim % x.rank, seq_dim % x.rank]
    order = [*leading, *(axis for axis in range(x.rank) if axis not in leading)]
    result = x.transpose(*order).apply("ReverseSequence", lengths.cast(np.int64), batch_axis=0, time_axis=1)
    return result.transpose(*np.argsort(order).tolist())


@translates("Where")
def true_places(x: Value) -> Value:
    return x.apply("NonZero").transpose(1, 0)


@translates("DynamicPartition")
def partition(x: Value, parts: Value, *, num_partitions: int) -> list[Value]:
    if not parts.has_rank or parts.rank != 1:
        x, parts = x.reshape(parts.sizes().product(), x.sizes_after(parts)), parts.reshape(-1)
    return [x.apply("Compress", parts.equal(part), axis=0) for part in range(num_partitions)]


@translates("ListDiff")
def difference(x: Value, unwanted: Value, *, out_idx: int = TensorProto.INT32) -> list[Value]:
    matches = x.unsqueeze(1).equal(unwanted).cast(np.int32).apply("ReduceSum", [1], keepdims=0)
    places = matches.equal(0).apply("NonZero").reshape(-1)
    return [x.apply("Gather", places), places.apply("Cast", to=out_idx)]


@translates("UnravelIndex")
def unravel(numbers: Value, shape: Value) -> Value:
    if (rank := shape.shape[0]) is None:
        raise ValueError("the length of its shape must be fixed")
    rest = numbers.unsqueeze(0)
    coordinates: list[Value] = []
    for axis in reversed(range(rank)):
        size = shape.entry(axis)
        coordinates.insert(0, rest.apply("Mod", size))
        rest = rest / size
    return concatenate(coordinates)
