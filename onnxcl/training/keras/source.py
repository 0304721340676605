"""A compiled Keras model. Each pass is Keras's own step, traced, so every loss and metric means what it does there."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import numpy as np
import onnx
import tensorflow as tf

from onnxcl.converters import convert
from onnxcl.converters.failures import gist
from onnxcl.converters.pure.check import check_pure
from onnxcl.converters.pure.export import export_pure, portable_tracing
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.training import step
from onnxcl.training.keras import optimizers as keras_optimizers
from onnxcl.training.keras.batches import Shape, fits, flattened, rebuilt, structure
from onnxcl.training.keras.metrics import KerasMetrics, overrides, weighing_losses
from onnxcl.training.keras.variables import named, standing_in, values_of
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.source import Batch, Mode, Pass, Progress, Source, Values

_CHECKED_ROWS = 8  # with only a few, batch norm magnifies rounding
_STEP_METHODS = {
    "train": ("train_step", "make_train_function"),
    "evaluate": ("test_step", "make_test_function"),
    "predict": ("predict_step", "make_predict_function"),
}


@dataclass(frozen=True)
class _Exported:
    shapes: Mapping[str, Shape]
    result: Pass


class KerasSource(Source):
    def __init__(
        self,
        model: Any,
        loss: Any = None,
        optimizer: Optimizer | None = None,
        metrics: Any = None,
        seed: int | None = None,
    ) -> None:
        """`optimizer` stands in for that of compile(), whose state is then left alone."""
        if loss is not None or metrics is not None:
            raise InputError("A Keras model brings its own loss and metrics. Give them to model.compile() instead.")
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise InputError(
                f"The optimizer must be onnxcl's SGD, Adam, AdamW or RMSprop, not {type(optimizer).__name__}. "
                "Give one of Keras's to model.compile() instead."
            )
        _refuse_unhonoured(model)
        self.keras_model = model
        self._layers = model._flatten_layers()
        # Stateful recurrent layers keep a row of state for each example, which Keras does not list as variables.
        stateful = [layer for layer in self._layers if isinstance(layer, keras.layers.RNN) and layer.stateful]
        carried = keras.tree.flatten([list(layer.states) for layer in stateful])
        self._rows: int | None = carried[0].shape[0] if carried else None
        self._variables = named([*model.variables, *carried])
        moved = set(map(id, model.trainable_weights))
        self._weights = {name: variable for name, variable in self._variables.items() if id(variable) in moved}
        self.trainable = list(self._weights)
        self.optimizer = optimizer
        self._keras_optimizer = getattr(model, "optimizer", None) if optimizer is None else None
        self._setup = self._current_setup()
        self._passes: dict[Hashable, _Exported] = {}
        self.metrics = KerasMetrics(model)
        self._predicted: Any = None  # nested as the predictions are
        self._signature: Any = None  # of x, for a model that does not declare its inputs
        self._read_optimizer()
        if seed is not None:
            _reseed(self._layers, seed)

    def read(self) -> Progress:
        self._read_optimizer()
        progress = Progress(values_of(self._variables))
        if self._keras_optimizer is not None:
            slots = keras_optimizers.slot_variables(self._keras_optimizer, self._weights)
            progress.slots = {key: np.asarray(variable.numpy()) for key, variable in slots}
            progress.steps = int(self._keras_optimizer.iterations.numpy())
        return progress

    def feed(self, batch: Batch) -> dict[str, Data]:
        return flattened(batch)

    def pass_for(self, mode: Mode, batch: Batch) -> Pass:
        batch = Batch(batch.x) if mode == "predict" else batch
        feed = flattened(batch)
        key = mode, structure(batch), *((x.dtype, x.ndim) for x in feed.values())
        known = self._passes.get(key)
        if known and all(fits(feed[name].shape, shape) for name, shape in known.shapes.items()):
            return known.result
        shapes: dict[str, Shape] = {name: (self._rows, *x.shape[1:]) for name, x in feed.items()}
        if known:  # a size that has changed once will change again
            for name, shape in known.shapes.items():
                shapes[name] = tuple(a if a == b else None for a, b in zip(shape, shapes[name], strict=True))
        self._check_inputs(batch, feed)
        with quiet_tensorflow():
            self._passes[key] = _Exported(shapes, self._export_pass(mode, batch, feed, shapes))
        return self._passes[key].result

    def results(self, metric_state: Values) -> dict[str, float]:
        return self.metrics.results(metric_state)

    def structured(self, predictions: Sequence[Data]) -> Any:
        return keras.tree.pack_sequence_as(self._predicted, list(predictions))

    def export(self, variables: Values) -> onnx.ModelProto:
        declared = bool(getattr(self.keras_model, "inputs", None))
        if not declared and self._signature is None:
            raise InputError(f"The model '{self.keras_model.name}' does not declare its inputs. Run a batch first.")
        own = values_of(self._variables)
        try:
            self._assign(variables)
            return convert(self.keras_model, input_signature=None if declared else [self._signature])
        finally:
            self._assign(own)

    def write_back(self, progress: Progress) -> None:
        self._assign(progress.variables)
        if self._keras_optimizer is not None and self.optimizer is not None:
            keras_optimizers.store(self._keras_optimizer, self._weights, self.optimizer, progress.slots, progress.steps)

    def is_stale(self) -> bool:
        """Whether the model has since been compiled again, or has other layers frozen."""
        return self._current_setup() != self._setup

    def _current_setup(self) -> list[Any]:
        """Each compile() makes a new loss tracker."""
        compiled = [getattr(self.keras_model, name, None) for name in ("_loss_tracker", "optimizer")]
        return [*compiled, *(x._trainable for x in self._layers), *(x._trainable for x in self._variables.values())]

    def _read_optimizer(self) -> None:
        if self._keras_optimizer is not None:
            self.optimizer = keras_optimizers.translated(self._keras_optimizer)
            self.undecayed = keras_optimizers.undecayed(self._keras_optimizer, self._weights)

    def _assign(self, values: Values) -> None:
        for name, value in values.items():
            self._variables[name].assign(value)

    def _check_inputs(self, batch: Batch, feed: Values) -> None:
        """Keras's own check passes a size that the trace leaves open, and its message is a page long."""
        model = self.keras_model
        declared, given = getattr(model, "inputs", None) or [], keras.tree.flatten(rebuilt("x", batch.x, feed))
        if self._rows not in (None, len(given[0])):
            raise InputError(f"The model is stateful, so each batch must have {self._rows} rows, not {len(given[0])}.")
        if len(declared) != len(given) or (isinstance(batch.x, Mapping) and len(given) > 1):
            return
        for wanted, x in zip(declared, given, strict=True):
            if x is not None and x.ndim == len(wanted.shape) and not fits(x.shape[1:], wanted.shape[1:]):
                raise InputError(f"Input '{wanted.name}' has shape {x.shape}, but the model wants {wanted.shape}.")

    def _export_pass(self, mode: Mode, batch: Batch, feed: Values, shapes: Mapping[str, Shape]) -> Pass:
        specs = {name: tf.TensorSpec(shapes[name], x.dtype) for name, x in feed.items()}
        readable = self._variables | self._optimizer_variables()
        # Keras computes its metrics after the update, so there a variable that the optimizer changes is another input.
        moved = {*self._weights, step.STEPS}
        changed = {name: x for name, x in readable.items() if mode == "train" and name in moved}
        updated = {step.updated_name(name): tf.Variable(x.value) for name, x in changed.items()}
        function = self._trace(mode, batch, specs, list(zip(changed.values(), updated.values(), strict=True)))
        self._signature = rebuilt("x", batch.x, specs)
        readable |= updated
        pure = export_pure(function, [*feed, *_captured_names(function, readable | self.metrics.variables)])
        if mode == "train":
            pure.refuse_altered_gradient()
        for name, variable in (self._weights | self._optimizer_variables()).items():
            if name in pure.updates or step.updated_name(name) in pure.updates:
                what = "its trainable weight" if name in self._weights else "its optimizer's"
                raise UnsupportedError(f"The model assigns to {what} '{variable.path}', which is not supported.")
        values = values_of({name: x for name, x in readable.items() if name in pure.inputs})
        metric_state = values_of({name: x for name, x in self.metrics.variables.items() if name in pure.inputs})
        rows = self._rows or _CHECKED_ROWS
        check_pure(pure, {name: x[:rows] for name, x in feed.items()} | values | metric_state)
        if not self._rows:
            for value in pure.model.graph.input[: len(feed)]:
                value.type.tensor_type.shape.dim[0].dim_param = "batch"
        if mode == "predict":
            return Pass(pure.model, predictions=pure.outputs, updates=pure.updates)
        return Pass(pure.model, loss=pure.outputs[0], updates=pure.updates, metric_state=metric_state)

    def _trace(self, mode: Mode, batch: Batch, specs: Mapping[str, Any], updated: Sequence[tuple[Any, Any]]) -> Any:
        model = self.keras_model
        if method := next((name for name in _STEP_METHODS[mode] if overrides(model, name)), None):
            raise UnsupportedError(
                f"The model overrides {method}, which onnxcl cannot honour. "
                "Put the logic in call, compute_loss or compute_metrics."
            )
        if mode != "predict" and not model.compiled:
            raise InputError(f"The model '{model.name}' has no loss yet. Call model.compile() first.")
        training = mode == "train"

        def run(*tensors: Any) -> list[Any]:
            values = dict(zip(specs, tensors, strict=True))
            x, y, weights = (rebuilt(name, part, values) for name, part in batch._asdict().items())
            predicted = model(x, training=training) if model._call_has_training_arg else model(x)
            outputs = [value for value in keras.tree.flatten(predicted) if value is not None]
            if mode == "predict":
                self._predicted = keras.tree.map_structure(lambda value: 0, predicted)
                return outputs
            rows = tf.shape(tensors[0])[0]
            with weighing_losses(model, rows):
                loss = model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weights, training=training)
            model._loss_tracker.update_state(loss, sample_weight=rows)
            with standing_in(updated):
                self.metrics.trace(x, y, predicted, weights, (self._variables | self._optimizer_variables()).values())
            return [tf.reduce_sum(loss), *outputs]  # a gradient tape sums a loss that has not been reduced

        try:
            with portable_tracing(), _naming_batch_norms():
                return tf.function(run, autograph=False).get_concrete_function(*specs.values())
        except UnsupportedError:
            raise
        except Exception as error:
            given = ", ".join(f"{name} {spec.dtype.name}{spec.shape.as_list()}" for name, spec in specs.items())
            raise InputError(f"Keras cannot run the model on a batch of {given}: {gist(error)}") from error

    def _optimizer_variables(self) -> dict[str, Any]:
        """The optimizer's variables that a loss or a log may read."""
        if self._keras_optimizer is None:
            return {}
        found = {step.STEPS: self._keras_optimizer._iterations, step.RATE: self._keras_optimizer._learning_rate}
        return {name: x for name, x in found.items() if isinstance(x, keras.Variable)}


