"""Reductions, segments, searches and CTC under their public names, at real sizes, and differentiated."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import onnxcl
from tests.converters.support import normal, on_device
from tests.converters.test_core_gradients import gradients
from tests.converters.test_operations import check
from tests.support import assert_close

SEGMENTS = np.int32([0, 0, 2, 2, 2, 5])


def lengths(logits, batch_axis):
    return tf.fill([tf.shape(logits)[batch_axis]], tf.shape(logits)[1 - batch_axis])


def test_a_gap_between_segments_is_zero():
    def reduced(x):
        segments = tf.cumsum(tf.cast(x > 5, tf.int32) * 2)
        return tf.math.segment_mean(x, segments), tf.math.segment_max(x, segments)

    check(reduced, np.float32([-1, -2, 9, 3]))


def test_blanks_alone_decode_to_nothing():
    def decode(logits):
        (labels,), _ = tf.nn.ctc_greedy_decoder(logits, lengths(logits, 1))
        return tf.sparse.to_dense(labels, -1)

    check(decode, normal(6, 2, 4) + np.float32([0, 0, 0, 99]))


def test_large_integers_are_sorted_exactly():
    check(lambda x: (tf.sort(x), tf.argsort(x)), np.int32([3, 1, 2, 1, 0]) + 1_700_000_000, tolerance=0)


def test_a_long_table_is_searched_without_comparing_every_pair():
    values = normal(300_000)
    check(lambda table, x: tf.searchsorted(table, x, "right"), np.sort(values), values, tolerance=0)


@pytest.mark.slow
def test_keras_s_beam_search_keeps_tensorflow_s_beams():
    """So many steps and so few beams that the order of pruning shows."""
    check(lambda x: keras.ops.ctc_decode(x, lengths(x, 0), "beam_search", beam_width=6), normal(40, 30, 5) * 2)


@pytest.mark.slow
def test_keras_s_ctc_loss_takes_labels_and_logits_of_any_length():
    def loss(labels, logits):
        return keras.ops.ctc_loss(labels, logits, lengths(labels, 0) - 1, lengths(logits, 0))

    run = on_device(
        tf.function(loss), input_signature=[tf.TensorSpec([None] * 2, "int32"), tf.TensorSpec([None, None, 12])]
    )
    labels, logits = np.int32([[1, 1, 2], [3, 2, 0]]), normal(2, 7, 12)
    assert_close(run(labels, logits), [loss(labels, logits).numpy()], 1e-5)


@pytest.mark.slow
def test_a_sparse_lookup_fills_its_empty_rows():
    table = normal(9, 4)

    def look_up(ids):
        return tf.nn.safe_embedding_lookup_sparse(table, tf.sparse.from_dense(ids), default_id=2)

    check(look_up, np.int32([[1, 0, 3], [0, 0, 0], [7, 7, 0]]))


def sparse_ctc_loss(x):
    labels = tf.SparseTensor([[0, 0], [0, 1], [1, 0]], np.int32([1, 1, 0]), [2, 2])
    return tf.compat.v1.nn.ctc_loss(labels, tf.reshape(x, [4, 2, 3]), [4, 3])


DIFFERENTIATED = {
    "segments": lambda x: [f(x, SEGMENTS) for f in (tf.math.segment_mean, tf.math.segment_max, tf.math.segment_prod)],
    "sparse segments": lambda x: tf.sparse.segment_sqrt_n(x, [1, 1, 0, 4, 5, 2], SEGMENTS),
    "running": lambda x: [tf.math.cumprod(x, exclusive=True), tf.math.cumulative_logsumexp(x, 1, reverse=True)],
    "ranks": lambda x: [tf.math.top_k(x, 2).values, tf.math.reduce_euclidean_norm(x, 0)],
    "ragged": lambda x: tf.RaggedTensor.from_value_rowids(x, SEGMENTS).to_tensor(),
    "ctc": sparse_ctc_loss,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients_equal_tensorflow_s(name):
    function, arguments = DIFFERENTIATED[name], [normal(6, 4)]
    assert_close(gradients(onnxcl.tf_function(function, fallback="error"), arguments), gradients(function, arguments))
