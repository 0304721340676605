"""The CTC loss (Graves et al., 2006) as one counted loop. TensorFlow's has sizes and a gradient that need the host."""

import math
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_ctc_ops

from onnxcl.converters.pure.branches import depends_on_data
from onnxcl.graph.graph import in_order

_ORIGINAL, _ORIGINAL_OF_SPARSE = tf.nn.ctc_loss, gen_ctc_ops.ctc_loss
_DEFAULTS = {
    "preprocess_collapse_repeated": False,
    "ctc_merge_repeated": True,
    "ignore_longer_outputs_than_inputs": False,
}
_ARRANGING = ("Cast", "ConcatV2", "GatherV2", "Reshape", "Squeeze", "Transpose")  # between a mask and sparse indices
_LOG_ZERO = -706.893623549172  # what TensorFlow takes for the logarithm of an impossible path, once for each step


def plain_ctc_loss(
    labels: Any,
    logits: Any,
    label_length: Any,
    logit_length: Any,
    logits_time_major: bool = True,
    unique: Any = None,
    blank_index: int | None = None,
    name: str | None = None,
) -> Any:
    """As `tf.nn.ctc_loss`."""
    if isinstance(labels, tf.SparseTensor) or tf.executing_eagerly():
        return _ORIGINAL(labels, logits, label_length, logit_length, logits_time_major, unique, blank_index, name)
    logits = tf.convert_to_tensor(logits)
    scores = tf.nn.log_softmax(tf.cast(logits if logits_time_major else tf.transpose(logits, [1, 0, 2]), tf.float32))
    labels, label_length, logit_length = (tf.cast(x, tf.int32) for x in (labels, label_length, logit_length))
    steps, rows, classes = tf.unstack(tf.shape(scores))
    blank = (blank_index or 0) + (classes if (blank_index or 0) < 0 else 0)
    labels = tf.where(tf.range(tf.shape(labels)[1]) < label_length[:, None], labels, blank)
    # A state for each label, and for a blank before each and after the last.
    pairs = tf.reshape(tf.stack([tf.zeros_like(labels) + blank, labels], -1), [rows, -1])
    states = tf.concat([pairs, tf.fill([rows, 1], blank)], 1)
    places = tf.range(tf.shape(states)[1])
    may_skip = (places % 2 == 1) & (states != _shifted(states, 2, -1))
    emitted = tf.transpose(tf.gather(tf.transpose(scores, [1, 0, 2]), states, axis=2, batch_dims=1), [1, 0, 2])
    never = _LOG_ZERO * tf.cast(steps, tf.float32)

    def advance(step: Any, paths: Any) -> tuple[Any, Any]:
        ways = [paths, _shifted(paths, 1, never), tf.where(may_skip, _shifted(paths, 2, never), never)]
        after = tf.where(step < logit_length[:, None], _log_sum(ways) + tf.gather(emitted, step), paths)
        return step + 1, tf.ensure_shape(after, paths.shape)

    start = tf.where(places == 0, 0.0, never) + tf.zeros_like(states, tf.float32)
    _, paths = tf.while_loop(lambda step, _: step < steps, advance, (0, start))
    last = 2 * label_length[:, None]
    ends = [tf.reduce_max(tf.where(places == place, paths, 2 * never), 1) for place in (last, last - 1)]
    return tf.cast(-_log_sum(ends), logits.dtype)


def plain_sparse_ctc_loss(logits: Any, indices: Any, values: Any, logit_length: Any, **settings: Any) -> Any:
    """As `tf.raw_ops.CTCLoss`, for labels that a mask has picked from dense ones, as in Keras's `ctc_batch_cost`."""
    found = _dense_labels(values) if tf.is_symbolic_tensor(values) and settings == _DEFAULTS else None
    if found is None:
        return _ORIGINAL_OF_SPARSE(logits, indices, values, logit_length, **settings)
    labels = tf.cast(found[0], tf.int32)
    is_kept = tf.reshape(found[1], tf.shape(labels)) & (labels < tf.shape(logits)[2] - 1)  # greater ones are padding
    labels = tf.gather(labels, tf.argsort(tf.cast(~is_kept, tf.int32), stable=True), batch_dims=1)
    length = tf.reduce_sum(tf.cast(is_kept, tf.int32), 1)
    is_repeat = (labels == _shifted(labels, 1, -1)) & (tf.range(tf.shape(labels)[1]) < length[:, None])
    has_path = length + tf.reduce_sum(tf.cast(is_repeat, tf.int32), 1) <= logit_length
    return tf.where(has_path, plain_ctc_loss(labels, logits, length, logit_length, blank_index=-1), math.inf), None


def _dense_labels(values: Any) -> tuple[Any, Any] | None:
    """The dense labels and the mask behind the values of sparse ones, if the trace shows them."""

    def source(x: Any, *through: str) -> Any:
        return source(x.op.inputs[0], *through) if x.op.type in through else x

    def operands(operation: Any) -> list[Any]:
        return [x.op for x in operation.inputs] if operation.type in _ARRANGING else []

    if (picking := source(values, "Cast").op).type != "GatherNd":
        return None
    labels, places = picking.inputs
    ends = [x for x in in_order([places.op], operands) if x.type not in _ARRANGING]
    masks = {(mask := source(x.inputs[0], "Reshape")).name: mask for x in ends if x.type == "Where"}
    is_plain = len(masks) == 1 and not any(depends_on_data(x.outputs[0]) for x in ends if x.type != "Where")
    return (labels, *masks.values()) if is_plain and labels.shape.rank == 2 else None


def _shifted(x: Any, by: int, fill: Any) -> Any:
    return tf.concat([tf.fill([tf.shape(x)[0], by], fill), x], 1)[:, :-by]


def _log_sum(terms: list[Any]) -> Any:
    peak = terms[0]
    for term in terms[1:]:
        peak = tf.maximum(peak, term)
    peak = tf.stop_gradient(peak)
    return peak + tf.math.log(sum(tf.exp(term - peak) for term in terms))
