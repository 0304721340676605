"""The optimizers. Their arguments, defaults and formulas are those of Keras."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, TypeAlias

from onnxcl.errors import InputError
from onnxcl.graph.tensor import Tensor

Schedule: TypeAlias = Callable[[int], float]  # from the number of steps taken so far
Slots: TypeAlias = Mapping[str, Tensor]

_LIMITS = ("clipnorm", "clipvalue", "global_clipnorm")
_RANGES = {
    **dict.fromkeys(("momentum", "beta_1", "beta_2", "rho"), (0.0, 1.0, "from 0 up to below 1")),
    **dict.fromkeys(_LIMITS, (math.ulp(0), math.inf, "above 0")),
}


@dataclass(frozen=True)
class Optimizer:
    """`learning_rate` is a number, or a function of the number of steps taken so far."""

    learning_rate: float | Schedule = 0.001
    _: KW_ONLY
    weight_decay: float | None = None  # decoupled: each step takes this times the rate off each weight
    clipnorm: float | None = None  # of each weight's gradient
    clipvalue: float | None = None
    global_clipnorm: float | None = None

    def __post_init__(self) -> None:
        for item in fields(self):
            name, value = item.name, getattr(self, item.name)
            is_unset = value is None and name in (*_LIMITS, "weight_decay")
            is_schedule = name == "learning_rate" and callable(value)
            low, high, wanted = _RANGES.get(name, (0, math.inf, "of at least 0"))
            if not (is_unset or is_schedule or (isinstance(value, Real) and low <= float(value) < high)):
                raise InputError(f"{type(self).__name__}'s {name} must be a number {wanted}, not {value!r}.")
        given = [name for name in _LIMITS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"Choose one way to clip gradients, not {' and '.join(given)}.")

    @property
    def _slots(self) -> tuple[str, ...]:
        """What it keeps for each weight, of that weight's shape and starting from zero."""
        raise NotImplementedError

    def _described(self) -> dict[str, Any]:
        """Its settings except the learning rate, which may change in the course of a run."""
        settings = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "learning_rate"}
        return {"the kind": type(self).__name__, **settings}

    def _step_size(self, rate: float, steps: int) -> float:
        """What `_move` multiplies by, after `steps` steps. The host works it out, so no schedule needs a rebuild."""
        return rate

    def _move(self, gradient: Tensor, slots: Slots, size: Tensor) -> tuple[Tensor, Slots]:
        """What to add to a weight, and its next slots."""
        raise NotImplementedError

    def _clipped(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        if self.clipvalue is not None:
            return [g.clip(-self.clipvalue, self.clipvalue) for g in gradients]
        limit = self.clipnorm or self.global_clipnorm
        if limit is None or not gradients:
            return list(gradients)
        squares = [(g * g).sum() for g in gradients]
        if self.global_clipnorm:
            squares = [sum(squares[1:], squares[0])] * len(squares)
        return [g * (limit / square.map("sqrt").maximum(limit)) for g, square in zip(gradients, squares, strict=True)]


@dataclass(frozen=True)
class SGD(Optimizer):
    learning_rate: float | Schedule = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    @property
    def _slots(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def _move(self, gradient: Tensor, slots: Slots, size: Tensor) -> tuple[Tensor, Slots]:
        descent = gradient * -size
        if not self.momentum:
            return descent, {}
        momentum = descent + slots["momentum"] * self.momentum
        return (descent + momentum * self.momentum if self.nesterov else momentum), {"momentum": momentum}


@dataclass(frozen=True)
class Adam(Optimizer):
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False

    @property
    def _slots(self) -> tuple[str, ...]:
        return ("momentum", "velocity", "peak") if self.amsgrad else ("momentum", "velocity")

    def _step_size(self, rate: float, steps: int) -> float:
        return rate * math.sqrt(1 - self.beta_2 ** (steps + 1)) / (1 - self.beta_1 ** (steps + 1))

    def _move(self, gradient: Tensor, slots: Slots, size: Tensor) -> tuple[Tensor, Slots]:
        momentum = slots["momentum"] + (gradient - slots["momentum"]) * (1 - self.beta_1)
        velocity = slots["velocity"] + (gradient * gradient - slots["velocity"]) * (1 - self.beta_2)
        after = {"momentum": momentum, "velocity": velocity}
        if self.amsgrad:
            velocity = after["peak"] = velocity.maximum(slots["peak"])
        return momentum * -size / (velocity.map("sqrt") + self.epsilon), after


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float | None = 0.004  # the second argument, as in Keras


@dataclass(frozen=True)
class RMSprop(Optimizer):
    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7
    centered: bool = False

    @property
    def _slots(self) -> tuple[str, ...]:
        is_kept = {"velocity": True, "momentum": self.momentum != 0, "average": self.centered}
        return tuple(slot for slot in is_kept if is_kept[slot])

    def _move(self, gradient: Tensor, slots: Slots, size: Tensor) -> tuple[Tensor, Slots]:
        variance = gradient * gradient * (1 - self.rho) + slots["velocity"] * self.rho
        after = {"velocity": variance}
        if self.centered:
            average = after["average"] = gradient * (1 - self.rho) + slots["average"] * self.rho
            variance = variance - average * average
        change = gradient * size / (variance + self.epsilon).map("sqrt")
        if self.momentum:
            change = after["momentum"] = change + slots["momentum"] * self.momentum
        return -change, after
