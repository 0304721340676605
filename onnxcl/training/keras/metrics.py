"""A Keras model's metrics and logs.

The device keeps the metrics' variables, and Keras computes their results from those when somebody asks. Whatever else
a step returns is computed in the step, and left in a variable of its own.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from onnxcl.errors import UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.graph.graph import in_order
from onnxcl.training.keras.variables import named, values_of
from onnxcl.training.source import Values

_LAYOUT = "logs"  # the variable in which a pass leaves the number of its layout, counted from 1


class _Layout(NamedTuple):
    """For each key of one pass's logs, the variable that holds its value, or None for the metric's own result."""

    batch: Mapping[str, str | None]
    epoch: Mapping[str, str | None]


class KerasMetrics:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._state: dict[str, Any] = {}  # the metrics' variables, of which some are made when they are first traced
        self._logged: dict[str, Any] = {}
        self._layouts: list[_Layout] = []
        self._find_state()

    @property
    def variables(self) -> dict[str, Any]:
        return self._state | self._logged

    def read(self) -> dict[str, Data]:
        return values_of(self._state)

    def write(self, metric_state: Values) -> None:
        for name in self._state.keys() & metric_state.keys():
            self._state[name].assign(metric_state[name])

    def trace(self, logs: Any, passed_on: Mapping[str, Any], is_custom: bool) -> None:
        """Go on with the trace of a step that has returned `logs`. `passed_on` comes from `recording_results`."""
        model = self._model
        results = model.get_metrics_result() if is_custom else logs
        logs = results if logs is None else logs
        if not isinstance(logs, Mapping):
            raise UnsupportedError(f"A step and compute_metrics must return a dict, not a {type(logs).__name__}.")
        self._find_state()
        handles = {id(variable.handle) for variable in self._state.values()}
        own = {key: _tensor(key, value) for key, value in _flat(results).items()}

        def place(kind: str, key: str, value: Any) -> str | None:
            """The variable that the step leaves a value in, or None if Keras can compute it later."""
            tensor = _tensor(key, value)
            # Other variables go stale in Keras as the device trains.
            stale = {
                x.name for outer, x in tensor.graph.captures if x.dtype == tf.resource and id(outer) not in handles
            }
            is_own = key in own and _is_same_computation(tensor, own[key], value is passed_on.get(key))
            if is_own and stale.isdisjoint(_sources(tensor)):
                return None
            return self._log(f"{kind}:{key}", tensor)

        batch = epoch = {key: place("logs", key, value) for key, value in _flat(logs).items()}
        if is_custom and logs.keys() == results.keys():  # Keras then reports the metrics, and else the last batch's
            epoch = {key: place("results", key, value) for key, value in _flat(results).items()}
        if is_custom or any(batch.values()):
            self._layouts.append(_Layout(batch, epoch))
            self._log(_LAYOUT, tf.constant(len(self._layouts)))

    def results(self, metric_state: Values, of_batch: bool = False) -> dict[str, float]:
        """The logs as Keras gives them at the end of an epoch, or to the callbacks of a batch."""
        with keras.StatelessScope([(x, metric_state[name]) for name, x in self._state.items() if name in metric_state]):
            # A result may be the variable itself, which has our value only in here.
            logs = {key: np.asarray(value) for key, value in _flat(self._model.get_metrics_result()).items()}
        if number := int(metric_state.get(_LAYOUT, 0)):
            layout = self._layouts[number - 1]
            places = layout.batch if of_batch else layout.epoch
            logs = {key: metric_state[name] if name else logs[key] for key, name in places.items()}
        results = {}
        for key, value in sorted(logs.items()):
            for index, each in np.ndenumerate(value):  # F1Score gives a number for each class
                results["_".join([key, *map(str, index)])] = float(each)
        return results

    def _find_state(self) -> None:
        """A model's own `metrics` may leave out some that a step still updates."""
        model = self._model
        held = [metric for layer in model._flatten_layers() for metric in layer._metrics]
        metrics = [*model.metrics, *keras.Model.metrics.fget(model), *held]
        variables = [*self._state.values(), *(x for metric in metrics for x in metric.variables)]  # names must last
        self._state = {f"metrics:{name}": x for name, x in named(variables).items()}

    def _log(self, name: str, value: Any) -> str:
        if not value.shape.is_fully_defined():  # a number for each row, of which Keras's progress bar shows the mean
            value = tf.reduce_mean(tf.cast(value, tf.float32))
        value = value if value.dtype.is_integer else tf.cast(value, tf.float32)
        if name not in self._logged:
            with tf.init_scope():
                self._logged[name] = tf.Variable(tf.zeros(value.shape, value.dtype), trainable=False)
        self._logged[name].assign(value)
        return name


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


@contextmanager
def recording_results(model: Any) -> Iterator[dict[str, Any]]:
    """What the model's `get_metrics_result` has returned in this block."""
    noted, original = dict[str, Any](), type(model).get_metrics_result

    def noting(self: Any) -> Any:
        noted.update(_flat(results := original(self)))
        return results

    with mock.patch.object(type(model), "get_metrics_result", noting):
        yield noted


@contextmanager
def weighing_losses(model: Any, rows: Any) -> Iterator[None]:
    """Keras weighs each output's loss by the batch's static size, which our trace leaves open."""
    original = keras.metrics.Mean.update_state

    def update(self: Any, values: Any, sample_weight: Any = None) -> Any:
        is_tracker = any(self is metric for metric in getattr(model._compile_loss, "metrics", ()))
        return original(self, values, rows if is_tracker and sample_weight is None else sample_weight)

    with mock.patch.object(keras.metrics.Mean, "update_state", update):
        yield


def _flat(logs: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in sorted(logs.items()):
        flat.update(_flat(value) if isinstance(value, Mapping) else {key: value})
    return flat


def _tensor(key: str, value: Any) -> Any:
    if value is not None and (tensor := tf.identity(value)).dtype != tf.string:
        return tensor
    raise UnsupportedError(f"The logs hold numbers, but '{key}' is none. Leave it out.")


def _sources(tensor: Any) -> set[str]:
    return {x.name for op in in_order([tensor.op], lambda op: (x.op for x in op.inputs)) for x in op.inputs}


def _is_same_computation(first: Any, second: Any, is_same_code: bool) -> bool:
    """Whether two traced tensors are the same computation, on variables that nothing has changed in between.

    Even the same code names its branches and callbacks anew in each trace.
    """
    position = {op: number for number, op in enumerate(first.graph.get_operations())}

    def operands(pair: tuple[Any, Any]) -> list[tuple[Any, Any]]:
        return [(a.op, b.op) for a, b in zip(pair[0].inputs, pair[1].inputs, strict=False) if a is not b]

    def summary(op: Any) -> tuple[Any, ...]:
        writers = (user for x in op.inputs if x.dtype == tf.resource for user in {*x.consumers()} - compared)
        writes = sum(user.type != "ReadVariableOp" and position[user] < position[op] for user in writers)
        return op.type, {} if is_same_code else dict(op.node_def.attr), [x.value_index for x in op.inputs], writes

    pairs = in_order([(first.op, second.op)], operands)
    compared = {op for pair in pairs for op in pair} if is_same_code else set()
    return all(a.type != "Placeholder" and summary(a) == summary(b) for a, b in pairs)