def _naming_batch_norms() -> AbstractContextManager[Any]:
    """Name the statistics of batch norms, for data-parallel training. A synchronized one's are never local."""
    moments = keras.layers.BatchNormalization._moments

    def in_scope(layer: Any, *arguments: Any) -> Any:
        scope = "synchronized" if layer.synchronized else step.BATCH_NORM
        with tf.name_scope(scope), mock.patch.object(layer, "synchronized", False):  # the trace has no replicas
            return moments(layer, *arguments)

    return mock.patch.object(keras.layers.BatchNormalization, "_moments", in_scope)


def _captured_names(function: Any, variables: Mapping[str, Any]) -> list[str | None]:
    names = {id(variable.handle): name for name, variable in variables.items()}
    for tensor in function.captured_inputs:
        if tensor.dtype == tf.resource and id(tensor) not in names:
            what = next((f"the variable '{x.name}'" for x in function.variables if x.handle is tensor), None)
            if what is None:
                raise UnsupportedError("The model reads a lookup table. Do the lookup before the model.")
            raise UnsupportedError(
                f"The model uses {what}, which none of its layers owns. Make it with add_weight; for random "
                "numbers, keep a keras.random.SeedGenerator in the layer and pass it as the seed."
            )
    return [names.get(id(tensor)) for tensor in function.captured_inputs]


