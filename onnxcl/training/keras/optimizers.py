"""A Keras model's optimizers. Their updates are traced, so only their settings and their variables matter here."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from onnxcl.training.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop
from onnxcl.training.source import Slot

MAIN = "optimizer"  # the attribute that compile() sets


@dataclass(frozen=True)
class Traced(Optimizer):
    """Stands for a model's own optimizers, with the rate of the main one."""

    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Optimizer(self.learning_rate)  # which checks it

    def _described(self) -> dict[str, Any]:
        return dict(self.settings)


@dataclass(frozen=True)
class _Rate:
    """A schedule, or a function without arguments. Two are equal if Keras's object is the same."""

    source: Any

    def __call__(self, steps: int) -> float:
        scheduled = isinstance(self.source, keras.optimizers.schedules.LearningRateSchedule)
        return float(self.source(keras.ops.convert_to_tensor(steps)) if scheduled else self.source())


def optimizers_of(model: Any, main: Any) -> dict[str, Any]:
    """By the attribute that holds each, also in a list or a dict. `main` takes the place of the model's own."""
    held = {MAIN: main}
    for name, value in vars(model).items():
        if name != MAIN and not name.startswith(("_self_", "_tracked")):
            items = (
                value.items()
                if isinstance(value, Mapping)
                else enumerate(value)
                if isinstance(value, list | tuple)
                else ()
            )
            held |= {name: value} | {f"{name}.{key}": item for key, item in items}
    found: dict[str, Any] = {}
    for name, value in held.items():
        if isinstance(value, keras.Optimizer) and not any(value is other for other in found.values()):
            found[name] = value
    return found


def unwrapped(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else optimizer


def rate_variable(optimizer: Any) -> Any:
    """None under a schedule."""
    rate = None if optimizer is None else unwrapped(optimizer)._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


def described(optimizers: Mapping[str, Any]) -> Traced | None:
    if MAIN not in optimizers:
        return None
    settings: dict[str, Any] = {}
    for prefix, optimizer in _parts(optimizers).items():
        makers = (vars(kind)["__init__"] for kind in type(optimizer).__mro__ if "__init__" in vars(kind))
        taken = {name for maker in makers for name in inspect.signature(maker).parameters}
        own = {name: x for name, x in vars(optimizer).items() if name in taken and isinstance(x, int | float)}
        if not optimizer.use_ema:
            own.pop("ema_momentum", None)
        settings |= {f"{prefix}{name}": x for name, x in {"the kind": type(optimizer).__name__, **own}.items()}
    rate = unwrapped(optimizers[MAIN])._learning_rate
    # The shortest decimal that gives the same float32 is the number that the user wrote.
    return Traced(float(str(rate.numpy())) if isinstance(rate, keras.Variable) else _Rate(rate), settings=settings)


def as_keras(ours: Optimizer, model: Any) -> Any:
    """Keras's optimizer of the same name and settings. Each step is given its rate."""
    name = next(kind.__name__ for kind in (AdamW, Adam, SGD, RMSprop) if isinstance(ours, kind))
    settings = {item.name: getattr(ours, item.name) for item in fields(ours) if item.name != "learning_rate"}
    settings = {key: x if x is None or isinstance(x, bool) else float(x) for key, x in settings.items()}
    if name == "AdamW":
        settings["weight_decay"] = settings["weight_decay"] or 0.0
    optimizer = getattr(keras.optimizers, name)(**settings)
    is_scaled = isinstance(getattr(model, MAIN, None), keras.optimizers.LossScaleOptimizer)
    return keras.optimizers.LossScaleOptimizer(optimizer) if is_scaled else optimizer


def slots_of(optimizers: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[Slot, Any]:
    """Their variables but the main one's rate, under names that the same program gives them in any process.

    Keras names a weight's slot by the weight's path, which need not be unique, and then its own word for it.
    """
    by_path = defaultdict[str, list[str]](list)
    for name, weight in weights.items():
        by_path[weight.path.replace("/", "_")].append(name)
    found: dict[Slot, Any] = {}
    seen = {id(rate_variable(optimizers.get(MAIN)))}
    for prefix, optimizer in _parts(optimizers).items():
        for variable in (x for x in optimizer.variables if id(x) not in seen):
            seen.add(id(variable))
            cuts = [match.start() for match in re.finditer("_", variable.name)]
            keys = [
                (prefix + variable.name[cut + 1 :], name)
                for cut in reversed(cuts)
                for name in by_path.get(variable.name[:cut], ())
            ]
            key = next((key for key in keys if key not in found), None)
            found[key or free_slot(prefix + variable.name, found)] = variable
    return found


def free_slot(name: str, taken: Collection[Slot]) -> Slot:
    """For a variable that belongs to no weight. Keras's numbers differ by process, so ours replace them."""
    stem = re.sub(r"_\d+|:0$", "", name)
    names = (f"{stem}.{number}" if number else stem for number in range(len(taken) + 1))
    return next((name, "") for name in names if (name, "") not in taken)


def build_for(optimizers: Mapping[str, Any], slots: Collection[Slot], weights: Mapping[str, Any]) -> None:
    """Build each that has yet to make the variables for `slots`."""
    for name, optimizer in optimizers.items():
        owned = {weight for slot, weight in slots if weight and (slot.rpartition(".")[0] or MAIN) == name}
        if owned:
            build(optimizer, [weight for key, weight in weights.items() if key in owned])


def build(optimizer: Any, weights: list[Any]) -> None:
    if not optimizer.built and weights:
        with keras.name_scope(optimizer.name):
            optimizer.build(weights)
        optimizer.built = True


@contextmanager
def building_at_once(optimizers: Iterable[Any]) -> Iterator[None]:
    """What an optimizer's `build` assigns in the middle of a trace would be assigned again in every step."""

    def eagerly(build: Callable[..., Any]) -> Callable[..., Any]:
        def method(*arguments: Any, **keywords: Any) -> Any:
            with tf.init_scope():
                return build(*arguments, **keywords)

        return method

    with ExitStack() as stack:
        for kind in {type(optimizer) for optimizer in optimizers}:
            stack.enter_context(mock.patch.object(kind, "build", eagerly(kind.build)))
        yield


def _parts(optimizers: Mapping[str, Any]) -> dict[str, Any]:
    """By what their slots' names begin with. One that scales the loss comes after the one inside it."""
    parts = {}
    for name, optimizer in optimizers.items():
        prefix = "" if name == MAIN else f"{name}."
        parts[prefix] = unwrapped(optimizer)
        if optimizer is not parts[prefix]:
            parts[f"{prefix}scaler."] = optimizer
    return parts
