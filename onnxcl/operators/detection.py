"""Operators on boxes: suppressing those that overlap, and pooling the image inside each."""

import itertools
import math
from functools import reduce
from typing import NamedTuple

from onnxcl.errors import ModelError
from onnxcl.graph.algorithms import sort_keys
from onnxcl.graph.dims import Dim, smaller
from onnxcl.graph.dtypes import INT32, INT64
from onnxcl.graph.searches import Sort, Suppress
from onnxcl.graph.tensor import Tensor, concat, constant, full, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.checks import in_range, scalar, shaped, size_in, unless_empty
from onnxcl.operators.registry import operator
from onnxcl.operators.selection import true_places
from onnxcl.operators.windows import Ints, per_axis


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if scores.rank != 3 or center_point_box not in (0, 1):
        raise ModelError(f"it cannot rank scores of shape {scores.shape} with center_point_box {center_point_box}")
    batch, classes, candidates = scores.shape
    boxes = shaped(boxes, (batch, candidates, 4), "boxes")
    limit, iou_threshold, score_threshold = map(unless_empty, (limit, iou_threshold, score_threshold))
    most = size_in(limit, "max_output_boxes_per_class") if limit else 0
    if most <= 0 or scores.size == 0:
        return full((0, 3), 0, INT64)
    keys = sort_keys(scores, descending=True)
    if score_threshold:
        keys = where(scores > scalar(score_threshold, "score_threshold"), keys, ~constant(0, keys.dtype))
    order = Tensor.make(Sort(candidates, drops=True), keys.reshape((batch * classes, candidates)))
    threshold = scalar(iou_threshold, "iou_threshold") if iou_threshold else constant(0, boxes.dtype)
    columns, sides = [boxes.slice(2, n, 1).reshape((batch, candidates)) for n in range(4)], []
    for a, b in zip(columns[:2], columns[2:], strict=True):
        sides += [a - b * 0.5, a + b * 0.5] if center_point_box else [a.minimum(b), a.maximum(b)]
    most = smaller(candidates, most)
    picks = Tensor.make(Suppress(most), order.reshape(scores.shape), threshold, *sides).kept()
    picks = picks.reshape([picks.size])
    places = along(true_places(picks >= 0), 0, 2)
    image, kind = places / (classes * most), places.map("rem", classes * most) / most
    return concat([image, kind, picks.gather(0, places).cast(INT64)], 1)


class _Samples(NamedTuple):
    """Where the bins look along one axis, laid out in [regions, rows, columns, samples down, samples across]."""

    source: Tensor
    weight: Tensor


