"""Reading images at computed positions: crops of boxes, and warps such as Keras's random rotation and zoom."""

from collections.abc import Callable

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("CropAndResize")
def crop_and_resize(
    images: Value, boxes: Value, owners: Value, size: Value, *, method: str = "bilinear", extrapolation_value: float = 0
) -> Value:
    batch, height, width, channels = map(images.size, range(4))
    top, left, bottom, right = boxes.split(4, axis=1)
    y, has_row = _across_box(top, bottom, height, size.entry(0))
    x, has_column = _across_box(left, right, width, size.entry(1))
    y, x = y.unsqueeze(2), x.unsqueeze(1)
    pixels = images.reshape(batch * height * width, channels)
    owners = owners.cast(np.int64).checked_indices(batch).unsqueeze(1, 2)

    def read(row: Value, column: Value) -> Value:
        place = (owners * height + row.cast(np.int64)) * width + column.cast(np.int64)
        return pixels.apply("Gather", place).cast(np.float32)

    def between(position: Value, read_at: Callable[[Value], Value]) -> Value:
        low = position.apply("Floor")
        first, second = read_at(low), read_at(position.apply("Ceil"))
        return first + (second - first) * (position - low).unsqueeze(3)

    if method == "nearest":
        result = read(_rounded(y), _rounded(x))
    else:
        result = between(y, lambda row: between(x, lambda column: read(row, column)))
    inside = has_row.unsqueeze(2, 3) & has_column.unsqueeze(1, 3)
    return inside.where(result, extrapolation_value)


def _across_box(start: Value, end: Value, length: Value, count: Value) -> tuple[Value, Value]:
    """[boxes, count] positions, and whether each is in the image. At its edge that depends on how they are rounded."""
    last, steps = (length - 1).cast(np.float32), (count - 1).cast(np.float32)
    spacing = (end - start) * last / steps.apply("Max", 1)
    spread = start * last + count.cast(np.int64).count_up().cast(np.float32) * spacing
    position = (steps > 0).where(spread, (start + end) * 0.5 * last)
    inside = (position >= 0) & (position <= last)
    return inside.where(position, 0), inside


@translates("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    images: Value,
    transforms: Value,
    size: Value,
    fill: Value | None = None,
    *,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Value:
    """Not GridSample, which has no wrapping and no fill value, and mirrors and rounds otherwise."""
    batch, height, width, channels = map(images.size, range(4))
    tall, wide = height.cast(np.float32), width.cast(np.float32)
    rows, columns = (size.entry(axis).cast(np.int64).count_up().cast(np.float32) for axis in range(2))
    rows, columns = rows.unsqueeze(0, 2, 3), columns.unsqueeze(0, 1, 3)
    t = transforms.unsqueeze(1, 2).split(8, axis=3)
    depth = t[6] * columns + t[7] * rows + 1
    finite = ~depth.equal(0)
    depth = finite.where(depth, 1)
    x = _folded((t[0] * columns + t[1] * rows + t[2]) / depth, wide, fill_mode)
    y = _folded((t[3] * columns + t[4] * rows + t[5]) / depth, tall, fill_mode)

    pixels = images.reshape(batch, height * width, channels)
    tops = (batch.count_up() * 0).unsqueeze(1, 2, 3)  # one transform may serve every image
    exact = images.dtype if interpolation == "NEAREST" else np.float32
    outside = images.constant(0, exact) if fill is None else fill.cast(images.dtype).cast(exact)

    def read(row: Value, column: Value) -> Value:
        near_row, near_column = _clamped(row, tall), _clamped(column, wide)
        place = (tops + near_row.cast(np.int64)) * width + near_column.cast(np.int64)
        value = pixels.apply("GatherND", place, batch_dims=1).cast(exact)
        if fill_mode != "CONSTANT":  # a neighbour beyond the edge then has no weight
            return value
        return (near_row.equal(row) & near_column.equal(column)).where(value, outside)

    if interpolation == "NEAREST":
        result = read(_rounded(y), _rounded(x))
    else:
        top, left = y.apply("Floor"), x.apply("Floor")
        bottom, right = top + 1, left + 1
        upper, lower = ((right - x) * read(row, left) + (x - left) * read(row, right) for row in (top, bottom))
        result = (bottom - y) * upper + (y - top) * lower
    return finite.where(result, outside).cast(images.dtype)


def _folded(position: Value, length: Value, mode: str) -> Value:
    """Where a position outside the image reads from. TensorFlow's wrapping is not quite periodic, and is kept so."""
    if mode == "CONSTANT":
        return position
    last = length - 1
    if mode == "REFLECT":
        period = length * 2
        before = position + period * (-position / period).apply("Floor")
        before = (before < -length).where(before + period, -before - 1)
        after = position - period * (position / period).apply("Floor")
        after = (after < length).where(after, period - after - 1)
    elif mode == "WRAP":
        period = last.apply("Max", 1)
        before = position + length * ((-position / period).apply("Floor") + 1)
        after = position - length * (position / period).apply("Floor")
    else:
        return _clamped(position, length)
    return _clamped((position < 0).where(before, (position > last).where(after, position)), length)


def _clamped(position: Value, length: Value) -> Value:
    return position.apply("Max", 0).apply("Min", length - 1)


def _rounded(position: Value) -> Value:
    """Halves go away from zero."""
    distance = abs(position)
    whole = distance.apply("Floor")
    return (distance - whole < 0.5).where(whole, whole + 1) * position.apply("Sign")
