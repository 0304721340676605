"""Draws from TensorFlow's hidden generator. ONNX's have the same distribution, but not the same values."""

import zlib

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("RandomUniform")
def uniform(shape: Value, *, result_dtype: np.dtype[np.floating], seed: int = 0, seed2: int = 0) -> Value:
    draws = _drawn("RandomUniformLike", shape, seed, seed2).cast(result_dtype)
    return draws if result_dtype.itemsize >= 4 else (draws < 1).where(draws, 0)  # rounding must not reach 1


@translates("RandomStandardNormal")
def normal(shape: Value, *, result_dtype: np.dtype[np.floating], seed: int = 0, seed2: int = 0) -> Value:
    return _drawn("RandomNormalLike", shape, seed, seed2).cast(result_dtype)


@translates("RandomUniformInt")
def uniform_integers(shape: Value, least: Value, end: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    """A float32 has too few random bits for a wide range, so three draws give 21 each."""
    bits = shape.constant(0)
    for part in range(3):
        bits = bits * 2**21 + (_drawn("RandomUniformLike", shape, seed, seed2, part) * 2**21).cast(np.int64)
    return bits.apply("Mod", end.cast(np.int64) - least.cast(np.int64)).cast(least.dtype) + least


def _drawn(operator: str, shape: Value, seed: int, seed2: int, part: int = 0) -> Value:
    """tf2onnx takes the absence of a seed for the seed 0, which makes all draws of a model the same."""
    mixed = float(zlib.crc32(f"{seed} {seed2} {part}".encode()) >> 8)
    return shape.cast(np.int64).apply("ConstantOfShape").apply(operator, **({"seed": mixed} if seed or seed2 else {}))
