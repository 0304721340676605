"""The classification losses."""

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import INT64
from onnxcl.graph.tensor import Tensor, constant, full, iota, where
from onnxcl.operators.activations import log_softmax_over
from onnxcl.operators.registry import operator


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ModelError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if x.rank < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        raise ModelError(f"targets of shape {target.shape} do not fit scores of shape {x.shape}")
    classes = x.shape[1]
    if weights is not None and weights.shape != (classes,):
        raise ModelError(f"the weights must have shape {(classes,)}, not {weights.shape}")
    labels = target.cast(INT64).reshape((target.size,))
    ignored = full(labels.shape, False, bool) if ignore_index is None else labels.equal(ignore_index)
    # A gather would count a negative label from the end. Moved past the end, it is reported.
    labels = where(ignored, 0, where(labels < 0, classes, labels))
    picked = x.move_axis(1, -1).reshape((target.size, classes)).gather(0, iota(target.size), labels).widen()
    weight = constant(1, picked.dtype) if weights is None else weights.gather(0, labels).widen()
    losses = where(ignored, 0, -picked * weight)
    if reduction == "none":
        return losses.cast(x.dtype).reshape(target.shape)
    return (losses.sum() if reduction == "sum" else losses.sum() / where(ignored, 0, weight).sum()).cast(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    logarithms = log_softmax_over(x.widen(), [x.axis(1)])
    loss = negative_log_likelihood(logarithms, target, weights, ignore_index=ignore_index, reduction=reduction)
    return [loss.cast(x.dtype), logarithms.cast(x.dtype)]
