"""3 × 3 convolutions with up to a quarter of the multiplications (Winograd's method; Lavin and Gray, 2016).

The image is cut into overlapping squares. Mixed by a small matrix, each place of a square becomes a matrix product of
its own over the channels, and the products are mixed back into a tile of the result.

That spreads an infinity, a NaN or the rounding of a huge value over its whole tile. So the last step also gets the
factors of the direct sum, with which it mends such tiles.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from onnxcl.codegen.contraction import has_vectors
from onnxcl.codegen.cost_model import cycles_to_move
from onnxcl.codegen.tile_rules import cycles
from onnxcl.compiler.products import in_halves, is_shallow, matmul
from onnxcl.graph.contractions import Matrix, Mix
from onnxcl.graph.dims import Shape, ceil_div, hint, multiple_of, product, same
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.graph.halves import STORAGE
from onnxcl.graph.primitives import Conv, Copy
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.tiles import Problem
from onnxcl.plan.target import Target

# By the size of a tile. Those of 4 are exact in binary, and round several times less than 0, ±1 and ±2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_MARGIN = 0.85  # it takes more memory and rounds more, so it must win clearly
_RUN = 16  # terms of a direct sum, between looks at whether it is still needed


class Matrices(NamedTuple):
    image: Data
    weights: Data
    result: Data


def choose_size(op: Conv, x: Tensor, weights: Shape, right: Tensor, target: Target) -> int | None:
    """The size of the tiles, or None where the direct way is better, which multiplies `x` by `right`."""
    is_known = right.value is not None and same(right.shape, weights)  # such weights are mixed beforehand
    is_plain = op.strides == (1, 1) and op.groups == 1 and same(weights[:2], (3, 3)) and x.dtype == FLOAT32
    is_plain &= is_known or op.dilations == (1, 1)
    # It needs floats, so it cannot compete with a matrix unit, nor with a CPU's weights in half the bytes.
    precision = target.options.precision
    is_exact = precision == "fp32" or not (target.units or (precision in STORAGE and target.backend == "cpu"))
    if not (target.options.winograd and is_plain and is_exact and all(multiple_of(n, 16) for n in weights[2:])):
        return None
    (batch, height, width, _), (_, _, channels, features) = map(hint, x.shape), map(hint, weights)
    down, across = op.dilations
    height, width = height - 2 * down, width - 2 * across  # of the result

    def cost(size: int | None) -> float:
        if size is None:
            direct = Problem(1, batch * height * width, features, 9, channels)
            if halves := in_halves(direct, x, right, target):
                return _MARGIN * cycles(*halves)
            # A CPU skips the taps that only meet padding.
            inside = max(1 - 2 * down / (3 * height), 1 / 3) * max(1 - 2 * across / (3 * width), 1 / 3)
            return _MARGIN * cycles(direct, target) * (inside if target.backend == "cpu" and down > 1 else 1)
        places = (size + 2) ** 2
        squares = batch * down * across * math.ceil(height / down / size) * math.ceil(width / across / size)
        mixed = [squares * channels, squares * features, *([] if is_known else [channels * features])]
        mixing = sum(cycles_to_move(8 * places * count, target) for count in mixed)
        return cycles(Problem(places, squares, features, 1, channels), target) + mixing

    return min((None, *_POINTS), key=cost)


def convolve(x: Tensor, weights: Tensor, dilations: tuple[int, ...], size: int, target: Target) -> Tensor:
    """A dilated convolution is a plain one of each of the images that are interleaved in `x`."""
    if dilations == (1, 1):
        return _convolve(x, weights, size, target)
    (batch, height, width, channels), (down, across), features = x.shape, dilations, weights.shape[3]
    rows, columns = ceil_div(height, down), ceil_div(width, across)
    x = x.pad_to_multiple(1, down).pad_to_multiple(2, across).reshape((batch, rows, down, columns, across, channels))
    y = _convolve(
        x.permute((0, 2, 4, 1, 3, 5)).reshape((batch * down * across, rows, columns, channels)), weights, size, target
    )
    y = y.reshape((batch, down, across, rows - 2, columns - 2, features)).permute((0, 3, 1, 4, 2, 5))
    y = y.reshape((batch, (rows - 2) * down, (columns - 2) * across, features))
    return y.slice(1, 0, height - 2 * down).slice(2, 0, width - 2 * across)


def _convolve(x: Tensor, weights: Tensor, size: int, target: Target) -> Tensor:
    matrices, places, (_, _, channels, features) = _matrices(size), (size + 2) ** 2, weights.shape
    squares = _squares(x, size)
    if weights.value is not None:
        right = _mix(matrices.weights, weights.reshape((3, 3, channels * features)))
    elif target.backend == "gpu" and is_shallow(weights) and has_vectors(weights, 2) and not has_vectors(weights, 3):
        right = _mix(matrices.weights, weights.move_axis(3, 0)).move_axis(0, 3)  # as the gradient's weights lie
    else:
        # A CPU goes through them a panel at a time, so that it packs each place's weights in order.
        width = 16 if target.backend == "cpu" and multiple_of(features, 16) else features
        panels = weights.reshape((3, 3, channels, features // width, width)).permute((3, 2, 0, 1, 4))
        right = _mix(matrices.weights, panels).permute((2, 3, 1, 0, 4))
    products = matmul(_by_place(squares), right.reshape((places, channels, features)), _in_floats(target))
    products = _by_square(products, (*squares.shape[:-1], features), target)
    run = _RUN if multiple_of(channels, _RUN) else 1
    runs = (3, 3, channels // run, run)
    factors = _windows(x).reshape((*_windows(x).shape[:3], *runs)), weights.reshape((*runs, features))
    return _mix(matrices.result, products, *factors, image=(x.shape[1] - 2, x.shape[2] - 2))


def correlate(x: Tensor, g: Tensor, size: int, target: Target) -> Tensor:
    """The gradient of the weights, from the squares that the convolution itself has mixed."""
    matrices, (channels, features) = _matrices(size), (x.shape[-1], g.shape[-1])
    tiles = g.pad_to_multiple(1, size).pad_to_multiple(2, size).windows((size, size), (size, size), (1, 1))
    left, right = _by_place(_squares(x, size)), _by_place(_mix(matrices.result.T, tiles))
    products = matmul(left.move_axis(1, 2), right, target)
    products = _by_square(products, (channels, size + 2, size + 2, features), target)
    return _mix(matrices.weights.T, products, _windows(x).permute((5, 3, 4, 0, 1, 2)), g).move_axis(0, 2)


def _in_floats(target: Target) -> Target:
    return replace(target, options=replace(target.options, precision="fp32"))


def _windows(x: Tensor) -> Tensor:
    return x.windows((3, 3), (1, 1), (1, 1))


def _squares(x: Tensor, size: int) -> Tensor:
    for axis in (1, 2):
        x = x.pad(axis, 0, ceil_div(x.shape[axis] - 2, size) * size + 2 - x.shape[axis])
    return _mix(_matrices(size).image, x.windows((size + 2, size + 2), (size, size), (1, 1)))


def _by_place(squares: Tensor) -> Tensor:
    *lead, side, _, channels = squares.shape
    return squares.reshape((product(lead), side * side, channels)).move_axis(1, 0)


def _by_square(products: Tensor, shape: Shape, target: Target) -> Tensor:
    """A CPU stores them that way too, so that mixing reads each square in one piece."""
    *lead, side, _, features = shape
    squares = products.reshape((side * side, product(lead), features)).move_axis(0, 1)
    return (Tensor.make(Copy(), squares) if target.backend == "cpu" else squares).reshape(shape)


def _mix(matrix: Data, x: Tensor, *factors: Tensor, image: Shape = ()) -> Tensor:
    rows: Matrix = tuple(map(tuple, matrix.astype(FLOAT32).tolist()))
    return Tensor.make(Mix(rows, image), x, *factors)


@cache
def _matrices(size: int) -> Matrices:
    """Toom and Cook's: polynomials are multiplied by their values at the points and at infinity."""
    points = np.array(_POINTS[size])
    others = [polyfromroots(np.delete(points, number)) for number in range(len(points))]
    scales = np.array([polyval(point, other) for point, other in zip(points, others, strict=True)])

    def powers(count: int) -> Data:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    image = np.vstack([*(np.append(other, 0) for other in others), polyfromroots(points)])
    return Matrices(image, powers(3) / np.append(scales, 1)[:, None], powers(size).T)
