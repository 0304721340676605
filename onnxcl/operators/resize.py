"""Resize and Upsample, one axis at a time.

Every coordinate mode puts output element `i` at `(slope * i + offset) / unit` for three integers. Kept that way, a
position that is halfway between two elements is exactly so on every device, and sizes can stay symbolic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Dim, ceil_div, divide, same
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, DType, element, extremes, is_float
from onnxcl.graph.node import MOST_ELEMENTS
from onnxcl.graph.tensor import Tensor, constant, iota, where
from onnxcl.operators.axes import along, distinct_axes, repeat
from onnxcl.operators.checks import unless_empty
from onnxcl.operators.interpolation import RADIUS, filter_weight
from onnxcl.operators.registry import operator

_MOST_UNROLLED_TAPS = 4  # a sum that is spelled out fuses with its neighbours; a longer one is better a reduction
_WHOLE = Fraction(0), Fraction(1)


class Stretch(NamedTuple):
    """An axis goes from `length` to `size` elements, by the scale `up / down`. That need not be their ratio."""

    axis: int
    length: Dim
    size: Dim
    up: Dim
    down: Dim


class Line(NamedTuple):
    """Output element `i` lies at `(slope * i + offset) / unit` in the input."""

    slope: Dim
    offset: Dim
    unit: Dim

    def numerators(self, size: Dim) -> Tensor:
        return iota(size) * self.slope + self.offset


@dataclass(frozen=True)
class Filter:
    mode: str
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False


@operator("Upsample")
def upsample_by_attribute(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return upsample(x, constant(scales, FLOAT32), mode=mode)


@operator("Upsample", since=9)
@operator("Resize", since=10)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    """These versions name no coordinates. What they came to mean is asymmetric, rounded up only when shrinking."""
    if mode not in ("nearest", "linear"):
        raise ModelError(f"there is no mode {mode!r}")
    y = x if mode == "nearest" else x.cast(_working_type(x.dtype))
    for stretch in _by_scales(x, range(x.rank), scales):
        if stretch.up != stretch.down:
            line = _line("asymmetric", stretch)
            rounding = "floor" if stretch.up > stretch.down else "ceil"
            y = _nearest(y, stretch, line, rounding) if mode == "nearest" else _filtered(y, stretch, line, Filter(mode))
    return _narrowed(y, x.dtype)


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if mode != "nearest" and mode not in RADIUS:
        raise ModelError(f"there is no mode {mode!r}")
    chosen = distinct_axes(x, axes)
    scales, sizes = unless_empty(scales), unless_empty(sizes)
    if sizes and not scales:
        stretches = _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    elif scales and not sizes:
        stretches = _by_scales(x, chosen, scales)
    else:
        raise ModelError("it needs either scales or sizes")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = _regions(roi if crops else None, len(chosen))
    weights = Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))

    y = x if mode == "nearest" else x.cast(_working_type(x.dtype))
    outside = []
    for stretch, region in zip(stretches, regions, strict=True):
        if stretch.up == stretch.down and region == _WHOLE:
            continue
        line = _crop_line(stretch, *region) if crops else _line(coordinate_transformation_mode, stretch)
        y = _nearest(y, stretch, line, nearest_mode) if mode == "nearest" else _filtered(y, stretch, line, weights)
        if not all(0 <= end <= 1 for end in region):
            position = along(line.numerators(stretch.size), stretch.axis, x.rank)
            outside.append((position < 0) | (position > (stretch.length - 1) * line.unit))
    for mask in outside:
        y = where(mask, _narrowed(constant(extrapolation_value, FLOAT32), y.dtype), y)
    return _narrowed(y, x.dtype)


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    """A crop does not shrink the output: ONNX's shape inference and its reference both leave `roi` out."""
    values = scales.numpy().astype(FLOAT32).ravel()
    if len(values) != len(axes) or not all(0 < value < np.inf for value in values):
        raise ModelError(f"it needs {len(axes)} positive scales, not {values.tolist()}")
    stretches = []
    for axis, value in zip(axes, values, strict=True):
        if value > MOST_ELEMENTS:
            raise ModelError(f"a scale of {value:g} is beyond the limit of 2⁴⁰ elements")
        length, scale = x.shape[axis], _fractions(float(value))[0]
        stretches.append(Stretch(axis, length, _scaled(length, value, scale), scale.numerator, scale.denominator))
    return stretches


