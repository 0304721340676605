"""TensorFlow's stateless random numbers, bit for bit: Philox-4x32 with ten rounds (Salmon et al., 2011).

Each 32-bit word is held in a uint64, so that one Mul gives both halves of a product. Rejection sampling gives each
result a stretch of the stream to itself, so all results can make a fixed number of tries at once.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from onnxcl.converters.handlers.bits import MANTISSAS
from onnxcl.converters.handlers.transcendental import log1p
from onnxcl.converters.handlers.values import Operand, Value, concatenate, translates

_WORD = 2**32 - 1
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_SEED_KEY = 0x02461E29_3EC8F720  # what TensorFlow scrambles a seed with
_PHILOX = (1, 3)  # tf.random.Algorithm: by name, and chosen automatically
_STRETCH = 256  # that TensorFlow sets aside for a result that may take several tries
_GAMMA_TRIES = 6  # all of them fail less than twice in 10⁸ times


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
    numbers = _normals(_blocks(_stream(*source), shape, 2 if dtype == TensorProto.DOUBLE else 4), dtype)
    return _arranged(numbers.cast(helper.tensor_dtype_to_np_dtype(dtype)), shape)


@translates("StatelessTruncatedNormal", "StatelessTruncatedNormalV2")
def truncated_normal(shape: Value, *source: Value, dtype: int = TensorProto.FLOAT) -> Value:
    """Each group of results is the first that lie within ±2 on its stretch. They fall short twice in 10¹⁰ times."""
    group, blocks = (2, 5) if dtype == TensorProto.DOUBLE else (4, 3)
    groups = (shape.cast(np.int64).product() + (group - 1)) / group
    places = groups.count_up().unsqueeze(1) * (_STRETCH * group // 4) + list(range(blocks))
    tries = _normals(_blocks_at(_stream(*source), places.reshape(-1)), dtype).reshape(groups, 1, blocks * group)
    is_kept = abs(tries) < 2
    ranks = is_kept.cast(np.int32).apply("CumSum", shape.constant(2))
    is_chosen = is_kept & ranks.equal(shape.constant(np.arange(group)[:, None] + 1, np.int32))
    numbers = is_chosen.where(tries, 0).apply("ReduceSum", [2])
    return _arranged(numbers.cast(helper.tensor_dtype_to_np_dtype(dtype)), shape)


@translates("StatelessRandomGammaV2", "StatelessRandomGammaV3")
def gamma(shape: Value, *others: Value) -> Value:
    """TensorFlow works in float64, which not every device has, so other types have its numbers but for rounding."""
    *source, given = others
    shape, alpha = shape.cast(np.int64), given.widened().reshape(-1)
    each, alphas = shape.part(0, shape.size(0) - given.rank).product(), given.sizes().product()
    starts = (each.count_up().unsqueeze(1) + alphas.count_up() * each).reshape(-1).unsqueeze(1) * _STRETCH
    places = (starts + list(range(_GAMMA_TRIES + 1))).reshape(-1)
    first, second = (_long_fraction(half, alpha.dtype) for half in _blocks_at(_stream(*source), places))
    sizes = each * alphas, 2 * (_GAMMA_TRIES + 1)
    normals, uniforms = _box_muller(first, second).reshape(*sizes), concatenate([first, second], 1).reshape(*sizes)
    alpha = alpha.apply("Expand", shape.vector(each, alphas)).reshape(-1).unsqueeze(1)
    exponential = -log1p(-uniforms.apply("Gather", [1], axis=1))
    numbers = alpha.equal(1).where(exponential, _marsaglia_tsang(alpha, normals, uniforms, starts * 0))
    return numbers.cast(given.dtype).reshape(shape)


@translates("StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def uniform_integers(shape: Value, *others: Value) -> Value:
    *source, least, end = others
    if least.dtype.itemsize == 8:
        bits = concatenate(_blocks(_stream(*source), shape, 2), axis=1)
    else:
        bits = _cut(_words(_blocks(_stream(*source), shape, 4)))
    span = (end.cast(np.int64) - least.cast(np.int64)).cast(np.uint64)
    return _arranged(bits.apply("Mod", span).cast(least.dtype) + least, shape)


def _marsaglia_tsang(alpha: Value, normals: Value, uniforms: Value, zeros: Value) -> Value:
    """A column of gamma variates. A row of `normals` and of `uniforms` holds the same blocks, as two numbers each."""

    def take(last: Value, unused: Value) -> tuple[Value, Value]:
        """A block is taken whole and used backwards. Returns the next number's place, and the first unused block."""
        is_left = last.apply("Mod", 2).equal(1)
        return is_left.where(last - 1, unused * 2 + 1), is_left.where(unused, unused + 1)

    is_small = alpha < 1
    d = is_small.where(alpha + 2 / 3, alpha - 1 / 3)
    c = 1 / (d.apply("Sqrt") * 3)
    normal_at = uniform_at = unused = zeros
    tries = []
    for _ in range(_GAMMA_TRIES):
        normal_at, unused = take(normal_at, unused)
        y = c * normals.apply("GatherElements", normal_at, axis=1)
        is_valid, (place, after) = y > -1, take(uniform_at, unused)
        uniform_at, unused = is_valid.where(place, uniform_at), is_valid.where(after, unused)
        limit = d * _log1p_beyond_cube(is_valid.where(y, 0)) * 3
        is_accepted = is_valid & (uniforms.apply("GatherElements", place, axis=1).apply("Log") < limit)
        tries.append((is_accepted, y + 1, take(uniform_at, unused)[0]))
    root, boost_at = c / c, zeros  # 1, or as in TensorFlow NaN for an alpha far below 0
    for is_accepted, candidate, place in reversed(tries):
        root, boost_at = is_accepted.where(candidate, root), is_accepted.where(place, boost_at)
    boost = uniforms.apply("GatherElements", boost_at, axis=1).apply("Pow", 1 / alpha)
    return d * root * root * root * is_small.where(boost, 1)


