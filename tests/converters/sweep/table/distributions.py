"""Random numbers from TensorFlow's hidden generator"""

import tensorflow as tf

from tests.converters.sweep.rows import Data, Param, Row

NOTE = "The distribution is TensorFlow's, but not the draws, so the check refuses a model whose result shows them."
COUNT = 4000  # at which a mean is within a tenth of a deviation but for once in a billion


def moments(x, mean, deviation):
    """Two draws of a model must differ, even where their arguments are the same."""
    first, second = ((tf.cast(draw, tf.float32) - mean) / deviation for draw in x)
    means = tf.stack([tf.reduce_mean(first), tf.reduce_mean(first * second), (tf.reduce_mean(first**2) - 1) / 2])
    return tf.shape(first), tf.abs(means) < 0.1


def uniform(x, low):
    return moments([tf.random.uniform([COUNT, tf.size(x)], low, low + 6, x.dtype) for _ in "ab"], low + 3, 3**0.5)


def integers(x, low):
    low = tf.cast(low, x.dtype)
    draws = [tf.random.uniform([COUNT, tf.size(x)], low, low + 7, x.dtype) for _ in "ab"]
    return moments(draws, tf.cast(low + 3, tf.float32), 2), tf.reduce_min(draws), tf.reduce_max(draws)


def normal(x):
    return moments([tf.random.normal([COUNT, tf.size(x)], 2, 3, x.dtype) for _ in "ab"], 2, 3)


def dropout(x, kept):
    """As TensorFlow 1 wrote it, which is the identity where everything is kept."""
    return x / kept * tf.floor(kept + tf.random.uniform(tf.shape(x)))


def shuffled(x):
    rows = tf.random.shuffle(tf.range(COUNT)[:, None] + tf.zeros_like(x))
    return tf.sort(rows, 0), tf.reduce_sum(tf.cast(rows[:, 0] == tf.range(COUNT), tf.int32)) < 20


def categorical(logits):
    draws = tf.one_hot(tf.random.categorical(logits, COUNT), tf.shape(logits)[1])
    return tf.abs(tf.reduce_mean(draws, 1) - tf.nn.softmax(logits)) < 0.05


x, shared = Data("a"), {"empty": "", "note": NOTE}
ROWS = [
    Row("RandomUniform", call=uniform, x=x, low=(0, -2), types="float32 float16 float64", **shared),
    Row("RandomUniform", label="dropout", call=dropout, x=Data("a b"), kept=Param(1.0, constant=True)),
    Row("RandomUniformInt", call=integers, x=x, low=Param(0, -3, 2_000), types="int32 int64", **shared),
    Row("RandomStandardNormal", call=normal, x=x, types="float32 float16 float64", **shared),
    Row("RandomShuffle", call=shuffled, x=x, types="int32", **shared),
    Row("Multinomial", call=categorical, logits=Data("a b", without="special"), **shared),
]
