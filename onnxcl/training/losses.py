"""Losses and metrics by name. Each gives one value for each sample, or for each place in a sample."""

from collections.abc import Callable
from functools import partial

from onnxcl.errors import InputError
from onnxcl.gradients.shortcuts import sigmoid_of, softmax_of
from onnxcl.graph.dims import same
from onnxcl.graph.dtypes import is_float
from onnxcl.graph.primitives import Cast, replaced
from onnxcl.graph.tensor import Tensor, where
from onnxcl.graph.views import Permute, Reshape
from onnxcl.operators.activations import log_softmax_over, softplus
from onnxcl.operators.reductions import position_of, positions

Measure = Callable[[Tensor, Tensor], Tensor]  # of the model's output and the targets
_EPSILON = 1e-7  # how far probabilities are kept from 0 and 1, as in Keras


def _cross_entropy(output: Tensor, target: Tensor, *, of_probabilities: bool = False) -> Tensor:
    axis = _class_axis(output, target)
    source, rearranged = _unviewed(output)
    if found := softmax_of(source):
        logarithms = rearranged(log_softmax_over(found[0].widen(), list(found[1])))
    elif of_probabilities:
        logarithms = _clipped(output / output.sum(axis, keepdims=True)).map("log")
    else:
        logarithms = log_softmax_over(output.widen(), [axis])
    if target.shape == output.shape:
        probabilities = target.cast(logarithms.dtype)
        return -where(probabilities.equal(0), 0, probabilities * logarithms).sum(axis)
    return -where(positions(output, axis).equal(_labels(output, target, axis)), logarithms, 0).sum(axis)


def _binary_cross_entropy(output: Tensor, target: Tensor, *, of_probabilities: bool = False) -> Tensor:
    target = _shaped_like(output, target)
    source, rearranged = _unviewed(output)
    if (negated := sigmoid_of(source)) is not None:
        logits = rearranged(-negated.widen())
    elif of_probabilities:
        probability = _clipped(output)
        return _per_sample(-(target * probability.map("log") + (1 - target) * (1 - probability).map("log")))
    else:
        logits = output.widen()
    return _per_sample(target * softplus(-logits) + (1 - target) * softplus(logits))


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    error = output.widen() - _shaped_like(output, target)
    return _per_sample(error * error)


def _absolute_error(output: Tensor, target: Tensor) -> Tensor:
    return _per_sample(abs(output.widen() - _shaped_like(output, target)))


LOSSES: dict[str, Measure] = {
    "cross_entropy": _cross_entropy,
    "cross_entropy_of_probabilities": partial(_cross_entropy, of_probabilities=True),
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_of_probabilities": partial(_binary_cross_entropy, of_probabilities=True),
    "squared_error": _squared_error,
    "absolute_error": _absolute_error,
}


def accuracy(loss: str, output: Tensor, target: Tensor) -> Tensor:
    """Binary or categorical accuracy, whichever suits `loss`."""
    if loss.startswith("binary"):
        is_probability = loss.endswith("probabilities") or sigmoid_of(_unviewed(output)[0]) is not None
        right = (output > (0.5 if is_probability else 0.0)).equal(_shaped_like(output, target) > 0.5)
        return _per_sample(right.cast(output.widen().dtype))
    axis = _class_axis(output, target)
    wanted = position_of("max", target, axis) if target.shape == output.shape else _labels(output, target, axis)
    return position_of("max", output, axis).equal(wanted).cast(output.widen().dtype).sum(axis)


def _class_axis(output: Tensor, target: Tensor) -> int:
    """The softmax's axis if there is one; else the last or the second, whichever fits the targets."""
    if output.rank < 2 or same(output.shape[1:], (1,)):
        raise InputError(
            f"Cross-entropy needs a score for each class, but the output has shape {output.shape}. With one score for "
            'each sample, use loss="binary_cross_entropy".'
        )
    known = _softmax_axis(output)
    likely = [output.rank - 1, 1] if known is None else [known]
    shapes = {axis: (output.shape, replaced(output.shape, axis), replaced(output.shape, axis, 1)) for axis in likely}
    fitting = [axis for axis in shapes if target.shape in shapes[axis]]
    if not fitting:
        raise InputError(
            f"Targets of shape {target.shape} do not fit an output of shape {output.shape}. "
            "Give each sample a class number, or a row of probabilities."
        )
    if len(fitting) > 1:
        raise InputError(
            f"In an output of shape {output.shape} with targets of shape {target.shape}, the classes may be on the "
            "second axis or the last. Give class numbers with an axis of size 1 for the classes, or end with a Softmax."
        )
    return fitting[0]


def _softmax_axis(output: Tensor) -> int | None:
    if isinstance(output.op, Permute):
        axis = _softmax_axis(output.inputs[0])
        return None if axis is None else output.op.order.index(axis)
    found = softmax_of(output)
    return found[1][0] if found else None


def _labels(output: Tensor, target: Tensor, axis: int) -> Tensor:
    """The targets as class numbers. They pass through a gather, which reports one that is out of range."""
    classes = output.shape[axis]
    is_wrong = ~(target >= 0) | ~target.map("floor").equal(target) if is_float(target.dtype) else target < 0
    numbers = where(is_wrong, classes, target.cast("int64")).reshape(replaced(output.shape, axis, 1))
    return positions(output, axis).reshape([classes]).gather(0, numbers)


def _shaped_like(output: Tensor, target: Tensor) -> Tensor:
    if target.shape not in (output.shape, (*output.shape, 1)) and (*target.shape, 1) != output.shape:
        raise InputError(f"Targets of shape {target.shape} do not fit an output of shape {output.shape}.")
    return target.cast(output.widen().dtype).reshape(output.shape)


def _per_sample(values: Tensor) -> Tensor:
    return values.mean(-1) if values.rank > 1 else values


def _clipped(probabilities: Tensor) -> Tensor:
    return probabilities.widen().clip(_EPSILON, 1 - _EPSILON)


def _unviewed(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """What `x` is a rearrangement of, and a function that rearranges another tensor likewise."""
    views = []
    while isinstance(x.op, Reshape | Permute | Cast):
        if not isinstance(x.op, Cast):
            views.append(x.op)
        (x,) = x.inputs

    def rearranged(other: Tensor) -> Tensor:
        for op in reversed(views):
            other = Tensor.make(op, other)
        return other

    return x, rearranged
