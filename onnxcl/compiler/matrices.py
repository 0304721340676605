"""The weights of a product as a matrix on the host, with a row for each column of the result."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxcl.graph.dims import index_symbol, same
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.graph.indexing import reindex
from onnxcl.graph.primitives import Cast
from onnxcl.graph.quantized import WORD, Dequantize, as_words, pack_codes, pad_axis
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.views import Permute, Reshape

_LEAST_BLOCK = 16


class Matrix(NamedTuple):
    """A `Dequantize` and its inputs."""

    op: Dequantize
    words: Data
    scales: Data
    zeros: Data

    def padded(self, terms: int) -> Matrix:
        """With rows of a multiple of that many terms. Those that are added must be multiplied by zeros."""
        length, per_word = -(-self.op.length // terms) * terms, self.op.per_word(self.words.dtype)
        block = self.op.block if self.op.block < self.op.length else length
        words = _resized(self.words, length // per_word)
        scales, zeros = (_resized(x, -(-length // block)) if x.ndim else x for x in self[2:])
        return Matrix(replace(self.op, block=block, length=length), words, scales, zeros)

    def in_fields(self, fields: int) -> Matrix:
        op, words = replace(self.op, fields=fields), np.zeros_like(self.words)
        for place in range(op.per_word(WORD)):
            words |= (self.words >> self.op.shift(place) & 2**op.bits - 1) << op.shift(place)
        return self._replace(op=op, words=words)

    def panels(self, columns: int) -> list[Tensor]:
        """The inputs, each as [panels, words or blocks, columns]."""
        padded = (pad_axis(x, 0, columns) if x.ndim else x for x in self[1:])
        return [constant(x.reshape(-1, columns, x.shape[1]).swapaxes(1, 2).copy() if x.ndim else x) for x in padded]

    def tensors(self) -> list[Tensor]:
        return [constant(x) for x in self[1:]]


def quantized_matrix(x: Tensor, *, is_transposed: bool) -> Matrix | None:
    """`x` is […, columns] if it `is_transposed`, and otherwise [rows, …]. Its blocks must lie along the other axes."""
    source, views = x, list[Permute | Reshape]()
    while isinstance(source.op, Permute | Reshape) or (isinstance(source.op, Cast) and _keeps_floats(source)):
        views = [source.op, *views] if not isinstance(source.op, Cast) else views
        (source,) = source.inputs
    if not isinstance(op := source.op, Dequantize) or any(part.value is None for part in source.inputs):
        return None
    words, scales, zeros = (part.numpy() for part in source.inputs)
    zeros = zeros.flat[0] if (zeros == zeros.flat[0]).all() else zeros
    rows = int(x.shape[-1 if is_transposed else 0])
    length = int(x.size) // rows
    if _lies_in_rows(source, views, x, rows, is_transposed):
        is_regular = op.block >= op.length or (op.block >= _LEAST_BLOCK and op.block.bit_count() == 1)
        return Matrix(op, words, scales, np.asarray(zeros)) if is_regular else None
    if op.block < op.length:
        return None

    def arranged(values: Data) -> Data:
        values = np.broadcast_to(values, tuple(map(int, source.shape)))
        for view in views:
            values = view.evaluate(values)
        return values.reshape(length, rows).T if is_transposed else values.reshape(rows, length)

    scales, zeros = (arranged(values) if values.ndim else np.asarray(values) for values in (scales, zeros))
    if any(values.ndim and (values != values[:, :1]).any() for values in (scales, zeros)):
        return None
    words = as_words(pack_codes(arranged(op.codes(words)), op.bits))
    scales, zeros = (values[:, :1].copy() if values.ndim else values for values in (scales, zeros))
    return Matrix(replace(op, block=length, length=length), words, scales, zeros)


def float_matrix(rows: Data) -> Matrix:
    op = Dequantize(8 * rows.itemsize, rows.shape[1], rows.shape[1])
    return Matrix(op, rows, np.ones((), FLOAT32), np.zeros((), FLOAT32))


def _keeps_floats(x: Tensor) -> bool:
    return x.op in (Cast(FLOAT32), Cast(np.dtype("float16"), rounds=False))


def _lies_in_rows(source: Tensor, views: list[Permute | Reshape], x: Tensor, rows: int, is_transposed: bool) -> bool:
    """Whether the rows of `source` are those that are wanted."""
    shape = rows, x.size // rows
    wanted = index_symbol("n", shape[0]), index_symbol("k", shape[1])
    index = reindex(wanted[::-1], shape[::-1], x.shape) if is_transposed else reindex(wanted, shape, x.shape)
    shapes = [source.shape]
    for view in views:
        shapes.append(view.reshaped(shapes[-1]))
    for view, before in zip(reversed(views), reversed(shapes[:-1]), strict=True):
        index = view.source(index, before)
    return same(source.shape, shape) and same(index, wanted)


def _resized(x: Data, length: int) -> Data:
    return x[:, :length] if x.shape[1] > length else pad_axis(x, 1, length)
