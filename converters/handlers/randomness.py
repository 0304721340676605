"""TensorFlow's stateless random numbers, bit for bit: Philox-4x32 with ten rounds (Salmon et al., 2011).

Each 32-bit word is held in a uint64, so that one Mul gives both halves of a product.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from onnxcl.converters.handlers.bits import MANTISSAS
from onnxcl.converters.handlers.values import Operand, Value, concatenate, translates

_WORD = 2**32 - 1
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_SEED_KEY = 0x02461E29_3EC8F720  # what TensorFlow scrambles a seed with
_PHILOX = (1, 3)  # tf.random.Algorithm: by name, and chosen automatically


class _Stream(NamedTuple):
    """Three uint64 vectors of one element: the key, and the halves of the first counter."""

    key: Value
    low: Value
    high: Value


@translates("StatelessRandomGetKeyCounter")
def key_and_counter(seed: Value) -> list[Value]:
    key, low, high = _stream(seed)
    return [key, low.apply("Concat", high, axis=0)]


@translates("StatelessRandomUniform", "StatelessRandomUniformV2")
def uniform(shape: Value, *source: Value, dtype: int = TensorProto.FLOAT) -> Value:
    if dtype == TensorProto.DOUBLE:
        return _arranged(_long_fraction(concatenate(_blocks(_stream(*source), shape, 2), axis=1)), shape)
    words = _words(_blocks(_stream(*source), shape, 4))
    return _arranged(_fraction(words, helper.tensor_dtype_to_np_dtype(dtype)), shape)


@translates("StatelessRandomNormal", "StatelessRandomNormalV2")
def normal(shape: Value, *source: Value, dtype: int = TensorProto.FLOAT) -> Value:
    """Box and Muller's method: each pair of fractions gives a sine and a cosine."""
    if dtype == TensorProto.DOUBLE:
        first, second = map(_long_fraction, _blocks(_stream(*source), shape, 2))
    else:
        pairs = concatenate(_blocks(_stream(*source), shape, 4), axis=1).reshape(-1).unsqueeze(1)
        first, second = _fraction(pairs), _fraction(_shifted(pairs, 32))
    radius, angle = (first.apply("Max", 1e-7).apply("Log") * -2).apply("Sqrt"), second * math.tau
    numbers = shape.constant([True, False], bool).where(angle.apply("Sin"), angle.apply("Cos")) * radius
    return _arranged(numbers.cast(helper.tensor_dtype_to_np_dtype(dtype)), shape)


@translates("StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def uniform_integers(shape: Value, *others: Value) -> Value:
    *source, least, end = others
    if least.dtype.itemsize == 8:
        bits = concatenate(_blocks(_stream(*source), shape, 2), axis=1)
    else:
        bits = _cut(_words(_blocks(_stream(*source), shape, 4)))
    span = (end.cast(np.int64) - least.cast(np.int64)).cast(np.uint64)
    return _arranged(bits.apply("Mod", span).cast(least.dtype) + least, shape)


def _stream(seed: Value, counter: Value | None = None, algorithm: Value | None = None) -> _Stream:
    """The older operations take a seed, and the newer a key, a counter and an algorithm."""
    if counter is None or algorithm is None:
        low, high = (seed.cast(np.int64).cast(np.uint64).entry(index) for index in range(2))
        key, high = _philox(_Stream(seed.constant([_SEED_KEY], np.uint64), low, high))
        return _Stream(key, seed.constant([0], np.uint64), high)
    if algorithm.known not in _PHILOX:
        raise ValueError("its algorithm is not Philox")
    return _Stream(seed, counter.entry(0), counter.entry(1))


def _blocks(stream: _Stream, shape: Value, each: int) -> tuple[Value, Value]:
    """Columns with the halves of as many 128-bit blocks as `shape` needs, if one block makes `each` elements."""
    count = (shape.cast(np.int64).product() + (each - 1)) / each
    low = count.count_up().cast(np.uint64) + stream.low
    carry = _shifted(low.apply("BitwiseXor", 2**64 - 1).apply("BitwiseAnd", stream.low), 63)
    first, second = _philox(_Stream(stream.key, low, stream.high + carry))
    return first.unsqueeze(1), second.unsqueeze(1)


def _philox(stream: _Stream) -> tuple[Value, Value]:
    """Only what is multiplied has to be cut to 32 bits, so the second and the fourth word are left uncut."""
    a, b, c, d = _cut(stream.low), _shifted(stream.low, 32), _cut(stream.high), _shifted(stream.high, 32)
    steps = a.constant(np.outer(range(10), _KEY_STEPS), np.uint64)
    keys = (_shifted(stream.key, a.constant([0, 32], np.uint64)) + steps).reshape(20)
    each = keys.split(20)
    for first, second in zip(each[::2], each[1::2], strict=True):
        p, q = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = _mixed(q, b, first), q, _mixed(p, d, second), p
    return a + b * 2**32, c + d * 2**32


def _mixed(product: Value, word: Value, key: Value) -> Value:
    return _cut(_shifted(product, 32).apply("BitwiseXor", word).apply("BitwiseXor", key))


def _words(halves: tuple[Value, Value]) -> Value:
    """Four for each block, uncut. They are chosen and not concatenated, so that a kernel reads them as one vector."""
    first, second = (half.cast(np.int64) for half in halves)  # onnxruntime has no Where for uint64
    chosen = first.constant([True, True, False, False], bool).where(first, second).cast(np.uint64)
    return _shifted(chosen, first.constant([0, 32, 0, 32], np.uint64))


def _arranged(numbers: Value, shape: Value) -> Value:
    shape = shape.cast(np.int64)
    return numbers.reshape(-1).part(0, shape.product()).reshape(shape)


def _fraction(word: Value, dtype: DTypeLike = np.float32) -> Value:
    """In [0, 1), from as many of the lowest bits as the type's mantissa has."""
    bits = MANTISSAS[np.dtype(dtype).name]
    return word.apply("BitwiseAnd", 2**bits - 1).cast(np.int32 if bits < 32 else np.int64).cast(dtype) * 2.0**-bits


def _long_fraction(pair: Value) -> Value:
    """The first of the two words gives the higher bits."""
    return _fraction(pair * 2**32 + _shifted(pair, 32), np.float64)


def _shifted(x: Value, bits: Operand) -> Value:
    return x.apply("BitShift", bits, direction="RIGHT")


def _cut(x: Value) -> Value:
    return x.apply("BitwiseAnd", _WORD)
