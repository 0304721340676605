"""Keras's optimizers as ours, and their state in both directions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import keras
import numpy as np

from onnxcl.errors import UnsupportedError
from onnxcl.training.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop

_ADAM = {"momentum": "_momentums", "velocity": "_velocities", "peak": "_velocity_hats"}
_RMSPROP = {"velocity": "_velocities", "momentum": "_momentums", "average": "_average_gradients"}
# By Keras's class: ours, and the attribute in which Keras lists each slot.
_KINDS: dict[type, tuple[type[Optimizer], dict[str, str]]] = {
    keras.optimizers.SGD: (SGD, {"momentum": "momentums"}),
    keras.optimizers.Adam: (Adam, _ADAM),
    keras.optimizers.AdamW: (AdamW, _ADAM),
    keras.optimizers.RMSprop: (RMSprop, _RMSPROP),
}
_REFUSED = ("use_ema", "gradient_accumulation_steps", "loss_scale_factor")


@dataclass(frozen=True)
class _Rate:
    """A schedule, or a function without arguments. Two are equal if Keras's object is the same."""

    source: Any

    def __call__(self, steps: int) -> float:
        scheduled = isinstance(self.source, keras.optimizers.schedules.LearningRateSchedule)
        return float(self.source(keras.ops.convert_to_tensor(steps)) if scheduled else self.source())


def translated(optimizer: Any) -> Optimizer:
    name = type(optimizer).__name__
    if type(optimizer) not in _KINDS:
        raise UnsupportedError(
            f"The optimizer {name} is not supported. Compile with Keras's own SGD, Adam, AdamW or RMSprop."
        )
    for setting in _REFUSED:
        if getattr(optimizer, setting, None):
            raise UnsupportedError(f"{name}'s {setting} is not supported. Compile with an optimizer without it.")
    kind, _ = _KINDS[type(optimizer)]
    settings = {item.name: getattr(optimizer, item.name) for item in fields(kind) if item.name != "learning_rate"}
    for limit in ("clipnorm", "clipvalue", "global_clipnorm"):
        if settings[limit] is not None and settings[limit] <= 0:  # which Keras takes for no limit
            settings[limit] = None
    rate = optimizer._learning_rate
    # The shortest decimal that gives the same float32 is the number that the user wrote.
    return kind(float(str(rate.numpy())) if isinstance(rate, keras.Variable) else _Rate(rate), **settings)


def undecayed(optimizer: Any, weights: Mapping[str, Any]) -> frozenset[str]:
    """Keras has no public way to ask. From 3.16 on, its older private one answers only once the optimizer is built."""
    is_excluded = getattr(optimizer, "_is_excluded_from_weight_decay", lambda x: not optimizer._use_weight_decay(x))
    return frozenset(name for name, weight in weights.items() if is_excluded(weight))


def slot_variables(optimizer: Any, weights: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """Keras's variable for each slot and weight. There are none before the optimizer is built."""
    if not optimizer.built:
        return
    for name, weight in weights.items():
        index = optimizer._trainable_variables_indices.get(optimizer._var_key(weight))
        if index is None:
            raise UnsupportedError(
                f"The optimizer was built without the weight '{name}'. Call compile() again, with a new optimizer."
            )
        for slot, attribute in _KINDS[type(optimizer)][1].items():
            if variables := getattr(optimizer, attribute, None):
                yield (slot, name), variables[index]


def store(
    optimizer: Any, weights: Mapping[str, Any], ours: Optimizer, slots: Mapping[tuple[str, str], Any], steps: int
) -> None:
    if not optimizer.built and slots:
        with keras.name_scope(optimizer.name):
            optimizer.build(list(weights.values()))
    for key, variable in slot_variables(optimizer, weights):
        variable.assign(slots[key] if key in slots else np.zeros(variable.shape, variable.dtype))
    optimizer.iterations.assign(steps)
    if not callable(ours.learning_rate) and isinstance(optimizer._learning_rate, keras.Variable):
        optimizer.learning_rate = ours.learning_rate