def _log1p_beyond_cube(y: Value) -> Value:
    """log(1 + y) without the first three terms of its series, which would cancel where alpha is large."""
    square = y * y
    series = square * square * (y * (y * (y / 7 - 1 / 6) + 1 / 5) - 1 / 4)
    return (abs(y) < 1 / 16).where(series, (y + 1).apply("Log") - y + square * (0.5 - y / 3))


def _normals(halves: tuple[Value, Value], dtype: int) -> Value:
    if dtype == TensorProto.DOUBLE:
        return _box_muller(*map(_long_fraction, halves))
    pairs = concatenate(halves, axis=1).reshape(-1).unsqueeze(1)
    return _box_muller(_fraction(pairs), _fraction(_shifted(pairs, 32)))


def _box_muller(first: Value, second: Value) -> Value:
    """Two columns of fractions give a sine and a cosine in each row."""
    radius, angle = (first.apply("Max", 1e-7).apply("Log") * -2).apply("Sqrt"), second * math.tau
    return first.constant([True, False], bool).where(angle.apply("Sin"), angle.apply("Cos")) * radius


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
    return _blocks_at(stream, count.count_up())


def _blocks_at(stream: _Stream, places: Value) -> tuple[Value, Value]:
    low = places.cast(np.uint64) + stream.low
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


def _long_fraction(pair: Value, dtype: DTypeLike = np.float64) -> Value:
    """Of 52 bits, and below 1 even when rounded to `dtype`. The first of the two words gives the higher bits."""
    bits = (pair * 2**32 + _shifted(pair, 32)).apply("BitwiseAnd", 2**52 - 1).cast(np.int64)
    return (bits.cast(dtype) * 2.0**-52).at_most(1 - 2.0 ** -(MANTISSAS[np.dtype(dtype).name] + 1))


def _shifted(x: Value, bits: Operand) -> Value:
    return x.apply("BitShift", bits, direction="RIGHT")


def _cut(x: Value) -> Value:
    return x.apply("BitwiseAnd", _WORD)
