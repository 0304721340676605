"""Resizing images. TensorFlow's are channels-last, and all but the nearest neighbour's result is float32."""

import math
from collections.abc import Callable

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("ResizeBilinear")
def resize_bilinear(images: Value, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0) -> Value:
    unaligned = "half_pixel" if half_pixel_centers else "asymmetric"
    coordinates = "align_corners" if align_corners else unaligned
    sizes = images.vector(images.size(0), size.cast(np.int64), images.sizes(3))
    floats = images.cast(np.float32)
    return floats.apply("Resize", None, None, sizes, mode="linear", coordinate_transformation_mode=coordinates)


@translates("ResizeNearestNeighbor")
def resize_nearest(images: Value, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0) -> Value:
    """Which neighbour wins a tie depends on how TensorFlow's float32 rounds, so this follows its arithmetic."""
    result = images
    for axis in (1, 2):
        old, new = images.size(axis), size.cast(np.int64).entry(axis - 1)
        scale = _scale(old, new, align_corners)
        position = (new.count_up().cast(np.float32) + (0.5 if half_pixel_centers else 0)) * scale
        nearest = (position + 0.5 if align_corners else position).cast(np.int64)
        result = result.apply("Gather", nearest.apply("Min", old - 1), axis=axis)
    return result


@translates("ResizeBicubic")
def resize_bicubic(images: Value, size: Value, *, align_corners: int = 0, half_pixel_centers: int = 0) -> Value:
    """TensorFlow takes its weights from a table of 1024 steps, which makes them differ from ONNX's."""
    result, half = images.cast(np.float32), 0.5 if half_pixel_centers else 0
    for axis in (1, 2):
        old, new = images.size(axis), size.cast(np.int64).entry(axis - 1)
        position = (new.count_up().cast(np.float32) + half) * _scale(old, new, align_corners) - half
        position = position.unsqueeze(1)
        whole, taps = position.apply("Floor"), images.constant([-1, 0, 1, 2], np.float32)
        distance = (((position - whole) * 1024).apply("Round") / 1024 - taps).apply("Abs")
        source, weight = (whole + taps).cast(np.int64), _cubic(0, 0.5 if half_pixel_centers else 0.75)(distance)
        if half_pixel_centers:
            weight = ((source >= 0) & (source < old)).where(weight, 0)
        result = _weighted(result, axis, source.at_least(0).at_most(old - 1), weight)
    return result


@translates("ResizeArea")
def resize_area(images: Value, size: Value, *, align_corners: int = 0) -> Value:
    """Each new pixel is the mean of the old ones, weighted by how much of each it covers."""
    result = images.cast(np.float32)
    for axis in (1, 2):
        old, new = images.size(axis), size.cast(np.int64).entry(axis - 1)
        scale, number = _scale(old, new, align_corners), new.count_up().cast(np.float32).unsqueeze(1)
        start, end = number * scale, (number + 1) * scale
        source = start.apply("Floor") + (old / (new - align_corners).at_least(1) + 2).count_up().cast(np.float32)
        covered = end.apply("Min", source + 1) - start.apply("Max", source)
        covered = covered.unsqueeze(*range(2, 5 - axis))
        pixels = result.apply("Gather", source.cast(np.int64).apply("Min", old - 1), axis=axis)
        result = (covered > 0).where(pixels * covered, 0).apply("ReduceSum", [axis + 1], keepdims=0) / scale
    return result


def _scale(old: Value, new: Value, align_corners: int) -> Value:
    if align_corners:
        corners = (new > 1).cast(np.int64)
        old, new = old - corners, new - corners
    return old.cast(np.float32) / new.cast(np.float32)


def _weighted(images: Value, axis: int, source: Value, weight: Value) -> Value:
    """Each new row or column is a weighted mean of its sources, or zero if they have no weight."""
    total = weight.apply("ReduceSum", [1])
    weight = (weight / (abs(total) > 0).where(total, 1)).unsqueeze(*range(2, 5 - axis))
    return (images.apply("Gather", source, axis=axis) * weight).apply("ReduceSum", [axis + 1], keepdims=0)


@translates("ScaleAndTranslate")
def scale_and_translate(
    images: Value, size: Value, scale: Value, translation: Value, *, kernel_type: str = "lanczos3", antialias: int = 1
) -> Value:
    """What `tf.image.resize` uses for antialiasing and for its wider filters: a weighted sum along each axis."""
    radius, kernel = _KERNELS[kernel_type]
    result = images.cast(np.float32)
    for axis in (1, 2):
        new, factor, shift = (vector.entry(axis - 1) for vector in (size.cast(np.int64), scale, translation))
        old, step = images.size(axis).cast(np.float32), factor.apply("Reciprocal")
        stretch = step.apply("Max", 1) if antialias else step.constant([1], np.float32)
        centre = ((new.count_up().cast(np.float32) + 0.5) * step - step * shift).unsqueeze(1)
        reach = stretch * radius
        first = (centre - reach - 0.5).apply("Ceil").apply("Max", 0)
        taps = (reach.apply("Ceil") * 2 + 1).apply("Min", old).cast(np.int64).count_up()
        source = first + taps.cast(np.float32)
        inside = (source < old) & (source <= centre + reach - 0.5) & (centre >= 0) & (centre <= old)
        weight = inside.where(kernel(((source + 0.5 - centre) * stretch.apply("Reciprocal")).apply("Abs")), 0)
        result = _weighted(result, axis, source.apply("Min", old - 1).cast(np.int64), weight)
    return result


def _lanczos(radius: int) -> Callable[[Value], Value]:
    def kernel(x: Value) -> Value:
        angle = x * math.pi
        return (x > 1e-3).where(angle.apply("Sin") * (angle / radius).apply("Sin") * radius / (angle * angle), 1)

    return kernel


def _cubic(b: float, c: float) -> Callable[[Value], Value]:
    """Mitchell and Netravali's family."""

    def kernel(x: Value) -> Value:
        near = (x * (2 - 1.5 * b - c) + (2 * b + c - 3)) * x * x + (1 - b / 3)
        far = ((x * (-b / 6 - c) + (b + 5 * c)) * x - (2 * b + 8 * c)) * x + (4 * b / 3 + 4 * c)
        return (x < 1).where(near, far)

    return kernel


_KERNELS: dict[str, tuple[float, Callable[[Value], Value]]] = {  # the radius, and the weight at a distance within it
    "box": (1, lambda x: ((-x + 0.5).apply("Sign") + 1) / 2),
    "triangle": (1, lambda x: -x + 1),
    "gaussian": (1.5, lambda x: (x < 1.5).where((x * x * -2).apply("Exp"), 0)),
    "keyscubic": (2, _cubic(0, 0.5)),
    "mitchellcubic": (2, _cubic(1 / 3, 1 / 3)),
    **{f"lanczos{radius}": (radius, _lanczos(radius)) for radius in (1, 3, 5)},
}
