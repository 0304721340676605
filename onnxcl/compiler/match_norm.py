"""Recognise an RMS norm of a product's rows, however it is spelled."""

from typing import NamedTuple

from onnxcl.graph.dims import same
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, widened
from onnxcl.graph.primitives import Cast, Map, Reduce
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Reshape


class RmsNorm(NamedTuple):
    x: Tensor
    gain: Tensor  # one row
    epsilon: float


def match_rms_norm(rows: Tensor) -> RmsNorm | None:
    """`rows` may be x / sqrt(mean(x²) + epsilon) × gain."""
    length = rows.shape[1]
    scaled = _bare(rows)
    if scaled.op != Map("mul") or not same(scaled.shape[-1:], (length,)):
        return None
    for normed, gain in (scaled.inputs, scaled.inputs[::-1]):
        is_gain = same(gain.size, length) and same(gain.shape[-1:], (length,))
        if is_gain and same(normed.shape, scaled.shape) and (found := _normed(_bare(normed))):
            x, epsilon = found
            if same(x.shape, scaled.shape) and widened(x.dtype) == FLOAT32:
                return RmsNorm(x.reshape(rows.shape), gain.reshape((1, length)), epsilon)
    return None


def _normed(node: Tensor) -> tuple[Tensor, float] | None:
    if node.op == Map("div"):
        x, root = node.inputs
    elif node.op == Map("mul") and (inverse := node.inputs[1]).op == Map("div") and _number(inverse.inputs[0]) == 1:
        x, root = node.inputs[0], inverse.inputs[1]
    else:
        return None
    if root.op != Map("sqrt") or root.inputs[0].op != Map("add"):
        return None
    mean, epsilon = _bare(root.inputs[0].inputs[0]), _number(root.inputs[0].inputs[1])
    if epsilon is None or mean.op != Map("div") or not same(root.shape, (*x.shape[:-1], 1)):
        return None
    total, count = _bare(mean.inputs[0]), _number(mean.inputs[1])
    if total.op != Reduce("add", (x.rank - 1,)) or count != int(x.shape[-1]):
        return None
    squares = _bare(total.inputs[0])
    is_square = squares.op == Map("mul") and all(_bare(factor) is _bare(x) for factor in squares.inputs)
    return (x, epsilon) if is_square and same(total.inputs[0].shape, x.shape) else None


def _bare(x: Tensor) -> Tensor:
    """Without the steps that change neither the values nor their order."""
    while isinstance(x.op, Reshape) or (x.op in _MILD_CASTS and widened(x.inputs[0].dtype) == FLOAT32):
        (x,) = x.inputs
    return x


def _number(x: Tensor) -> float | None:
    return float(x.value.item()) if x.value is not None and x.value.size == 1 else None


_MILD_CASTS = (Cast(FLOAT32), Cast(FLOAT16, rounds=False))