def _scaled(length: Dim, value: np.float32, scale: Fraction) -> Dim:
    """The floor of `length * value` in float32, whose rounding is why 10 elements by 0.7 make 7.

    That is the floor by the fraction `scale` too, which keeps a size symbolic, unless the product is very long, or is
    whole and `value` falls short of `scale` by more than the rounding surely makes up.
    """
    whole, shortfall = length * scale.numerator, scale - Fraction(float(value))
    if shortfall == 0:
        agrees = scale == 1 or whole <= 2**24
    else:
        is_near = np.float32(float(scale)) == value and whole <= 2**22
        agrees = is_near and (shortfall <= scale / 2**25 or whole % scale.denominator != 0)
    return whole // scale.denominator if agrees else int(np.float32(int(length)) * value)


def _by_sizes(x: Tensor, axes: Sequence[int], sizes: Tensor, policy: str) -> list[Stretch]:
    wanted = sizes.dims()
    pairs = zip(axes, wanted, strict=False)
    if len(wanted) != len(axes) or any(size < 0 or (x.shape[axis] == 0 and size != 0) for axis, size in pairs):
        raise ModelError(f"axes {list(axes)} of shape {x.shape} cannot get the sizes {wanted}")
    stretches = [Stretch(a, x.shape[a], size, *_ratio(size, x.shape[a])) for a, size in zip(axes, wanted, strict=True)]
    if policy == "stretch":
        return stretches
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"there is no keep_aspect_ratio_policy {policy!r}")
    up, down = stretches[0].up, stretches[0].down
    for other in stretches[1:]:
        is_smaller = other.up * down < up * other.down
        if (policy == "not_larger" and is_smaller) or (policy == "not_smaller" and not is_smaller):
            up, down = other.up, other.down
    return [Stretch(s.axis, s.length, (2 * s.length * up + down) // (2 * down), up, down) for s in stretches]


def _ratio(size: Dim, length: Dim) -> tuple[Dim, Dim]:
    """`size / length`, as a plain whole number where it is one in every call."""
    if length == 0:
        return 1, 1
    factor, rest = divide(size, length)
    return (factor, 1) if isinstance(factor, int) and same(rest, 0) else (size, length)


def _fractions(*values: float) -> list[Fraction]:
    """The simple fractions that float32 values stand for, such as 3/10; failing that, multiples of 2 ** -30."""
    simple = [Fraction(value).limit_denominator(1000) for value in values]
    if all(np.float32(float(fraction)) == np.float32(value) for fraction, value in zip(simple, values, strict=True)):
        return simple
    return [Fraction(round(value * 2**30), 2**30) for value in values]


def _regions(roi: Tensor | None, count: int) -> list[tuple[Fraction, Fraction]]:
    """The part of each axis to be resized, where 0 is its first element and 1 its last."""
    bounds = [float(bound) for bound in roi.numpy().flat] if roi and roi.size != 0 else [0.0] * count + [1.0] * count
    if len(bounds) != 2 * count or not all(map(math.isfinite, bounds)):
        raise ModelError(f"roi must be {2 * count} finite numbers, not {bounds}")
    return [(start, end) for start, end in map(_fractions, bounds[:count], bounds[count:])]


def _line(coordinates: str, stretch: Stretch) -> Line:
    _, length, size, up, down = stretch
    match coordinates:
        case "align_corners" | "pytorch_half_pixel" if size <= 1:
            return Line(0, 0, 1)
        case "align_corners":
            return Line(length - 1, 0, size - 1)
        case "asymmetric":
            return Line(down, 0, up)
        case "half_pixel" | "pytorch_half_pixel":
            return Line(2 * down, down - up, 2 * up)
        case "half_pixel_symmetric":
            return Line(2 * down, (length - 1) * up - (size - 1) * down, 2 * up)
        case "tf_half_pixel_for_nn":
            return Line(2 * down, down, 2 * up)
    raise ModelError(f"there is no coordinate_transformation_mode {coordinates!r}")


def _crop_line(stretch: Stretch, start: Fraction, end: Fraction) -> Line:
    unit = math.lcm(start.denominator, end.denominator)
    first, last = int(start * unit) * (stretch.length - 1), int(end * unit) * (stretch.length - 1)
    if stretch.size <= 1:
        return Line(0, first + last, 2 * unit)
    if (abs(first) + abs(last) + unit * stretch.length) * stretch.size >= 2**60:
        raise UnsupportedError("its coordinates do not fit 64 bits")
    return Line(last - first, first * (stretch.size - 1), unit * (stretch.size - 1))


def _nearest(x: Tensor, stretch: Stretch, line: Line, rounding: str) -> Tensor:
    # Each rounding is a floor after a shift, which is counted in halves of the unit.
    shifts = {
        "floor": 0,
        "ceil": 2 * line.unit - 1,
        "round_prefer_ceil": line.unit,
        "round_prefer_floor": line.unit - 1,
    }
    if rounding not in shifts:
        raise ModelError(f"there is no nearest_mode {rounding!r}")
    line = Line(2 * line.slope, 2 * line.offset + shifts[rounding], 2 * line.unit)
    if same((stretch.down, line.slope * stretch.up), (1, line.unit)) and 0 <= line.offset < line.slope:
        return repeat(x, stretch.axis, stretch.up, each=True)
    return x.gather(stretch.axis, (line.numerators(stretch.size) / line.unit).clip(0, stretch.length - 1))


def _filtered(x: Tensor, stretch: Stretch, line: Line, weights: Filter) -> Tensor:
    axis, length, size, up, down = stretch
    if size == 0:
        return x.slice(axis, 0, 0)
    widens = weights.antialias and up < down
    radius = ceil_div(RADIUS[weights.mode] * down, up) if widens else RADIUS[weights.mode]
    # Division rounds towards zero, so go one element up first. Only points outside a crop's input are lower still.
    shifted = (line.numerators(size) + line.unit).reshape([size, 1])
    taps = iota(2 * radius) - (radius - 1)
    index = shifted / line.unit - 1 + taps
    offset = taps.cast(x.dtype) - shifted.map("rem", line.unit).cast(x.dtype) / line.unit
    weight = filter_weight(weights.mode, offset * up / down if widens else offset, weights.cubic_a)
    if weights.exclude_outside:
        weight = where((index >= 0) & (index < length), weight, 0)
    if weights.exclude_outside or widens:
        weight = weight / weight.sum(1, keepdims=True)
    index = index.clip(0, length - 1)

    def term(index: Tensor, weight: Tensor) -> Tensor:
        values = x.gather(axis, index)
        if weights.antialias:  # its taps are rounded up in number, and the spare ones may hold an infinity
            values = where(weight.equal(0), 0, values)
        return values * weight

    if not isinstance(radius, int) or 2 * radius > _MOST_UNROLLED_TAPS:
        return term(index, weight.reshape([*weight.shape, *[1] * (x.rank - axis - 1)])).sum(axis + 1)
    terms = [
        term(index.slice(1, tap, 1).reshape([size]), along(weight.slice(1, tap, 1), axis, x.rank))
        for tap in range(2 * radius)
    ]
    return sum(terms[1:], terms[0])


def _working_type(dtype: DType) -> DType:
    if element(dtype).kind == "bool":
        raise UnsupportedError("bool values cannot be interpolated")
    if not is_float(dtype) and dtype.itemsize == 8:
        raise UnsupportedError("no float type holds every 64-bit integer")
    return FLOAT32 if dtype == FLOAT32 or dtype.itemsize < 4 else FLOAT64


def _narrowed(x: Tensor, dtype: DType) -> Tensor:
    """Back in the input's type. The specification is silent on integers, so they round and saturate."""
    if x.dtype == dtype or element(dtype).kind in ("float", "bool"):
        return x.cast(dtype)
    return x.map("round").clip(*extremes(dtype)).cast(dtype)
