"""Tracing a Keras model's `train_step`, `test_step` or `predict_step`, as Keras or the user wrote it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

from onnxcl.converters.failures import gist
from onnxcl.converters.pure.generator import Generator
from onnxcl.converters.pure.host import HOST_SCOPE
from onnxcl.converters.pure.tapes import Recording
from onnxcl.converters.pure.tracing import pure_tracing
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.training.keras.batches import rebuilt
from onnxcl.training.keras.metrics import KerasMetrics, overrides, recording_results, weighing_losses
from onnxcl.training.keras.optimizers import MAIN
from onnxcl.training.source import Batch, Mode
from onnxcl.training.step import BATCH_NORM

STEPS = {"train": "train_step", "evaluate": "test_step", "predict": "predict_step"}
_FUNCTIONS = {"train": "make_train_function", "evaluate": "make_test_function", "predict": "make_predict_function"}
_ON_THE_HOST = ("TextVectorization", "StringLookup", "IntegerLookup", "Hashing", "HashedCrossing")


@dataclass
class TracedStep:
    """Its outputs are the predictions, or else the loss, what the loss was scaled by, and what the metrics judged."""

    function: Any
    recording: Recording
    predicted: Any  # nested as the predictions are


def trace_step(
    model: Any,
    optimizer: Any,
    metrics: KerasMetrics,
    generator: Generator,
    mode: Mode,
    batch: Batch,
    specs: Mapping[str, Any],
) -> TracedStep:
    if overrides(model, _FUNCTIONS[mode]):
        raise UnsupportedError(
            f"The model overrides {_FUNCTIONS[mode]}, which onnxcl cannot honour. Put the logic in {STEPS[mode]}."
        )
    if mode != "predict" and not model.compiled:
        raise InputError(f"The model '{model.name}' has no loss yet. Call model.compile() first.")
    traces: dict[Any, tuple[Recording, Any]] = {}  # TensorFlow traces again if variables were made

    def run(*tensors: Any) -> list[Any]:
        values = dict(zip(specs, tensors, strict=True))
        parts = [rebuilt(name, part, values) for name, part in batch._asdict().items()]
        data = keras.utils.pack_x_y_sample_weight(*parts)
        with pure_tracing(generator) as recording, tf.variable_creator_scope(_made_at_once):
            if mode == "predict":
                predicted = model.predict_step(data)
                traces[recording.graph] = recording, keras.tree.map_structure(lambda value: 0, predicted)
                return [value for value in keras.tree.flatten(predicted) if value is not None]
            traces[recording.graph] = recording, None
            return _step(model, metrics, mode, data, tf.shape(tensors[0])[0], recording)

    try:
        with _with_optimizer(model, optimizer), _naming_layers():
            function = tf.function(run, autograph=False).get_concrete_function(*specs.values())
    except UnsupportedError:
        raise
    except Exception as error:
        given = ", ".join(f"{name} {spec.dtype.name}{spec.shape.as_list()}" for name, spec in specs.items())
        raise InputError(f"Keras cannot run the model on a batch of {given}: {gist(error)}") from error
    return TracedStep(function, *traces[function.graph])


def _step(model: Any, metrics: KerasMetrics, mode: Mode, data: Any, rows: Any, recording: Recording) -> list[Any]:
    is_custom = overrides(model, STEPS[mode]) or overrides(model, "compute_metrics")
    one = tf.constant(1.0)
    scale = model.optimizer.scale_loss(one) if getattr(model.optimizer, "built", False) else one
    with (
        weighing_losses(model, rows),
        recording_results(model) as passed_on,
        _noting(keras.metrics.Mean, "update_state", model._loss_tracker, "values", 0) as tracked,
        _noting(type(model), "compute_metrics", model, "y_pred", 2) as judged,
    ):
        logs = getattr(model, STEPS[mode])(data)
    metrics.trace(logs, passed_on, is_custom)
    losses = [tf.convert_to_tensor(x) for x in tracked[-1:]]
    if not losses or (losses[0].shape.rank and recording.losses):  # a tape sums a loss that has not been reduced
        losses = [tf.cast(x, tf.float32) / scale for x in recording.losses]
    loss = sum((tf.reduce_sum(tf.cast(x, tf.float32)) for x in losses), tf.constant(0.0))
    return [loss, scale, *(x for x in keras.tree.flatten(judged) if tf.is_symbolic_tensor(x))]


def _made_at_once(create: Callable[..., Any], **settings: Any) -> Any:
    """Keras makes some variables in a first step, for which TensorFlow would trace all of it twice."""
    if not callable(settings["initial_value"]):
        return create(**settings)
    with tf.init_scope():
        return default_variable_creator_v2(**settings)


@contextlib.contextmanager
def _noting(kind: type, method: str, instance: Any, parameter: str, position: int) -> Iterator[list[Any]]:
    """One argument of each call of a method on `instance`."""
    original, noted = getattr(kind, method), list[Any]()

    def note(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self is instance:
            noted.append(arguments[position] if position < len(arguments) else keywords.get(parameter))
        return original(self, *arguments, **keywords)

    with mock.patch.object(kind, method, note):
        yield noted


@contextlib.contextmanager
def _with_optimizer(model: Any, optimizer: Any) -> Iterator[None]:
    """Not by assignment, after which the model would go on tracking it."""
    own = vars(model).get(MAIN)
    vars(model)[MAIN] = optimizer
    try:
        yield
    finally:
        vars(model)[MAIN] = own


@contextlib.contextmanager
def _naming_layers() -> Iterator[None]:
    """Name the work of lookups, for the host, and of batch norms, for data-parallel training."""

    def on_the_host(call: Callable[..., Any], layer: Any, *arguments: Any, **keywords: Any) -> Any:
        with tf.name_scope(HOST_SCOPE):
            return call(layer, *arguments, **keywords)

    def normalising(call: Callable[..., Any], layer: Any, *arguments: Any, **keywords: Any) -> Any:
        scope = "synchronized" if layer.synchronized else BATCH_NORM  # the first one's statistics are never local
        with tf.name_scope(scope), mock.patch.object(layer, "synchronized", False):  # the trace has no replicas
            return call(layer, *arguments, **keywords)

    def around(call: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(call)(lambda *arguments, **keywords: wrapper(call, *arguments, **keywords))

    with contextlib.ExitStack() as stack:
        for name, wrapper in {**dict.fromkeys(_ON_THE_HOST, on_the_host), "BatchNormalization": normalising}.items():
            kind = getattr(keras.layers, name)
            stack.enter_context(mock.patch.object(kind, "call", around(kind.call, wrapper)))
        yield
