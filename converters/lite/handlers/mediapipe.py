"""MediaPipe's custom operators. `lite/mediapipe.py` reads their options, and has versions for the check."""

import math
from collections.abc import Sequence

import numpy as np

from onnxcl.converters.handlers.values import Value, concatenate, translates
from onnxcl.converters.lite.mediapipe import Window


@translates("TFL_Convolution2DTransposeBias")
def transposed_convolution(x: Value, kernel: Value, bias: Value, *, custom_options: Sequence[int]) -> Value:
    window = Window.read(bytes(custom_options), np.array(kernel.shape[1:3]))
    cut = window.size - window.stride if window.is_same else np.zeros(2, int)
    before = cut.clip(0) // 2
    y = x.transpose(0, 3, 1, 2).apply(
        "ConvTranspose",
        kernel.transpose(3, 0, 1, 2),
        bias,
        strides=window.stride.tolist(),
        pads=[*before.tolist(), *(cut.clip(0) - before).tolist()],
        output_padding=(-cut).clip(0).tolist(),
    )
    return y.transpose(0, 2, 3, 1)


@translates("TFL_MaxPoolingWithArgmax2D")
def max_pooling_with_argmax(x: Value, *, custom_options: Sequence[int]) -> list[Value]:
    """An index counts within its window, and is a float with 0.1 added."""
    window = Window.read(bytes(custom_options))
    sizes, size, stride = x.sizes(1, 3), x.constant(window.size), x.constant(window.stride)
    count = ((sizes - 1) if window.is_same else (sizes - size)) / stride + 1
    reach = (count - 1) * stride + 1
    padding = (reach - 1 + size - sizes).at_least(0)
    padded = x.apply("Pad", x.vector(padding / 2, padding - padding / 2), -math.inf, [1, 2])
    taps = [
        padded.apply("Slice", list(place), reach + list(place), [1, 2], stride).unsqueeze(4)
        for place in np.ndindex(*window.size)
    ]
    windows = concatenate(taps, axis=4)
    best = windows.apply("ReduceMax", [4], keepdims=0)
    places = windows.apply("ArgMax", axis=4, keepdims=0).cast(x.dtype) + 0.1
    return [best if window.limits is None else best.apply("Clip", *window.limits), places]


@translates("TFL_MaxUnpooling2D")
def max_unpooling(x: Value, places: Value, *, custom_options: Sequence[int]) -> Value:
    window = Window.read(bytes(custom_options))
    if (window.size != window.stride).any():
        raise ValueError("its strides must equal its window")
    numbers = x.constant(np.arange(window.size.prod()).reshape(window.size[0], 1, window.size[1], 1), x.dtype)
    spread, chosen = (each.unsqueeze(2, 4) for each in (x, places.apply("Floor")))
    return chosen.equal(numbers).where(spread, 0).reshape(x.sizes() * [1, *window.size.tolist(), 1])


@translates("TFL_Resampler")
def resampler(image: Value, warp: Value) -> Value:
    return _sampled(image, *warp.split(2, axis=3))


@translates("TFL_TransformTensorBilinear")
def transform_tensor(image: Value, matrix: Value, *, output_height: int = 0, output_width: int = 0) -> Value:
    """The matrix takes the centres of the result's pixels into the image. Beyond its outermost centres all is 0."""
    _require_second_version(output_height > 0)
    rows, columns = np.indices((1, output_height, output_width, 1))[1:3] + 0.5
    x, y = (each - 0.5 for each in _transformed(matrix, *(image.constant(x, image.dtype) for x in (columns, rows))))
    height, width = (image.size(axis).cast(image.dtype) for axis in (1, 2))
    return ((x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)).where(_sampled(image, x, y), 0)


@translates("TFL_TransformLandmarks")
def transform_landmarks(landmarks: Value, matrix: Value) -> Value:
    _require_second_version(landmarks.rank == 3)
    x, y, depth = (landmarks.apply("Slice", [start], [end], [2]) for start, end in ((0, 1), (1, 2), (2, 3)))
    x, y = _transformed(matrix, x, y)
    return x.apply("Concat", y, depth, axis=2)


@translates("TFL_Landmarks2TransformMatrix")
def landmarks_to_matrix(
    landmarks: Value,
    *,
    left_rotation_idx: int,
    right_rotation_idx: int,
    subset_idxs: Sequence[int] = (),
    output_height: int = 0,
    output_width: int = 0,
    scale_x: float = 1,
    scale_y: float = 1,
    target_rotation_radians: float = 0,
) -> Value:
    """The matrix that crops the box around a subset, once the line from left to right is rotated to the target."""
    _require_second_version(len(subset_idxs) > 0)

    def constant(contents: Sequence[float] | Sequence[Sequence[float]]) -> Value:
        return landmarks.constant(contents, landmarks.dtype)

    points = landmarks.reshape(-1, 3).apply("Slice", [0], [2], [1])
    line = points.apply("Gather", [right_rotation_idx]) - points.apply("Gather", [left_rotation_idx])
    length = line.apply("ReduceL2")
    cosine, sine = math.cos(target_rotation_radians), math.sin(target_rotation_radians)
    # The directions of the crop's own axes, as rows.
    direction = (length > 0).where(line / length, constant([1, 0]))
    across = direction.apply("MatMul", constant([[cosine, -sine], [sine, cosine]]))
    axes = across.apply("Concat", across.apply("MatMul", constant([[0, 1], [-1, 0]])), axis=0)
    rotated = points.apply("Gather", list(subset_idxs)).apply("MatMul", axes.transpose(1, 0))
    low, high = rotated.apply("ReduceMin", [0]), rotated.apply("ReduceMax", [0])
    extent = (high - low) * constant([scale_x, scale_y])
    corner = ((low + high - extent) * 0.5).apply("MatMul", axes).transpose(1, 0)
    steps = axes.transpose(1, 0) * (extent / constant([output_width, output_height]))
    rows = steps.apply("Concat", constant([[0], [0]]), corner, axis=1)
    return rows.apply("Concat", constant([[0, 0, 1, 0], [0, 0, 0, 1]]), axis=0).reshape(1, 4, 4)


def _require_second_version(holds: bool) -> None:
    if not holds:
        raise ValueError("it is the first version of MediaPipe's operator, and only the second is translated")


def _transformed(matrix: Value, x: Value, y: Value) -> list[Value]:
    entries = matrix.reshape(-1).part(0, 8).split(8)
    return [row[0] * x + row[1] * y + row[3] for row in (entries[:4], entries[4:])]


def _sampled(image: Value, x: Value, y: Value) -> Value:
    """The image, read bilinearly at positions in pixels, with zeros around the image."""
    height, width = (image.size(axis).cast(image.dtype) for axis in (1, 2))
    grid = ((x * 2 + 1) / width - 1).apply("Concat", (y * 2 + 1) / height - 1, axis=3)
    return image.transpose(0, 3, 1, 2).apply("GridSample", grid.apply("Clip", -3, 3)).transpose(0, 2, 3, 1)
