"""TensorFlow's stateless discrete distributions, traced as formulas of its uniform and normal numbers.

Its own operations loop without a bound, and what its categorical one draws depends on the number of threads.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gen_stateless_random_ops, gen_stateless_random_ops_v2

from onnxcl.converters.pure.branches import depends_on_data
from onnxcl.errors import UnsupportedError

_MOST_CLASSES = 256  # for a running sum of probabilities. With more, its rounding would too often decide the class
_WIDEST_DEVIATION = 16  # of a count whose likely values fit in as many classes
_BELOW_ONE, _TINY = 1 - 2.0**-23, 2.0**-24


@contextlib.contextmanager
def plain_distributions() -> Iterator[None]:
    def when_traced(name: str) -> Callable[..., Any]:
        original = getattr(gen_stateless_random_ops, name)
        return lambda *given, **named: (original if tf.executing_eagerly() else _FORMULAS[name])(*given, **named)

    formulas: dict[str, Any] = {name: when_traced(name) for name in _FORMULAS}
    gamma = partial(_gamma, gen_stateless_random_ops_v2.stateless_random_gamma_v3)
    with (
        mock.patch.multiple(gen_stateless_random_ops, **formulas),
        mock.patch.object(gen_stateless_random_ops_v2, "stateless_random_gamma_v3", gamma),
    ):
        yield


def _gamma(original: Callable[..., Any], shape: Any, alpha: Any, **stream: Any) -> Any:
    """It has a translation, but the derivative of a rejection sampler's arithmetic is not the distribution's."""

    def refuse(gradient: Any) -> Any:
        raise UnsupportedError(
            "The parameters of a gamma or beta distribution have no gradient through its draws. Use stop_gradient."
        )

    if tf.is_symbolic_tensor(alpha) and depends_on_data(alpha):
        alpha = tf.custom_gradient(lambda x: (tf.identity(x), refuse))(alpha)
    return original(shape, alpha=alpha, **stream)


def _categorical(logits: Any, num_samples: Any, seed: Any, output_dtype: Any) -> Any:
    logits = _fixed(logits)
    logits = tf.where(tf.math.is_finite(logits), logits, -np.inf)[:, None]
    shape = [tf.shape(logits)[0], num_samples]
    if logits.shape[-1] is not None and logits.shape[-1] <= _MOST_CLASSES:
        return _inverse_cdf(logits, shape, seed, output_dtype)
    fractions = tf.random.stateless_uniform([*shape, tf.shape(logits)[-1]], seed) + _TINY
    return tf.argmax(logits - tf.math.log(-tf.math.log(fractions)), -1, output_dtype)  # Gumbel's noise


def _binomial(shape: Any, seed: Any, counts: Any, probs: Any, dtype: Any) -> Any:
    most = tf.get_static_value(counts)
    classes = _MOST_CLASSES if most is None else min(_MOST_CLASSES, int(np.max(most, initial=0)) + 1)
    n, probs = _fixed(counts), _fixed(probs)
    p = tf.minimum(probs, 1 - probs)  # of the rarer outcome

    def ratio(k: Any) -> Any:
        return tf.maximum(n[..., None] - k + 1, 0) / k * (p / (1 - p))[..., None]

    rare = _count(shape, seed, ratio, (n * p, n * p * (1 - p), n * p * (1 - p) * (1 - 2 * p)), classes)
    return tf.cast(tf.where(probs > 0.5, n - rare, rare), dtype)


def _poisson(shape: Any, seed: Any, lam: Any, dtype: Any) -> Any:
    rate = _fixed(lam)
    return tf.cast(_count(shape, seed, lambda k: rate[..., None] / k, (rate, rate, rate), _MOST_CLASSES), dtype)


def _count(shape: Any, seed: Any, ratio: Callable[[Any], Any], cumulants: tuple[Any, Any, Any], classes: int) -> Any:
    """One of the values around the mean, where `ratio(k)` is P(k) / P(k - 1).

    Too wide a distribution is drawn as a normal one with its skew (Cornish and Fisher's expansion).
    """
    mean, variance, third = cumulants
    least = tf.maximum(tf.floor(mean) - classes // 2, 0)
    steps = tf.math.log(ratio(least[..., None] + tf.range(1.0, classes + 1)))
    near = least + tf.cast(_inverse_cdf(tf.cumsum(steps, -1, exclusive=True), shape, seed, tf.int32), tf.float32)
    z = tf.random.stateless_normal(shape, seed)
    wide = tf.round(mean + tf.sqrt(variance) * z + third / tf.maximum(variance, 1) * (z * z - 1) / 6)
    return tf.where(variance <= _WIDEST_DEVIATION**2, near, wide)


def _inverse_cdf(logits: Any, shape: Any, seed: Any, dtype: Any) -> Any:
    """Its fractions begin with the twenty bits that TensorFlow's in float64 do, so it draws as one thread would."""
    pairs = tf.random.stateless_uniform(tf.concat([tf.cast(shape, tf.int32), [2]], 0), seed)
    high, low = tf.unstack(pairs * [8, 2.0**-20], 2, -1)
    fractions = tf.minimum(high - tf.floor(high) + low, _BELOW_ONE)
    weights = tf.exp(logits - tf.reduce_max(logits, -1, keepdims=True))
    sums = tf.where(weights > 0, tf.cumsum(weights, -1), 0)  # so that no rounding gives an impossible class a chance
    is_beyond = sums > fractions[..., None] * tf.reduce_max(sums, -1, keepdims=True)
    return tf.argmax(tf.cast(is_beyond, tf.int32), -1, dtype)


def _fixed(parameter: Any) -> Any:
    return tf.stop_gradient(tf.cast(parameter, tf.float32))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "stateless_multinomial": _categorical,
    "stateless_random_binomial": _binomial,
    "stateless_random_poisson": _poisson,
}
