"""Draws that take rejection sampling or a search, against Keras's own numbers or the distribution's formula."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import onnxcl

pytestmark = pytest.mark.slow
COUNT = 20_000


def on_device(function):
    return onnxcl.tf_function(function, fallback="error")


def assert_distributed(draws, probabilities):
    """By Kolmogorov and Smirnov's test, at a level of one in a million. The values are 0, 1 and so on."""
    counts = np.bincount(np.int64(draws), minlength=len(probabilities))
    assert not counts[np.equal(probabilities, 0)].any()
    assert np.abs(np.cumsum(counts / len(draws) - probabilities)).max() < 2.7 / len(draws) ** 0.5


def binomial(n, p):
    def log_choices(k):
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    return [math.exp(log_choices(k) + k * math.log(p) + (n - k) * math.log1p(-p)) for k in range(n + 1)]


def poisson(rate):
    return [math.exp(k * math.log(rate) - rate - math.lgamma(k + 1)) for k in range(int(2 * rate) + 30)]


def test_keras_random_draws_the_numbers_of_keras():
    def draw(seeds, alpha, logits):
        return (
            keras.random.gamma((500, 7), alpha, seed=seeds),
            keras.random.beta((500, 7), 0.2, alpha, seed=seeds),
            keras.random.truncated_normal((499, 7), 1, 2, seed=seeds),
            keras.random.categorical(logits, 9, seed=seeds),
        )

    ours, theirs = keras.random.SeedGenerator(1), keras.random.SeedGenerator(1)
    given = tf.constant([0.2, 0.7, 1, 1.01, 3, 80, 1e6]), tf.constant([[0, 1, -np.inf, 2], [-np.inf, 50, 51, np.nan]])
    traced = on_device(lambda *given: draw(ours, *given))
    for _ in range(2):
        for found, expected in zip(traced(*given), draw(theirs, *given), strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_counts_and_classes_have_their_distributions():
    trials, chances = [1, 9, 300, 1000, 5000, 100_000], [0.3, 0.9, 0.01, 0.5, 0.2, 0.9999]
    rates, weights = [0.1, 4, 250, 300], np.arange(300) % 7

    @on_device
    def draw():
        return (
            keras.random.binomial((COUNT, 6), trials, chances, seed=1),
            keras.random.binomial((COUNT, 3), 2, [0, 0.5, 1], seed=2),
            tf.random.poisson([COUNT], rates),
            keras.random.categorical(tf.math.log(np.float32([weights])), COUNT, seed=3)[0],
        )

    keras.utils.set_random_seed(0)
    many, few, events, classes = (x.numpy().T for x in draw())
    expected = [*map(binomial, trials, chances), [1, 0, 0], [0.25, 0.5, 0.25], [0, 0, 1], *map(poisson, rates)]
    for draws, probabilities in zip([*many, *few, *events, classes], [*expected, weights / weights.sum()], strict=True):
        assert_distributed(draws, probabilities)


def test_unseeded_gamma_variates_have_their_moments_and_are_fresh_in_each_call():
    alpha, rate = np.float32([0.3, 1, 9]), 2
    draw = on_device(lambda: tf.random.gamma([COUNT], alpha, rate))
    keras.utils.set_random_seed(0)
    first, second = draw().numpy() * rate, draw().numpy() * rate
    assert (np.abs(first.mean(0) - alpha) < 5 * np.sqrt(alpha / COUNT)).all()
    assert (np.abs(first.var(0) - alpha) < 5 * np.sqrt((2 * alpha**2 + 6 * alpha) / COUNT)).all()
    assert np.abs(np.corrcoef(first.T, second.T) - np.eye(6)).max() < 5 / COUNT**0.5


def test_a_gradient_for_the_shape_of_a_gamma_distribution_is_refused():
    alpha = tf.Variable([2.0, 3.0])

    def gradient(held):
        with tf.GradientTape() as tape:
            y = keras.random.gamma((4, 2), held(alpha), seed=1) * alpha
        return tape.gradient(y, alpha)

    np.testing.assert_allclose(on_device(lambda: gradient(tf.stop_gradient))(), gradient(tf.stop_gradient), 1e-5)
    with pytest.raises(onnxcl.UnsupportedError, match="gamma or beta distribution have no gradient"):
        on_device(lambda: gradient(tf.identity))()
