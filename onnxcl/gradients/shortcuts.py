"""Compositions whose gradient is cheaper or more exact than that of their parts, however a model spells them."""

from onnxcl.graph.dims import Dim, product, same
from onnxcl.graph.primitives import Constant, Map, Reduce
from onnxcl.graph.tensor import Tensor


def shortcut(y: Tensor, g: Tensor) -> tuple[Tensor, Tensor] | None:
    """The one tensor that `y` is a function of, and its cotangent."""
    if (negated := sigmoid_of(y)) is not None:
        return negated, g * y * (y - 1)
    if found := softmax_of(y):
        x, axes = found
        return x, y * (g - (g * y).sum(axes, keepdims=True))
    return _variance(y, g)


def sigmoid_of(y: Tensor) -> Tensor | None:
    """`x`, if `y` is 1 / (1 + exp(x))."""
    if y.op == Map("div") and _is(y.inputs[0], 1) and y.inputs[1].op == Map("add"):
        one, power = y.inputs[1].inputs
        if _is(one, 1) and power.op == Map("exp"):
            return power.inputs[0]
    return None


def softmax_of(y: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    """`x` and the axes, if `y` is exp(x) / sum(exp(x)). A peak that was taken off `x` has no effect."""
    if y.op != Map("div"):
        return None
    powers, total = y.inputs
    op = total.op
    if powers.op != Map("exp") or not isinstance(op, Reduce) or op.function != "add":
        return None
    (x,) = powers.inputs
    if x.op == Map("sub") and x.inputs[1].op == Reduce("max", op.axes) and same(x.inputs[0].shape, x.shape):
        x = x.inputs[0]
    return (x, op.axes) if total.inputs[0] is powers else None


def _variance(y: Tensor, g: Tensor) -> tuple[Tensor, Tensor] | None:
    """The shortcut for sum((x - mean(x))²). The deviations add up to nothing, so the mean has no effect."""
    if not (isinstance(y.op, Reduce) and y.op.function == "add" and y.inputs[0].op == Map("mul")):
        return None
    centred, other = y.inputs[0].inputs
    if centred is not other or centred.op != Map("sub") or centred.inputs[1].op != Map("div"):
        return None
    x, (total, count) = centred.inputs[0], centred.inputs[1].inputs
    if total.op == y.op and total.inputs[0] is x and _is(count, product(x.shape[axis] for axis in y.op.axes)):
        return x, centred * (g * 2)
    return None


def _is(x: Tensor, number: Dim) -> bool:
    return isinstance(x.op, Constant) and x.op.value.size == 1 and same(x.op.value.item(), number)
