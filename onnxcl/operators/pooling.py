"""Pooling: pad each spatial axis, view it as windows, and reduce over the positions in them."""

from collections.abc import Sequence

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, larger, product, same, smaller
from onnxcl.graph.dtypes import INT64, extremes, is_float
from onnxcl.graph.tensor import Tensor, constant, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.registry import operator
from onnxcl.operators.windows import Window, WindowAxis, spatial_rank


@operator("MaxPool")
def max_pool(x: Tensor, *, window: Window, ceil_mode: int = 0, storage_order: int = 0, outputs: int) -> list[Tensor]:
    pool = _Pool(x, window, ceil_mode)
    windows = pool.windows(x, extremes(x.dtype)[0])
    if outputs == 1:
        return [windows.max(pool.taps)]
    best = windows.max(pool.taps, keepdims=True)
    hit = windows.equal(best)
    if is_float(x.dtype):  # a NaN is the maximum, but does not equal it
        hit = hit | ~windows.equal(windows)
    # The least offset is the first of equal values. Padding gets one that loses to any real element.
    nowhere = extremes(INT64)[1]
    offset = where(hit, pool.windows(iota(x.size).reshape(x.shape), nowhere), nowhere).min(pool.taps)
    index = _column_major(offset, x.shape[2:]) if storage_order else offset
    return [best.reshape(offset.shape), where(offset.equal(nowhere), -1, index)]


@operator("AveragePool")
def average_pool(x: Tensor, *, window: Window, ceil_mode: int = 0, count_include_pad: int = 0) -> Tensor:
    pool = _Pool(x, window, ceil_mode)
    total = pool.windows(x.widen(), 0).sum(pool.taps)
    divisor = constant(1, total.dtype)
    for axis, geometry in enumerate(pool.window_axes, 2):
        # What ceil_mode adds beyond the padding never counts.
        low, high = (-geometry.before, geometry.length + geometry.after) if count_include_pad else (0, geometry.length)
        if same((low, high), (-geometry.before, geometry.length + pool.after(geometry))):
            divisor = divisor * geometry.size
        else:
            taps = _taps_below(geometry, total.shape[axis], high) - _taps_below(geometry, total.shape[axis], low)
            divisor = divisor * along(taps.maximum(1).cast(total.dtype), axis, x.rank)
    return (total / divisor).cast(x.dtype)


@operator("LpPool")
def lp_pool(x: Tensor, *, window: Window, ceil_mode: int = 0, p: int = 2) -> Tensor:
    pool = _Pool(x, window, ceil_mode)
    return _norm(pool.windows(x, 0), p, pool.taps, keepdims=False)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.rank), keepdims=True)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(x, p, range(2, x.rank), keepdims=True)


class _Pool:
    def __init__(self, x: Tensor, window: Window, ceil_mode: int) -> None:
        self.window_axes = window.axes(x, window.kernel_shape or ())
        # With auto_pad, the specification's two formulas for the number of windows come to the same.
        self.ceil = ceil_mode and window.auto_pad in ("", "NOTSET")
        self.taps = range(3, 2 + 2 * spatial_rank(x), 2)  # the axes of `windows` that run inside one window

    def after(self, geometry: WindowAxis) -> Dim:
        """The padding after an axis. With ceil_mode it completes the last window, but none may start in it."""
        if not self.ceil:
            return geometry.after
        # This much makes the right number of windows for any length, which keeps a symbolic one short.
        after = smaller(geometry.after + geometry.stride - 1, geometry.reach - 1)
        if not isinstance(geometry.length, int):
            return after
        unused = (geometry.before + geometry.length + after - geometry.reach) % geometry.stride
        return larger(after - unused, 0)

    def windows(self, x: Tensor, fill: float) -> Tensor:
        """[N, C, windows, taps, windows, taps, …]"""
        for axis, geometry in enumerate(self.window_axes, 2):
            x = x.pad(axis, geometry.before, self.after(geometry), fill)
        for taps, geometry in zip(self.taps, self.window_axes, strict=True):
            x = x.window(taps - 1, geometry.size, geometry.stride, geometry.dilation)
        return x


def _taps_below(geometry: WindowAxis, windows: Dim, limit: Dim) -> Tensor:
    """For each window, how many of its taps lie before position `limit` of the unpadded axis."""
    room = (limit + geometry.before) - iota(windows) * geometry.stride
    taps = room if geometry.dilation == 1 else (room + (geometry.dilation - 1)) / geometry.dilation
    return taps.clip(0, geometry.size)


def _column_major(offset: Tensor, space: Sequence[Dim]) -> Tensor:
    """Row-major offsets, renumbered so that the first spatial axis runs fastest within each channel."""
    result = offset - offset.map("rem", product(space))
    for axis, size in enumerate(space):
        result = result + (offset / product(space[axis + 1 :])).map("rem", size) * product(space[:axis])
    return result


def _norm(x: Tensor, p: int, axes: range, *, keepdims: bool) -> Tensor:
    if p < 1:
        raise ModelError(f"p must be positive, not {p}")
    wide = x.widen()
    if p == 1:
        return abs(wide).sum(axes, keepdims=keepdims).cast(x.dtype)
    if p == 2:
        return (wide * wide).sum(axes, keepdims=keepdims).map("sqrt").cast(x.dtype)
    return abs(wide).map("pow", p).sum(axes, keepdims=keepdims).map("pow", 1 / p).cast(x.dtype)
