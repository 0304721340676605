"""A compiled Keras model. Each pass is Keras's own step, traced, so every loss and metric means what it does there."""

import random
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf

from onnxcl.converters import convert
from onnxcl.converters.pure.check import check_pure
from onnxcl.converters.pure.export import Pure, export_pure
from onnxcl.converters.pure.generator import Generator
from onnxcl.converters.pure.host import split_host_part
from onnxcl.converters.pure.marks import gradient_name, with_gradients
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.graph.halves import TYPE_NAMES
from onnxcl.training import step
from onnxcl.training.keras import optimizers
from onnxcl.training.keras.batches import Shape, fits, flattened, rebuilt, structure
from onnxcl.training.keras.metrics import KerasMetrics, overrides
from onnxcl.training.keras.steps import STEPS, TracedStep, trace_step
from onnxcl.training.keras.variables import named, values_of
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.source import Batch, Mode, Pass, Progress, Slot, Source, Values

LOOSE = "loose."  # begins the name of a slot that nothing holds. They are numbered as traces find them
_CHECKED_ROWS = 8  # with only a few, batch norm magnifies rounding


@dataclass(frozen=True)
class _Exported:
    shapes: Mapping[str, Shape]
    result: Pass


class KerasSource(Source):
    traces_update = True

    def __init__(
        self,
        model: Any,
        loss: Any = None,
        optimizer: Optimizer | None = None,
        metrics: Any = None,
        seed: int | None = None,
        earlier: Source | None = None,
    ) -> None:
        """`optimizer` stands in for that of compile(), whose state is then left alone.

        An `earlier` source of the same model hands on its generators.
        """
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
        self.optimizer, self._is_own_optimizer = optimizer, optimizer is None
        main = getattr(model, optimizers.MAIN, None) if optimizer is None else optimizers.as_keras(optimizer, model)
        self._main, self._optimizers = main, optimizers.optimizers_of(model, main)
        self.scales_loss = any(x is not optimizers.unwrapped(x) for x in self._optimizers.values())
        policies = {layer.dtype_policy.name for layer in self._layers}
        self.policy = next((half for half, name in TYPE_NAMES.items() if f"mixed_{name}" in policies), None)
        self._loose: dict[Slot, Any] = {}  # variables that a step uses, and that no layer, metric or optimizer holds
        self._unplaced: dict[Slot, Data] = {}  # values written back for those that no trace has shown yet
        self._uncounted = 0  # steps that the main optimizer has not counted
        self._setup = self._current_setup()
        self._passes = defaultdict[Hashable, list[_Exported]](list)
        self._has_own_step = any(overrides(model, method) for method in STEPS.values())
        self._built_for: set[Mode] = set()
        self.metrics = KerasMetrics(model)
        self._predicted: Any = None  # nested as the predictions are
        self._signature: Any = None  # of x, for a model that does not declare its inputs
        self._seeds: _Seeds | None = None if seed is None else _Seeds(seed)
        self._generator: Generator = Generator(self._seeds.fresh if self._seeds else lambda: random.getrandbits(31))
        if isinstance(earlier, KerasSource):
            self._seeds, self._generator, self._loose = earlier._seeds, earlier._generator, earlier._loose
        self._read_optimizer()
        if self._seeds is not None:
            self._seeds.reseed(self._layers)

    @property
    def held(self) -> list[Any]:
        """The TensorFlow variables behind what `read` gives."""
        variables = (*self._variables.values(), *self._slots().values())
        return [x.value if isinstance(x, keras.Variable) else x for x in variables]

    def read(self) -> Progress:
        self._read_optimizer()
        slots = self._unplaced | values_of(self._slots())
        return Progress(values_of(self._variables), slots, self._counted() + self._uncounted)

    def read_slots(self, slots: Collection[Slot]) -> dict[Slot, Data]:
        return values_of({key: x for key, x in self._slots().items() if key in slots})

    def feed(self, batch: Batch) -> dict[str, Data]:
        return flattened(batch, self._has_own_step)

    def may_grow(self, mode: Mode) -> bool:
        model = self.keras_model
        makers = (x for x in self._layers if x is not model or type(model).build is not keras.Model.build)
        return mode not in self._built_for and not all(layer.built for layer in makers)

    def grow(self, mode: Mode, batch: Batch) -> bool:
        """Have the layers make the weights that wait for a first batch. Returns whether there were any."""
        batch, model = Batch(batch.x) if mode == "predict" else batch, self.keras_model
        with quiet_tensorflow():
            self._trace(mode, batch, {name: x.shape for name, x in self.feed(batch).items()})
        self._built_for.add(mode)
        return not set(map(id, model.variables)) <= set(map(id, self._variables.values()))

    def pass_for(self, mode: Mode, batch: Batch) -> Pass:
        batch = Batch(batch.x) if mode == "predict" else batch
        feed = self.feed(batch)
        known = self._passes[mode, structure(batch), *((x.dtype, x.ndim) for x in feed.values())]
        for exported in reversed(known):
            if all(fits(feed[name].shape, shape) for name, shape in exported.shapes.items()):
                return exported.result
        exact: dict[str, Shape] = {name: x.shape for name, x in feed.items()}
        shapes: dict[str, Shape] = {name: (self._rows, *x.shape[1:]) for name, x in feed.items()}
        for name, shape in known[-1].shapes.items() if known else ():  # a size that has changed once will change again
            shapes[name] = tuple(a if a == b else None for a, b in zip(shape, shapes[name], strict=True))
        self._check_inputs(batch, feed)
        with quiet_tensorflow():
            traced = None
            with suppress(InputError):  # code may compute with a size, which Keras too would have fixed
                traced = self._trace(mode, batch, shapes)
            if traced is None:
                traced, shapes = self._trace(mode, batch, exact), exact
            known.append(_Exported(shapes, self._export_pass(mode, traced, feed, shapes)))
        return known[-1].result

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
        optimizers.build_for(self._optimizers, progress.slots, self._weights)
        slots = self._slots()
        for key in slots.keys() & progress.slots.keys():
            slots[key].assign(progress.slots[key])
        self._unplaced = {key: x for key, x in progress.slots.items() if key not in slots}
        self._uncounted = progress.steps - self._counted()
        rate = optimizers.rate_variable(self._main)
        if rate is not None and self.optimizer is not None and not callable(self.optimizer.learning_rate):
            rate.assign(self.optimizer.learning_rate)

    def finish(self) -> None:
        """As at the end of Keras's `fit`, where the weights take on their moving averages."""
        if self._main is not None and self._main.built:
            self._main.finalize_variable_values(self.keras_model.trainable_weights)

    def is_stale(self) -> bool:
        """Whether the model has since been compiled again, or has other layers frozen."""
        return self._current_setup() != self._setup

    def _current_setup(self) -> list[Any]:
        """Each compile() makes a new loss tracker."""
        compiled = [getattr(self.keras_model, name, None) for name in ("_loss_tracker", "optimizer")]
        return [*compiled, *(x._trainable for x in self._layers), *(x._trainable for x in self._variables.values())]

    def _read_optimizer(self) -> None:
        if self._is_own_optimizer:
            earlier, self.optimizer = self.optimizer, optimizers.described(self._optimizers)
            if (
                earlier is not None
                and self.optimizer is not None
                and _traced_part(earlier) != _traced_part(self.optimizer)
            ):
                self._passes.clear()

    def _counted(self) -> int:
        return 0 if self._main is None else int(self._main.iterations.numpy())

    def _slots(self) -> dict[Slot, Any]:
        return optimizers.slots_of(self._optimizers, self._weights) | self._loose

    def _assign(self, values: Values) -> None:
        for name, value in values.items():
            self._variables[name].assign(value)

    def _check_inputs(self, batch: Batch, feed: Values) -> None:
        """Keras's own check passes a size that the trace leaves open, and its message is a page long."""
        model = self.keras_model
        declared, given = getattr(model, "inputs", None) or [], keras.tree.flatten(rebuilt("x", batch.x, feed))
        if self._rows not in (None, len(given[0])):
            raise InputError(f"The model is stateful, so each batch must have {self._rows} rows, not {len(given[0])}.")
        if self._has_own_step or len(declared) != len(given) or (isinstance(batch.x, Mapping) and len(given) > 1):
            return
        for wanted, x in zip(declared, given, strict=True):
            if x is not None and x.ndim == len(wanted.shape) and not fits(x.shape[1:], wanted.shape[1:]):
                raise InputError(f"Input '{wanted.name}' has shape {x.shape}, but the model wants {wanted.shape}.")

    def _trace(self, mode: Mode, batch: Batch, shapes: Mapping[str, Shape]) -> TracedStep:
        model, feed = self.keras_model, self.feed(batch)
        specs = {name: tf.TensorSpec(shapes[name], tf.as_dtype(x.dtype)) for name, x in feed.items()}
        if mode == "train" and self._main is not None and not (overrides(model, STEPS[mode]) or self.may_grow(mode)):
            optimizers.build(self._main, model.trainable_weights)
        scalers = [x for x in self._optimizers.values() if x is not optimizers.unwrapped(x) and not x.built]
        with optimizers.building_at_once(self._optimizers.values()):
            traced = trace_step(model, self._main, self.metrics, self._generator, mode, batch, specs)
        if any(x.built for x in scalers):  # until then, the scale was a constant
            traced = trace_step(model, self._main, self.metrics, self._generator, mode, batch, specs)
        if mode == "predict" or self._signature is None or not self._has_own_step:
            self._signature = rebuilt(
                "x", batch.x, {k: tf.TensorSpec((self._rows, *x.shape[1:]), x.dtype) for k, x in specs.items()}
            )
        return traced

    def _export_pass(self, mode: Mode, traced: TracedStep, feed: Values, shapes: Mapping[str, Shape]) -> Pass:
        function, derivatives = traced.function, traced.recording.derivatives
        by_id = {id(variable.handle): variable for variable in function.variables}  # which come in no fixed order
        self._adopt(by_id[id(tensor)] for tensor in function.captured_inputs if id(tensor) in by_id)
        slots = {f"slot:{slot}:{name}": (slot, name) for slot, name in self._slots()}
        readable = self._known() | dict(zip(slots, self._slots().values(), strict=True))
        names = {id(variable.handle): name for name, variable in readable.items()}
        inputs = [*feed, *(names.get(id(tensor)) for tensor in function.captured_inputs)]
        pure = export_pure(function, inputs, derivatives, split_host_part(function, list(feed)))
        if step.RATE in pure.updates:
            raise UnsupportedError("The step assigns to its optimizer's learning rate. Use a schedule or a callback.")
        if mode == "train" and not self._is_own_optimizer and step.RATE not in inputs:
            raise InputError("The model's train_step does not use self.optimizer, so pass no optimizer to the Trainer.")
        values = values_of({name: readable[name] for name in inputs if name in readable})
        _check(pure, feed, values, is_open=all(shape[0] is None for shape in shapes.values()))
        model = with_gradients(pure.model, deferred=True)
        result = Pass(
            model,
            updates=pure.updates,
            slots={name: key for name, key in slots.items() if name in values},
            on_host=pure.host.extended if pure.host else _without_strings,
        )
        if mode == "predict":
            self._predicted = traced.predicted
            return replace(result, predictions=pure.outputs)
        by_handle = {x.name: name for name, x in zip(inputs, function.inputs, strict=True) if name in self._weights}
        made, gradients = {name for node in model.graph.node for name in node.output}, dict[str, str]()
        for tape, derivative in enumerate(derivatives):
            for number, source in enumerate(derivative.sources):
                if source.name in by_handle and gradient_name(tape, number) in made:
                    gradients.setdefault(by_handle[source.name], gradient_name(tape, number))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in gradients.values())
        metric_state = {name: x for name, x in values.items() if name in self.metrics.variables}
        loss, scale, *_ = pure.outputs
        return replace(result, loss=loss, metric_state=metric_state, gradients=gradients, loss_scale=scale)

    def _known(self) -> dict[str, Any]:
        """The variables that are no slots."""
        rate = optimizers.rate_variable(self._main)
        return self._variables | self.metrics.variables | ({} if rate is None else {step.RATE: rate})

    def _adopt(self, variables: Iterable[Any]) -> None:
        """Of a trace's variables, those that nothing holds become slots."""
        slots = self._slots()
        known = {id(x.handle) for x in (*self._known().values(), *slots.values())}
        for variable in (x for x in variables if id(x.handle) not in known):
            key = optimizers.free_slot(f"{LOOSE}{variable.name.rpartition('/')[2]}", slots)
            slots[key] = self._loose[key] = variable
            if self._seeds is not None and variable.name.endswith("seed_generator_state:0"):
                self._seeds.restart(variable)
        for key in self._unplaced.keys() & slots.keys():
            slots[key].assign(self._unplaced.pop(key))


