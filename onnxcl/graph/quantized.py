"""Weights of a few bits each, which stay packed until a kernel has them in registers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxcl.graph.dims import Dim, divide
from onnxcl.graph.dtypes import FLOAT32, Data, DType
from onnxcl.graph.primitives import Primitive, Spec

WORD = np.dtype("uint32")


@dataclass(frozen=True)
class Dequantize(Primitive):
    """Rows of `length` floats, each (code - zero point) × scale. It never folds, since that would grow a constant.

    The inputs are unsigned words […, words] that hold the codes, then scales and zero points, which are scalars or
    have one element for each `block` of a row. Codes of 16 or 32 bits are floats, and one to a word.
    """

    folds: ClassVar[bool] = False
    bits: int
    block: int
    length: int
    fields: int = 1  # a word's codes are dealt in turn to this many equal parts of it, so that a mask picks neighbours
    may_round: bool = False  # whether the model lets a product round its other side to 8 bits

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((*inputs[0].shape[:-1], self.length), FLOAT32)

    def evaluate(self, *inputs: Data) -> Data:
        words, *others = inputs
        scales, zeros = (x[..., np.arange(self.length) // self.block] if x.ndim else x for x in others)
        return np.asarray((self.codes(words).astype(FLOAT32) - zeros.astype(FLOAT32)) * scales)

    def codes(self, words: Data) -> Data:
        if self.bits > 8:
            return words[..., : self.length]
        shifts = np.array([self.shift(place) for place in range(self.per_word(words.dtype))], words.dtype)
        codes = (words[..., None] >> shifts & 2**self.bits - 1).astype(np.uint8)
        return np.asarray(codes.reshape(*words.shape[:-1], -1)[..., : self.length])

    def per_word(self, dtype: DType) -> int:
        return 1 if self.bits > 8 else 8 * dtype.itemsize // self.bits

    def shift(self, place: Dim) -> Dim:
        """The lowest bit of a word's code number `place`."""
        turn, field = divide(place, self.fields)
        return field * (32 // self.fields) + turn * self.bits


@dataclass(frozen=True)
class Words(Primitive):
    """The memory of narrow integers, as words of 32 bits along the last axis. It costs nothing."""

    def infer(self, *inputs: Spec) -> Spec:
        (*lead, length), dtype = inputs[0]
        return Spec((*lead, length * dtype.itemsize // WORD.itemsize), WORD)

    def evaluate(self, *inputs: Data) -> Data:
        return np.ascontiguousarray(inputs[0]).view(WORD)


def pack_codes(codes: Data, bits: int) -> Data:
    """Bytes that hold the rows of unsigned `codes`, the first in the lowest bits."""
    per_byte = 8 // bits
    codes = pad_axis(codes.astype(np.uint8), -1, per_byte)
    packed = codes[..., ::per_byte].copy()
    for place in range(1, per_byte):
        packed |= codes[..., place::per_byte] << place * bits
    return packed


def as_words(packed: Data) -> Data:
    return np.ascontiguousarray(pad_axis(packed, -1, WORD.itemsize)).view(WORD)


def pad_axis(x: Data, axis: int, multiple: int) -> Data:
    """With zeros at the end. It is `x` itself if none are needed."""
    amounts = [(0, 0)] * x.ndim
    amounts[axis] = (0, -x.shape[axis] % multiple)
    return np.pad(x, amounts) if amounts[axis][1] else x