@operator("RoiAlign", since=10)
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    shift = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    if mode not in ("avg", "max") or shift not in ("half_pixel", "output_half_pixel") or sampling_ratio < 0:
        raise ModelError(f"there is no mode {mode!r} with {shift!r} and a sampling_ratio of {sampling_ratio}")
    bins = per_axis("the output's height and width", [output_height, output_width], 2, 1)
    regions = _regions(x, rois, 4)
    image = along(in_range(shaped(images, (regions,), "batch_indices"), x.shape[0]), 0, 5)
    if regions == 0:
        return full((0, x.shape[1], *bins), 0, x.dtype)
    corners = _corners(rois.widen() * spatial_scale - (0.5 if shift == "half_pixel" else 0))
    sizes = [end - start if shift == "half_pixel" else (end - start).maximum(1) for start, end in corners]
    sizes = [size / count for size, count in zip(sizes, bins, strict=True)]
    grids = [constant(sampling_ratio, size.dtype) if sampling_ratio else size.map("ceil").maximum(0) for size in sizes]
    taken, neighbours = constant(True), []
    for axis, most in enumerate([sampling_ratio] * 2 if sampling_ratio else _greatest(grids)):
        sample, grid = along(iota(most, sizes[axis].dtype), 3 + axis, 5), grids[axis]
        start = corners[axis][0] + along(iota(bins[axis], sample.dtype), 1 + axis, 5) * sizes[axis]
        neighbours.append(_neighbours(start + (sample + 0.5) * sizes[axis] / grid.maximum(1), x.shape[2 + axis]))
        taken = taken & (sample < grid)
    pixels = x.widen().move_axis(1, -1)
    terms = [
        pixels.gather(0, image, down.source, across.source) * _per_channel(down.weight * across.weight)
        for down, across in itertools.product(*neighbours)
    ]
    count = _per_channel(grids[0] * grids[1])
    if mode == "avg":
        total = where(_per_channel(taken), reduce(Tensor.__add__, terms), 0).sum((3, 4), keepdims=True)
        pooled = total / count.maximum(1)
    else:
        # The standard's own cases take the greatest weighted neighbour, rather than the greatest interpolated sample.
        peak = where(_per_channel(taken), reduce(Tensor.maximum, terms), -math.inf).max((3, 4), keepdims=True)
        pooled = where(count > 0, peak, 0)
    return pooled.reshape((regions, *bins, x.shape[1])).move_axis(-1, 1).cast(x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Tensor:
    bins, regions = per_axis("pooled_shape", pooled_shape, 2, 1), _regions(x, rois, 5)
    if regions == 0:
        return full((0, x.shape[1], *bins), 0, x.dtype)
    scaled = rois.widen().slice(1, 1, 4) * spatial_scale
    rounded = where(scaled < 0, (scaled - 0.5).map("ceil"), (scaled + 0.5).map("floor"))
    starts, sizes = [], []
    for axis, (first, last) in enumerate(_corners(rounded)):
        size, number = (last - first + 1).maximum(1) / bins[axis], along(iota(bins[axis], first.dtype), 1 + axis, 5)
        edges = (number * size).map("floor"), ((number + 1) * size).map("ceil")
        start, end = ((first + edge).clip(0, x.shape[2 + axis]).cast(INT32) for edge in edges)
        starts.append(start)
        sizes.append(end - start)
    down, across = (along(iota(most, INT32), 3 + axis, 5) for axis, most in enumerate(_greatest(sizes)))
    image = along(in_range(rois.slice(1, 0, 1).cast(INT64), x.shape[0]), 0, 5)
    rows, columns = (starts[0] + down).minimum(x.shape[2] - 1), (starts[1] + across).minimum(x.shape[3] - 1)
    pixels = x.move_axis(1, -1).gather(0, image, rows, columns)
    peak = where(_per_channel((down < sizes[0]) & (across < sizes[1])), pixels, -math.inf).max((3, 4), keepdims=True)
    pooled = where(_per_channel((sizes[0] > 0) & (sizes[1] > 0)), peak, 0)
    return pooled.reshape((regions, *bins, x.shape[1])).move_axis(-1, 1)


def _regions(x: Tensor, rois: Tensor, columns: int) -> Dim:
    if x.rank != 4 or rois.rank != 2 or rois.shape[1] != columns:
        raise ModelError(f"regions of shape {rois.shape} do not fit images of shape {x.shape}")
    return rois.shape[0]


def _corners(boxes: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Rows of x1, y1, x2, y2 as the start and end of each axis of the image."""
    left, top, right, bottom = (along(boxes.slice(1, n, 1), 0, 5) for n in range(4))
    return [(top, bottom), (left, right)]


def _greatest(counts: list[Tensor]) -> list[Dim]:
    """For each axis, the most samples that any bin needs. Both are read from the device at once."""
    return concat([count.max().maximum(1).cast(INT64).reshape([1]) for count in counts], 0).dims()


def _neighbours(position: Tensor, length: Dim) -> list[_Samples]:
    """A sample's two neighbours. Up to one element beyond the image it takes the edge's value, and then zero."""
    inside = (position >= -1) & (position <= length)
    position = where(inside, position, 0).clip(0, length - 1)
    low, fraction = position.cast(INT32), position - position.map("floor")
    return [_Samples(low, where(inside, 1 - fraction, 0)), _Samples((low + 1).minimum(length - 1), fraction)]


def _per_channel(x: Tensor) -> Tensor:
    return x.reshape((*x.shape, 1))
