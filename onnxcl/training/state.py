"""A model's weights and optimizer state on a device, and the plans that step, test and apply them."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, SupportsFloat, TypeAlias

import numpy as np
import onnx

from onnxcl.engine.engine import Engine
from onnxcl.engine.feeds import check_names
from onnxcl.engine.symbols import Patterns
from onnxcl.engine.variants import Variants, specs_of
from onnxcl.errors import InputError
from onnxcl.graph.dims import Expr
from onnxcl.graph.dtypes import FLOAT32, Data
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import ENTROPY, Spec
from onnxcl.graph.views import inverse
from onnxcl.importer.model import Model
from onnxcl.plan.target import Options, check_precision
from onnxcl.runtime.array import plain
from onnxcl.runtime.opencl.device import Device, DeviceChoice, choose_device
from onnxcl.runtime.stepper import Pending, Stepper, Variable
from onnxcl.training import loss_scale, step
from onnxcl.training.data_parallel import ParallelStepper, Program, Workers, partitioned, with_frame
from onnxcl.training.mixed_precision import choose_half, mixed
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.recompute import recomputed
from onnxcl.training.skipping import skipping_bad_batches
from onnxcl.training.source import Batch, Mode, Pass, Progress, Slot, Source, Values
from onnxcl.training.store import Store

Job: TypeAlias = Mode | Literal["gradients"]
_Steps: TypeAlias = Stepper | ParallelStepper
_EXACT_PLANS = 2  # for the first shapes: a full batch and a short last one, whichever comes first
_PLANS = 6  # for each pass


class Loss:
    """The loss of a step that may still be running. `float(loss)` waits for it."""

    def __init__(self, pending: Pending) -> None:
        self._pending = pending

    def __float__(self) -> float:
        return float(self._pending.result()[step.LOSS])

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return f"Loss({float(self)})"


@dataclass
class _Plans:
    """Those of one pass, for one job."""

    mode: Pass
    model: Model
    clock: dict[str, Spec]  # the input for the rate, if the pass reads it
    variants: Variants[_Steps, tuple[_Steps, Any]] = field(
        default_factory=lambda: Variants(with_frame, _PLANS, _EXACT_PLANS)
    )


class TrainingState:
    def __init__(
        self,
        source: Source,
        device: DeviceChoice = None,
        precision: str = "fp32",
        seed: int | None = None,
        _options: Options | None = None,
    ) -> None:
        self._half = choose_half(check_precision(precision), source.policy)
        self._is_declared = self._half != precision  # then only the layers with that policy are mixed
        self._scales_loss = self._half == "fp16" and not source.scales_loss
        if seed is not None and (not isinstance(seed, Integral) or not 0 <= seed < 2**64):
            raise InputError(f"seed must be a whole number of at least 0, or None, not {seed!r}.")
        self.source, self.seed = source, secrets.randbits(32) if seed is None else int(seed)
        self.device: Device = choose_device(device)
        options = replace(_options or Options(), precision="tf32" if self._half else check_precision(precision))
        self._engine = Engine(self.device, options)
        self._store = Store(self._engine.context)
        self._plans: dict[tuple[Job, int], _Plans] = {}
        self._metric_starts: dict[Mode, dict[str, Data]] = {"train": {}, "evaluate": {}}  # as they start
        self._early: dict[Mode, dict[str, Data]] = {"train": {}, "evaluate": {}}  # set before a pass has used them
        self._fixed: set[str] = set()  # variables that training never changes, which plans therefore hold as constants
        self._updated: set[str] = set()  # by any pass so far
        # Those that are not our optimizer's, with their first values where those are not zeros.
        self._other_slots: dict[Slot, Data | None] = {}
        self.workers: Workers | None = None  # that share each training step; set before the first
        self.counted: Mode | None = None  # whose metrics a batch has changed, until somebody has seen to them
        start = source.read()
        self._names, self.steps = list(start.variables), 0
        self._store.write(start.variables)
        self._compiled_for = source.optimizer
        self._adopt(loss_scale.SLOTS if self._scales_loss else {})
        self._adopt(start.slots if source.traces_update else {})
        self.restore(start)

    @property
    def learning_rate(self) -> float:
        rate = self._optimizer.learning_rate
        value = float(rate(self.steps) if callable(rate) else rate)
        if not 0 <= value < math.inf:
            raise InputError(f"The schedule gives a learning rate of {value} after {self.steps} steps.")
        return value

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if callable(self._optimizer.learning_rate):
            raise InputError("The learning rate follows a schedule, so it cannot be set. Give the optimizer a number.")
        self.source.optimizer = replace(self._optimizer, learning_rate=float(rate) if isinstance(rate, Real) else rate)

    @property
    def divergence_advice(self) -> str:
        advice = "Lower the learning rate, clip the gradients, or look for NaN in the data."
        return f'{advice} A float16 ends at 65,504, so try precision="bf16".' if self._half == "fp16" else advice

    def train(self, batch: Batch) -> SupportsFloat:
        loss = Loss(self._run("train", batch, {} if self.source.traces_update else {step.RATES: self._rates()}))
        self.steps, self.counted = self.steps + 1, "train"
        return loss

    def test(self, batch: Batch) -> None:
        self._run("evaluate", batch, {})
        self.counted = "evaluate"

    def predict(self, batch: Batch) -> list[Data]:
        results = self._run("predict", batch, {}).result()
        return [results[name] for name in self.source.pass_for("predict", batch).predictions]

    def gradients(self, batch: Batch) -> dict[str, Data]:
        """Of the loss in training mode, before any clipping. Nothing is changed."""
        results = self._run("gradients", batch, {}).result()
        return {
            name: plain(results[name].transpose(inverse(self._store.variable(name).order)))
            if name in results
            else self._zeros_like(name)
            for name in self.source.trainable
        }

    def metrics(self, mode: Mode = "train") -> dict[str, float]:
        metric_state = self.metric_state(mode)
        return self.source.results(metric_state) if metric_state else {}

    def metric_state(self, mode: Mode) -> dict[str, Data]:
        self._settle()
        return self._early[mode] | {
            name: self._store.read(_metric_name(mode, name)) for name in self._metric_starts[mode]
        }

    def set_metric_state(self, mode: Mode, values: Values) -> None:
        """Those that are not given start again."""
        known = self._metric_starts[mode]
        self._store.write({_metric_name(mode, name): np.asarray(values.get(name, x)) for name, x in known.items()})
        self._early[mode] = {name: np.asarray(x) for name, x in values.items() if name not in known}

    def weights(self) -> dict[str, Data]:
        self._settle()
        return {name: self._store.read(name) for name in self._names}

    def set_weights(self, values: Values) -> None:
        check_names(values, self._names, "weight")
        fitting = {name: self._fitting(name, value) for name, value in values.items()}
        if any(x.tobytes() != self._store.read(name).tobytes() for name, x in fitting.items() if name in self._fixed):
            self._forget_plans()
        self._store.write(fitting)

    def progress(self) -> Progress:
        slots = {key: self._store.read(step.slot_name(*key)) for key in self._slots()}
        return Progress(self.weights(), slots, self.steps)

    def restore(self, progress: Progress) -> None:
        slots = {}
        if self.source.traces_update:  # those that no pass has shown yet wait for it
            unknown = {key: x for key, x in progress.slots.items() if key not in self._other_slots}
            self._store.write({step.slot_name(*key): x for key, x in unknown.items()})
            self._other_slots |= dict.fromkeys(unknown)
        for key in self._slots():
            held = step.slot_name(*key)
            like = held if key in self._other_slots else key[1]
            value = progress.slots.get(key, self._other_slots.get(key))
            slots[held] = self._zeros_like(like) if value is None else self._fitting(like, value)
        self.set_weights(progress.variables)
        self._store.write(slots)
        self.steps = progress.steps

    def export(self) -> onnx.ModelProto:
        return self.source.export(self.weights())

    @property
    def _optimizer(self) -> Optimizer:
        if self.source.optimizer is None:
            raise InputError("There is no optimizer. Pass one, such as optimizer=onnxcl.Adam(), or compile the model.")
        return self.source.optimizer

    def _rates(self) -> Data:
        """For the next step. Plans that were made for another optimizer are dropped."""
        if self._optimizer is not self._compiled_for:
            earlier = self._compiled_for
            if earlier is None or earlier != replace(self._optimizer, learning_rate=earlier.learning_rate):
                self._forget_plans()
            self._compiled_for = self._optimizer
        rate = self.learning_rate
        return np.array([rate, self._optimizer._step_size(rate, self.steps)], FLOAT32)

    def _zeros_like(self, name: str) -> Data:
        spec = self._store.specs[name]
        return np.zeros(tuple(map(int, spec.shape)), spec.dtype)

    def _adopt(self, slots: Mapping[Slot, Data]) -> None:
        for key, value in slots.items():
            if key not in self._other_slots:
                self._store.write({step.slot_name(*key): value})
                self._other_slots[key] = value if value.any() else None
            self._store.check(step.slot_name(*key), value)

    def _slots(self) -> list[Slot]:
        slots = self.source.optimizer._slots if self.source.optimizer and not self.source.traces_update else ()
        return [*self._other_slots, *((slot, name) for name in self.source.trainable for slot in slots)]

    def _fitting(self, name: str, value: Data) -> Data:
        spec = self._store.specs[name]
        try:
            array = np.asarray(value, spec.dtype)
        except (ValueError, TypeError) as error:
            raise InputError(f"The weights {name!r} must be an array of {spec.dtype}: {error}") from None
        if array.shape != spec.shape:
            raise InputError(f"The weights {name!r} have shape {spec.shape}, not {array.shape}.")
        return array

    def _settle(self) -> None:
        for plans in self._plans.values():
            for stepper in plans.variants.compiled:
                stepper.settle()

    def _forget_plans(self) -> None:
        self._settle()
        self._plans.clear()

    def _run(self, job: Job, batch: Batch, extra: Mapping[str, Data]) -> Pending:
        self.source.prepare("train" if job == "gradients" else job, batch)
        given = self.source.feed(batch)
        for name, x in given.items():
            if x.shape[:1] == (0,):
                raise InputError(f"The batch is empty: {name!r} has shape {x.shape}.")
        mode = self.source.pass_for("train" if job == "gradients" else job, batch)
        feed = {name: plain(x) for name, x in mode.on_host(given).items()}
        if (job, id(mode)) not in self._plans:
            if mode.slots:
                self._adopt(self.source.read_slots(set(mode.slots.values())))
            self._updated.update(mode.updates)
            if not self._fixed.isdisjoint(mode.updates):
                self._forget_plans()
                self._fixed -= self._updated
            self._plans[job, id(mode)] = _Plans(mode, Model(mode.model, is_ours=True), _clock_of(mode))
        plans = self._plans[job, id(mode)]
        stepper, frame = plans.variants.find(feed, {}) or self._add_plan(job, plans, feed)
        entropy = np.array([self.steps % 2**32, self.seed % 2**32, (self.seed >> 32 ^ self.steps) % 2**32], np.uint32)
        for name, spec in plans.clock.items():
            feed[name] = np.array(self.learning_rate, spec.dtype)
        return stepper.step(frame, {**feed, **extra, ENTROPY: entropy})

    def _add_plan(self, job: Job, plans: _Plans, feed: Mapping[str, Data]) -> tuple[_Steps, Any]:
        compiled = plans.variants.compile(specs_of(feed), self._engine.target, partial(self._compile, job, plans))
        if (evicted := plans.variants.add(*compiled)) is not None:
            evicted.settle()
        found = plans.variants.find(feed, {})
        assert found is not None, "a plan must fit the batch that it was compiled for"
        return found

    def _compile(self, job: Job, plans: _Plans, patterns: Patterns) -> _Steps:
        # In the pass's own order, since the first input gives the number of rows.
        feed = {name: spec for name in patterns.names if (spec := patterns.specs[name])}
        symbols = patterns.symbols
        mode, model, store, trainable = plans.mode, plans.model, self._store, set(self.source.trainable)
        homes = {name: name for name in self._names} | self._metric_homes(job, mode)
        homes |= {name: step.slot_name(*key) for name, key in mode.slots.items()}
        if job in ("train", "gradients"):
            self._fixed = set(self._names) - trainable - self._updated
        specs = {name: store.specs[home] for name, home in homes.items()} | plans.clock
        graph = step.lower_pass(model, mode, specs | feed, self._engine.target.lacking, job == "gradients")
        # A traced update reads a weight beside its slots, so all are stored as the model has them.
        natural = dict.fromkeys(graph.inputs) if self.source.traces_update else step.natural_orders(graph)
        used = [name for name in homes if (name in natural or name in mode.updates) and name not in self._fixed]
        variables = {name: store.variable(homes[name], natural.get(name)) for name in used}
        constants = {name: store.read(name) for name in natural if name in self._fixed}
        graph = step.bind(graph, constants, {name: variable.order for name, variable in variables.items()})
        if self._half:
            graph = mixed(graph, feed, self._half, is_declared=self._is_declared, rounds_cotangents=job == "train")
        is_scaled = self._scales_loss and job == "train"
        graph = loss_scale.scaled(graph) if is_scaled else graph
        build = partial(self._stepper, mode, model, symbols, variables)
        update: step.Update = step.as_pending
        if self.source.traces_update or job in ("evaluate", "predict"):
            whole = step.with_tapes(graph, model)
        elif job == "gradients":
            graph = Graph({step.LOSS: graph.outputs[step.LOSS]})
            whole = step.differentiate(graph, model, trainable, lambda _, by_weight: by_weight)
        else:
            update = partial(step.update, self._optimizer)
            update = loss_scale.unscaling(update) if is_scaled else update
            whole = step.differentiate(graph, model, trainable, update)
        if self.workers is not None and job == "train":
            trained = [name for name in graph.inputs if name in trainable and step.next_name(name) in whole.outputs]
            if self.source.traces_update:
                graph, trained = step.without_tape(graph)
            if partition := partitioned(graph, model, feed, trained, self.workers.local_batch_norm):
                labels = {number: model.label(number) for node in graph.nodes for number in node.origin}
                program = partial(Program, partition, symbols, labels, self._engine.target.options)
                return ParallelStepper(partition, update, program, build, variables, self.workers)
        return build(whole)

    def _stepper(
        self, mode: Pass, model: Model, symbols: Sequence[Expr], variables: dict[str, Variable], graph: Graph
    ) -> Stepper:
        graph = loss_scale.skipping_overflows(step.feed_pending(graph), mode.slots)
        for slot, name in self._slots():
            if (held := step.slot_name(slot, name)) in graph.inputs:
                variables[held] = self._store.variable(held, variables[name].order if name else None)
        graph = skipping_bad_batches(graph, variables)
        updates = {output: name for name in variables if (output := step.next_name(name)) in graph.outputs}
        blame = partial(step.blame, model.label)
        return self._engine.compile_step(recomputed(graph), symbols, blame, variables, updates)

    def _metric_homes(self, job: Job, mode: Pass) -> dict[str, str]:
        """Training and evaluation keep their metrics apart. A restored one may be there before its pass is."""
        owner: Mode = "evaluate" if job == "evaluate" else "train"
        homes, early = {name: _metric_name(owner, name) for name in mode.metric_state}, self._early[owner]
        new = {name: x for name, x in mode.metric_state.items() if name not in self._metric_starts[owner]}
        self._store.write({homes[name]: x for name, x in new.items()})
        self._store.write({homes[name]: early[name] for name in new if name in early})
        for name, home in homes.items():
            self._store.check(home, mode.metric_state[name])
        self._metric_starts[owner] |= new
        self._early[owner] = {name: x for name, x in early.items() if name not in new}
        return homes


def _clock_of(mode: Pass) -> dict[str, Spec]:
    kinds = {
        value.name: value.type.tensor_type.elem_type for value in mode.model.graph.input if value.name == step.RATE
    }
    return {name: Spec((), onnx.helper.tensor_dtype_to_np_dtype(kind)) for name, kind in kinds.items()}


def _metric_name(mode: Mode, name: str) -> str:
    return f"\0metric\0{mode}\0{name}"
