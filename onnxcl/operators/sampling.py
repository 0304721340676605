"""Sampling an image at positions that are themselves data."""

import itertools
from functools import reduce
from typing import NamedTuple

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT64, is_float
from onnxcl.graph.tensor import Tensor, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.interpolation import RADIUS, filter_weight
from onnxcl.operators.registry import operator
from onnxcl.operators.windows import spatial_rank

_FARTHEST = 2**53  # no float tells neighbouring elements apart beyond this, and an int64 still holds it


class Tap(NamedTuple):
    """For each sample, one neighbour along one axis. `inside` is None where padding supplies every element."""

    source: Tensor
    inside: Tensor | None
    weight: Tensor | None


@operator("GridSample", since=16)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)  # their names before opset 20
    if mode not in ("nearest", *RADIUS) or padding_mode not in ("zeros", "border", "reflection"):
        raise ModelError(f"there is no mode {mode!r} with padding_mode {padding_mode!r}")
    rank = spatial_rank(x)
    if grid.rank != x.rank or grid.shape[0] != x.shape[0] or grid.shape[-1] != rank:
        raise ModelError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
    if mode != "nearest" and not is_float(x.dtype):
        raise UnsupportedError(f"it interpolates {x.dtype} values")
    grid = grid.cast(FLOAT64 if FLOAT64 in (x.dtype, grid.dtype) else FLOAT32)
    neighbours = []
    for axis, length in enumerate(x.shape[2:]):
        # The grid lists the last axis first.
        point = grid.slice(-1, rank - 1 - axis, 1).reshape(grid.shape[:-1]) + 1
        position = point / 2 * (length - 1) if align_corners else (point * length - 1) / 2
        neighbours.append(_taps(position, length, mode, padding_mode, bool(align_corners)))
    return _blend(x, neighbours)


@operator("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    sizes = size.dims()
    rank = len(sizes) - 2
    if rank not in (2, 3) or theta.shape != (sizes[0], rank, rank + 1):
        raise ModelError(f"matrices of shape {theta.shape} do not fit the size {sizes}")
    wide = theta.widen().reshape([sizes[0], *[1] * rank, rank, rank + 1])
    *columns, grid = (wide.slice(-1, column, 1).reshape(wide.shape[:-1]) for column in range(rank + 1))
    for axis, (length, column) in enumerate(zip(sizes[2:], reversed(columns), strict=True), 1):
        twice = 2 * iota(length, wide.dtype)
        point = (twice / max(length - 1, 1) if align_corners else (twice + 1) / length) - 1
        grid = grid + column * along(point, axis, rank + 2)
    return grid.cast(theta.dtype)


def linear_samples(x: Tensor, positions: list[Tensor]) -> Tensor:
    """[batch, channels, …] from a position [batch, …] along each spatial axis. Zeros surround the image."""
    axes = zip(positions, x.shape[2:], strict=True)
    return _blend(x, [_taps(position, length, "linear", "zeros", False) for position, length in axes])


def _blend(x: Tensor, neighbours: list[list[Tap]]) -> Tensor:
    batch = along(iota(x.shape[0]), 0, neighbours[0][0].source.rank)
    terms = [_term(x.move_axis(1, -1), batch, taps) for taps in itertools.product(*neighbours)]
    return sum(terms[1:], terms[0]).cast(x.dtype).move_axis(-1, 1)


def _taps(position: Tensor, length: Dim, mode: str, padding: str, align_corners: bool) -> list[Tap]:
    position = position.clip(-_FARTHEST, _FARTHEST)
    base = position.map("round" if mode == "nearest" else "floor")
    taps = []
    for step in [0] if mode == "nearest" else range(1 - RADIUS[mode], 1 + RADIUS[mode]):
        index = base.cast(INT64) + step
        if padding == "reflection" and length > 1:
            index = _reflected(index, length, align_corners)
        inside = (index >= 0) & (index < length) if padding == "zeros" else None
        weight = None if mode == "nearest" else filter_weight(mode, position - base - step)
        taps.append(Tap(index.clip(0, length - 1), inside, weight))
    return taps


def _reflected(index: Tensor, length: Dim, align_corners: bool) -> Tensor:
    """The mirrors stand on the outermost elements if corners are aligned, and otherwise half an element beyond."""
    gap = 0 if align_corners else 1
    period = 2 * (length - 1 + gap)
    phase = index.maximum(-gap - index).map("rem", period)
    return phase.minimum((period - gap) - phase)


def _term(image: Tensor, batch: Tensor, taps: tuple[Tap, ...]) -> Tensor:
    """One neighbour's contribution to each sample, with the channels last as in `image`."""
    value = image.gather(0, batch, *(tap.source for tap in taps))
    shape = (*value.shape[:-1], 1)
    if masks := [tap.inside for tap in taps if tap.inside]:
        value = where(reduce(Tensor.__and__, masks).reshape(shape), value, 0)
    if weights := [tap.weight for tap in taps if tap.weight]:
        value = value.cast(weights[0].dtype) * reduce(Tensor.__mul__, weights).reshape(shape)
    return value
