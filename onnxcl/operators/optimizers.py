"""The optimizers of the preview training domain. Each updates any number of tensors at once."""

from collections.abc import Callable, Sequence

from onnxcl.errors import ModelError
from onnxcl.graph.tensor import Tensor, constant, where
from onnxcl.operators.checks import scalar
from onnxcl.operators.registry import operator


@operator("ai.onnx.preview.training.Momentum")
def momentum(
    rate: Tensor, count: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Tensor]:
    if mode not in ("standard", "nesterov"):
        raise ModelError(f"there is no mode {mode!r}")

    def update(rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + where(count > 0, beta * gradient, gradient)
        return [x - rate * (velocity if mode == "standard" else gradient + alpha * velocity), velocity]

    return _update_each(update, rate, count, tensors, 3)


@operator("ai.onnx.preview.training.Adagrad")
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    def update(rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return [x - rate / (1 + count * decay_factor) * gradient / (squares.map("sqrt") + epsilon), squares]

    return _update_each(update, rate, count, tensors, 3)


@operator("ai.onnx.preview.training.Adam")
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    def update(rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        mean, square = alpha * mean + (1 - alpha) * gradient, beta * square + (1 - beta) * gradient * gradient
        first, second = (1 - constant(decay, x.dtype).map("pow", count) for decay in (alpha, beta))
        rate = where(count > 0, rate * second.map("sqrt") / first, rate)
        return [(1 - norm_coefficient_post) * (x - rate * mean / (square.map("sqrt") + epsilon)), mean, square]

    return _update_each(update, rate, count, tensors, 4)


def _update_each(
    update: Callable[..., list[Tensor]], rate: Tensor, count: Tensor, tensors: Sequence[Tensor], roles: int
) -> list[Tensor]:
    """Inputs and outputs are listed role by role: all the weights, then all their gradients, and so on."""
    number = len(tensors) // roles
    if number == 0 or len(tensors) % roles:
        raise ModelError(f"it needs {roles} tensors for each weight, not {len(tensors)} in all")
    results = [
        update(scalar(rate, "R").cast(x.dtype), scalar(count, "T").cast(x.dtype), *tensors[n::number])
        for n, x in enumerate(tensors[:number])
    ]
    return [result for role in zip(*results, strict=True) for result in role]