def _refuse_unhonoured(model: Any) -> None:
    if keras.backend.backend() != "tensorflow":
        raise UnsupportedError(f"Keras is using {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow to train.")
    if not model.built:
        raise InputError(
            f"The model '{model.name}' has no weights yet. Start it with keras.Input, or call it once on a batch."
        )
    if model.run_eagerly:
        raise UnsupportedError(
            "run_eagerly is not supported: the step is traced, so its Python code runs only once. Compile without it."
        )
    for layer in model._flatten_layers():
        if layer.dtype_policy.name != "float32" and layer.dtype_policy.compute_dtype.startswith(("float", "bfloat")):
            raise UnsupportedError(
                f"The layer '{layer.name}' has the dtype policy {layer.dtype_policy.name}, which is not supported. "
                "Build the model in float32, and choose the Trainer's precision instead."
            )
    for weight in model.trainable_weights:
        for setting in ("constraint", "overwrite_with_gradient"):
            if getattr(weight, setting, None):
                raise UnsupportedError(f"The weight '{weight.path}' has {setting} set, which is not supported.")


def _reseed(layers: Iterable[Any], seed: int) -> None:
    """Generators that were seeded alike stay alike: that is how images and their masks get the same flips."""
    numbers = np.random.default_rng(seed)
    seeds: dict[int, int] = {}
    for generator in (generator for layer in layers for generator in layer._seed_generators):
        fresh = int(numbers.integers(1, 10**9))
        chosen = fresh if generator._initial_seed is None else seeds.setdefault(generator._initial_seed, fresh)
        generator.state.assign(np.array([chosen, 0]))
