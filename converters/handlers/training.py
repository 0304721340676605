"""Operations of losses and metrics, in forms whose gradients are right as well as their values."""

from typing import Any

import numpy as np

from onnxcl.converters.handlers.building import become, handles
from onnxcl.converters.handlers.values import Value, translates


@translates("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Value, labels: Value) -> list[Value]:
    """The second output is the gradient. A label out of range is an error, as in TensorFlow on a CPU."""
    classes, labels = logits.sizes(1, 2), labels.cast(np.int64).apply("Unsqueeze", [1])
    labels = (labels < 0).where(classes, labels)  # a gather would count a negative one from the end
    logarithms = logits.apply("LogSoftmax", axis=1)
    loss = -logarithms.apply("GatherElements", labels, axis=1).apply("Squeeze", [1])
    return [loss, logarithms.apply("Exp") - labels.apply("Equal", classes.count_up()).cast(logits.dtype)]


@translates("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Value, labels: Value) -> list[Value]:
    logarithms = logits.apply("LogSoftmax", axis=1)
    return [-(labels * logarithms).apply("ReduceSum", [1], keepdims=0), logarithms.apply("Exp") - labels]


@translates("DivNoNan")
def divide_or_zero(x: Value, y: Value) -> Value:
    """The zero is kept out of the division too, or the gradient would be NaN."""
    usable = y.apply("Equal", 0).apply("Not")
    return usable.where(x / usable.where(y, 1), 0)


@translates("SelectV2")
def select(condition: Value, yes: Value, no: Value) -> Value | None:
    """tf2onnx multiplies by the condition, which lets an infinity on the side not chosen spoil the result."""
    return condition.where(yes, no) if yes.dtype.kind == "f" else None


@translates("Select")
def select_rows(condition: Value, yes: Value, no: Value) -> Value | None:
    if yes.dtype.kind == "f" and condition.rank == 1 and yes.rank > 1:
        condition = condition.apply("Unsqueeze", list(range(1, yes.rank)))
    return select(condition, yes, no)


@translates("InTopKV2")
def in_top_k(scores: Value, labels: Value, k: Value) -> Value:
    """Ties count in the label's favour. A label out of range, or a score that is not finite, is a miss."""
    labels, k = labels.cast(np.int64).apply("Unsqueeze", [1]), k.cast(np.int64)
    nearest = labels.apply("Min", scores.sizes(1, 2) - 1).apply("Max", 0)
    better = (scores > scores.apply("GatherElements", nearest, axis=1)).cast(np.int64)
    rank = (scores.apply("Abs") < np.inf).where(better, k).apply("ReduceSum", [1])
    return ((rank < k) & nearest.apply("Equal", labels)).apply("Squeeze", [1])


@handles("Bitcast")
def sign_bit(graph: Any, node: Any) -> None:
    """Only as Keras's argmax uses it, to tell -0 from 0: this opset cannot show a float's other bits."""
    x, lowest = Value(graph, node.input[0], node.name), np.iinfo(np.int32).min

    def masks_sign(user: Any) -> bool:
        masks = [mask.get_tensor_value() for mask in user.inputs if mask.is_const()]
        return bool(user.type == "BitwiseAnd" and masks == [lowest])

    if x.dtype != np.float32 or not all(map(masks_sign, graph.find_output_consumers(node.output[0]))):
        raise ValueError("ONNX cannot reinterpret bits")
    negative = x + x.constant(1, x.dtype) / x < 0
    become(graph, node, "Identity", (negative.cast(np.int32) * lowest).name)


@translates("ScatterNd")
def scatter(indices: Value, updates: Value, shape: Value) -> Value:
    """Repeated indices add up, as in a confusion matrix."""
    zeros = updates.constant(0, updates.dtype).apply("Expand", shape.cast(np.int64))
    return zeros.apply("ScatterND", indices.cast(np.int64), updates, reduction="add")


@translates("UnsortedSegmentSum")
def segment_sum(data: Value, segments: Value, count: Value) -> Value:
    """No size depends on data, unlike in tf2onnx's. Negative segments go to a spare row at the start."""
    rows = count.cast(np.int64).reshape(1) + 1
    zeros = data.constant(0, data.dtype).apply("Expand", data.vector(rows, data.sizes(segments.rank)))
    places = (segments.cast(np.int64) + 1).apply("Max", 0).apply("Unsqueeze", [-1])
    return zeros.apply("ScatterND", places, data, reduction="add").part(1, rows)
