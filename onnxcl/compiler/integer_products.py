"""Products of 8-bit integers with known weights, exact, on a dot instruction.

They arrive as products of int32, or of floats that were dequantised. Either way the bytes are found again behind them.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from onnxcl.codegen.contraction import find_run
from onnxcl.codegen.tile_rules import choose_integer_tile
from onnxcl.compiler.matrices import quantized_matrix
from onnxcl.compiler.products import is_shallow, problem_of
from onnxcl.graph.contractions import Contract
from onnxcl.graph.dims import Dim, product, same
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, INT32, Data, DType, extremes, is_float
from onnxcl.graph.primitives import Cast, Conv, Copy, Map
from onnxcl.graph.quantized import WORD, Words, pad_axis
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.views import Pad, View
from onnxcl.plan.target import Target
from onnxcl.targets.dots import PLAIN_PAIRS

_BYTES = (np.dtype("int8"), np.dtype("uint8"))
_LONGEST = 2**31 // 255**2  # terms whose sum fits an int32
_SHORT_RUN = 8  # words; with fewer, a tap has too little work to pay for its address
_QUAD = 4  # words that a GPU loads at once


class Activations(NamedTuple):
    """`views` of (`codes` - `zero`) × `scale`. Any padding among them stands for the zero point."""

    codes: Tensor
    zero: Tensor
    scale: Tensor | None
    views: list[View]


class Weights(NamedTuple):
    """(`codes` - `zeros`) × `scales`, with signed bytes as [terms, columns]."""

    codes: Data
    zeros: Data
    scales: Data | None


def integer_product(node: Tensor, inputs: list[Tensor], target: Target) -> Tensor | None:
    """The result of a MatMul or a Conv, if its sides are bytes."""
    (x, w), conv = inputs, node.op if isinstance(node.op, Conv) else None
    is_single = conv.groups == 1 if conv else same(product(w.shape[:-2]), 1)
    if target.dot is None or not is_single:
        return None
    has_quicker_floats = target.dot is PLAIN_PAIRS or (target.units and target.options.precision != "fp32")
    if is_float(node.dtype) and has_quicker_floats:
        return None
    if (left := _activations(x)) is None or (right := _weights(w)) is None:
        return None
    if is_float(node.dtype) and len(right.codes) > _LONGEST:
        return None
    kernel = tuple(map(int, w.shape[:-2])) if conv else ()
    sums = _multiply(left, right, conv, kernel, target).reshape(node.shape)
    if right.scales is None:
        return sums
    scales = constant(right.scales.astype(FLOAT32))
    return (sums.cast(FLOAT32) * (scales if left.scale is None else scales * left.scale.widen())).cast(node.dtype)


def _activations(x: Tensor) -> Activations | None:
    views, scale, zero = list[View](), None, None
    while x.dtype not in _BYTES:
        is_scalar = len(x.inputs) == 2 and same(x.inputs[1].size, 1) and same(x.inputs[0].shape, x.shape)
        if isinstance(x.op, View) and zero is None and not (isinstance(x.op, Pad) and x.op.fill != 0):
            views.insert(0, x.op)
        elif x.op == Map("mul") and is_scalar and is_float(x.dtype) and scale is None and zero is None:
            scale = x.inputs[1].reshape(())
        elif x.op == Map("sub") and is_scalar and x.dtype == INT32 and zero is None:
            zero = x.inputs[1].reshape(())
        elif x.op not in (Cast(FLOAT32), Cast(FLOAT16, rounds=False)) and not (
            x.op == Cast(INT32) and x.inputs[0].dtype in _BYTES
        ):
            return None
        x = x.inputs[0]
    zero = zero or constant(0, INT32)
    return Activations(x, zero, scale, views) if _fits(zero.base, x.dtype) else None


def _fits(zero: Tensor, dtype: DType) -> bool:
    """Whether a zero point is one of the codes, as it must be for padding to hold it."""
    if zero.value is not None:
        return bool(extremes(dtype)[0] <= zero.value.item() <= extremes(dtype)[1])
    return zero.op == Cast(INT32) and zero.inputs[0].dtype == dtype


def _weights(w: Tensor) -> Weights | None:
    if w.dtype == INT32 and w.value is not None:
        values = w.value.reshape(-1, w.value.shape[-1])
        least, greatest = values.min(0).astype(np.int64), values.max(0).astype(np.int64)
        zeros = np.minimum(127 - greatest, 0) + np.maximum(-128 - least, 0)  # none, wherever signed bytes will do
        zeros = zeros.astype(INT32)  # which may wrap around, as the sums then do
        return Weights((values + zeros).astype(np.int8), zeros, None) if (greatest - least < 256).all() else None
    matrix = quantized_matrix(w, is_transposed=True)
    if matrix is None or matrix.op.bits != 8 or matrix.op.block < matrix.op.length or is_float(matrix.zeros.dtype):
        return None
    codes = (matrix.op.codes(matrix.words) ^ 128).view(np.int8).T
    return Weights(codes, matrix.zeros.reshape(-1).astype(INT32) - 128, matrix.scales.reshape(-1))


def _multiply(left: Activations, right: Weights, conv: Conv | None, kernel: tuple[int, ...], target: Target) -> Tensor:
    """[rows, columns], as int32."""
    assert target.dot is not None
    dtype = np.dtype(target.dot.left)
    fields = WORD.itemsize // dtype.itemsize
    chunk = fields * (_QUAD if target.backend == "gpu" else 1)
    image, zero = _as_words(left, dtype, chunk)
    codes = pad_axis(right.codes.reshape(int(product(kernel)), -1, right.codes.shape[1]), 1, chunk)

    def windows(x: Tensor, run: Dim) -> Tensor:
        x = x.windows(kernel, conv.strides, conv.dilations) if conv else x
        return x.reshape((1, product(x.shape[: -1 - len(kernel)]), product(kernel) * image.shape[-1] // run, run))

    run = image.shape[-1]
    if conv and conv.dilations[-1] == 1 and run < _SHORT_RUN and target.backend == "cpu":
        image, run = _stored(image), run * kernel[-1]  # a whole row of a window is then one run
    rows = windows(image, run)
    if not is_shallow(rows) or (found := find_run(rows)) is None or found.stride != 1:
        rows = windows(_stored(image), run)
    words = np.ascontiguousarray(codes.reshape(int(rows.shape[2]), -1, fields, codes.shape[2]).swapaxes(2, 3))
    sums = _contract(rows, constant(words.view(f"u{fields}")[None, ..., 0]), dtype, target)

    # The sum of (a - zero)(b - zeros) is that of ab, less zero × the sum of (b - zeros), less zeros × the sum of a.
    totals = right.codes.sum(0, INT32) - len(right.codes) * right.zeros.astype(INT32)
    if zero.value is None or zero.value.any():
        sums = sums - zero * constant(totals)
    if right.zeros.any():
        centred = reduce(_viewed, left.views, left.codes.cast(INT32) - left.zero).sum(-1, keepdims=True)
        per_row = centred.windows(kernel, conv.strides, conv.dilations) if conv else centred
        per_row = per_row.reshape((sums.shape[0], product(kernel))).sum(1, keepdims=True) + zero * len(right.codes)
        sums = sums - per_row * constant(right.zeros.astype(INT32))
    return sums


def _as_words(left: Activations, dtype: DType, chunk: int) -> tuple[Tensor, Tensor]:
    """The activations in memory as `dtype`, viewed as words, and the zero point that they then have."""
    if dtype.itemsize > 1:
        shift, zero = -left.zero, constant(0, INT32)
    else:
        shift = constant(extremes(dtype)[0] - extremes(left.codes.dtype)[0], INT32)
        zero = left.zero + shift
    views, rank = list(left.views), reduce(_viewed, left.views, left.codes).rank
    pads: list[View] = []  # which a product reads as zeros without their being stored
    while (
        views
        and isinstance(views[-1], Pad)
        and views[-1].axis < rank - 1
        and zero.value is not None
        and zero.value == 0
    ):
        pads.insert(0, views.pop())
    if any(isinstance(view, Pad) for view in views):
        x = reduce(_viewed, views, left.codes.cast(INT32) - left.zero) + zero
    else:
        x = reduce(_viewed, views, left.codes.cast(INT32) + shift)
    words = Tensor.make(Words(), _stored(x.cast(dtype).pad_to_multiple(-1, chunk)))
    return reduce(_viewed, pads, words), zero


def _contract(left: Tensor, right: Tensor, dtype: DType, target: Target) -> Tensor:
    problem, columns = problem_of(left, right, "fp32", "along", target), right.shape[3]
    tile = choose_integer_tile(problem, target)
    left, right = left.pad_to_multiple(3, tile.depth), right.pad_to_multiple(2, tile.depth)
    right = right.pad_to_multiple(3, tile.columns)
    panels = right.reshape((*right.shape[:3], right.shape[3] // tile.columns, tile.columns)).permute((0, 3, 1, 2, 4))
    sums = Tensor.make(Contract(problem, tile, columns, integers=dtype, has_finite_weights=True), left, panels)
    return sums.bitcast(INT32).reshape(sums.shape[1:])


def _viewed(x: Tensor, view: View) -> Tensor:
    return Tensor.make(view, x)


def _stored(x: Tensor) -> Tensor:
    return x if isinstance(x.op, Words) else Tensor.make(Copy(), x)
