"""Operations of losses and metrics, in forms whose gradients are right as well as their values."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Value, labels: Value) -> list[Value]:
    """The second output is the gradient. A label out of range is an error, as in TensorFlow on a CPU."""
    classes = logits.size(1)
    labels = labels.cast(np.int64).unsqueeze(1).checked_indices(classes)
    logarithms = logits.apply("LogSoftmax", axis=1)
    loss = -logarithms.apply("GatherElements", labels, axis=1).squeeze(1)
    return [loss, logarithms.apply("Exp") - labels.equal(classes.count_up()).cast(logits.dtype)]


@translates("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Value, labels: Value) -> list[Value]:
    if logits.shape[-1] in (None, 1):  # one logit may stand for all classes
        logits = logits.apply("Expand", labels.sizes())
    logarithms = logits.apply("LogSoftmax", axis=-1)
    return [-(labels * logarithms).apply("ReduceSum", [1], keepdims=0), logarithms.apply("Exp") - labels]


@translates("InTopKV2")
def in_top_k(scores: Value, labels: Value, k: Value) -> Value:
    """Ties count in the label's favour. A label out of range, or a score that is not finite, is a miss."""
    labels, k = labels.cast(np.int64).unsqueeze(1), k.cast(np.int64)
    nearest = labels.apply("Min", scores.size(1) - 1).apply("Max", 0)
    better = (scores > scores.apply("GatherElements", nearest, axis=1)).cast(np.int64)
    rank = (abs(scores) < np.inf).where(better, k).apply("ReduceSum", [1])
    return ((rank < k) & nearest.equal(labels)).squeeze(1)