def _traced_part(optimizer: Optimizer) -> Optimizer:
    """A rate that is a number is given to each step."""
    return optimizer if callable(optimizer.learning_rate) else replace(optimizer, learning_rate=0)


def _without_strings(feed: Values) -> dict[str, Data]:
    return {name: x for name, x in feed.items() if x.dtype != object}


def _check(pure: Pure, feed: Values, values: Values, is_open: bool) -> None:
    """On a few rows, unless the step counts on having all."""
    if is_open and any(len(x) > _CHECKED_ROWS for x in feed.values()):
        with suppress(InputError):
            return check_pure(pure, {**{name: x[:_CHECKED_ROWS] for name, x in feed.items()}, **values})
    return check_pure(pure, {**feed, **values})


def _refuse_unhonoured(model: Any) -> None:
    if keras.backend.backend() != "tensorflow":
        raise UnsupportedError(f"Keras is using {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow to train.")
    if model.run_eagerly:
        raise UnsupportedError(
            "run_eagerly is not supported: the step is traced, so its Python code runs only once. Compile without it."
        )


class _Seeds:
    def __init__(self, seed: int) -> None:
        self._numbers = np.random.default_rng(seed)
        self._by_initial: dict[int, int] = {}
        self._done: set[Hashable] = set()

    def fresh(self) -> int:
        return int(self._numbers.integers(1, 10**9))

    def reseed(self, layers: Iterable[Any]) -> None:
        """Generators that were seeded alike stay alike: that is how images and their masks get the same flips."""
        for generator in (generator for layer in layers for generator in layer._seed_generators):
            self.restart(generator.state.value, generator._initial_seed)

    def restart(self, state: Any, initial: int | None = None) -> None:
        """Give a generator's variable a new seed, once."""
        if state.ref() not in self._done:
            self._done.add(state.ref())
            fresh = self.fresh()
            state.assign([fresh if initial is None else self._by_initial.setdefault(initial, fresh), 0])
