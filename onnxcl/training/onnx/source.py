"""An ONNX model as something to train."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxcl.engine.feeds import Port, check_names
from onnxcl.errors import InputError, ModelError, listing
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, Data, is_float
from onnxcl.graph.node import coming_from
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.importer.editing import remove
from onnxcl.importer.model import Model, ModelSource
from onnxcl.runtime.array import plain
from onnxcl.training import fingerprints
from onnxcl.training.losses import LOSSES, accuracy
from onnxcl.training.onnx.dataflow import Dataflow, prune
from onnxcl.training.onnx.exporters import exporter_of
from onnxcl.training.onnx.initializers import hoist
from onnxcl.training.onnx.modes import enter_training, leave_training, stuck_norms
from onnxcl.training.onnx.noise import remove_noise
from onnxcl.training.onnx.roles import Role, survey
from onnxcl.training.onnx.selection import choose_trainable
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.source import Batch, Mode, Pass, Progress, Source, Values

_WEIGHT, _COUNT, _BATCH_LOSS = "\0sample weight", "\0count", "\0batch loss"


class OnnxSource(Source):
    def __init__(
        self,
        model: ModelSource,
        loss: str | Mapping[str, str] | None = None,
        optimizer: Optimizer | None = None,
        metrics: Sequence[str] | None = None,
        frozen: Sequence[str] = (),
        trainable: Sequence[str] = (),
    ) -> None:
        """`loss` names a loss, one for each of some outputs, or the output that is the loss."""
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer must be onnxcl's SGD, Adam, AdamW or RMSprop, not {optimizer!r}.")
        self._proto, self.optimizer = copy.deepcopy(Model(model).proto), optimizer
        self.fingerprint = fingerprints.of_onnx(self._proto, loss)
        hoist(self._proto.graph)
        exporter = exporter_of(self._proto)
        exporter.restore()
        exported, self.owners = leave_training(self._proto), exporter.renamed
        prune(self._proto)
        flow = Dataflow(self._proto)
        found = survey(flow)
        exporter.amend(flow, found)
        found.damage += stuck_norms(flow, found)
        # From here on, `_proto` is the model for inference, and `_training` the one for a step.
        self._training = copy.deepcopy(self._proto)
        remove_noise(self._proto, exported, found)
        self._model = Model(self._proto)
        outputs = [value.name for value in self._model.outputs]
        self._own_loss = loss if isinstance(loss, str) and loss in outputs else None
        self._predictions = [name for name in outputs if name != self._own_loss]
        self._losses = {} if self._own_loss else _losses_by_output(loss, outputs)
        self._metrics = self._chosen_metrics(metrics)
        self.trainable = choose_trainable(found, trainable, frozen)
        exporter.hold_gradients(self._training)
        self._statistics = enter_training(self._training, exported, found, set(self.trainable))
        listed = {*self.trainable, *found.having(Role.WEIGHT, Role.OPEN)}
        self._names = [*(name for name in found.roles if name in listed), *self._statistics]
        self._ports = [Port(value) for value in self._model.inputs]
        self._passes: dict[tuple[Mode, bool], Pass] = {}

    def read(self) -> Progress:
        return Progress({name: self._model.initializer(name) for name in self._names})

    def feed(self, batch: Batch) -> dict[str, Data]:
        names = [port.name for port in self._ports]
        given = _named(batch.x, names, "input")
        if self._own_loss and batch.y is not None:  # the graph takes its targets as further inputs
            given |= _named(batch.y, [name for name in names if name not in given], "input")
        feed = {port.name: _accepted(port, given[port.name]) for port in self._ports if port.name in given}
        if batch.y is not None and self._losses:
            targets = _named(batch.y, list(self._losses), "output")
            feed |= {_target(name): _numbers(y, f"The targets of {name!r}") for name, y in targets.items()}
        if batch.sample_weight is not None:
            feed[_WEIGHT] = _numbers(batch.sample_weight, "The sample weights").astype(FLOAT32, copy=False)
        return feed

    def pass_for(self, mode: Mode, batch: Batch) -> Pass:
        if mode != "predict" and not (self._own_loss or self._losses):
            raise InputError(f"There is no loss. Pass loss= with one of {', '.join(LOSSES)}, or an output's name.")
        if mode != "predict" and self._losses and batch.y is None:
            raise InputError("The loss needs targets. Pass them as y, or as the second part of each batch.")
        key = mode, batch.sample_weight is not None
        if key not in self._passes:
            self._check_inputs(mode, batch)
            self._passes[key] = self._new_pass(*key)
        return self._passes[key]

    def results(self, metric_state: Values) -> dict[str, float]:
        count = max(float(np.sum(metric_state.get(_COUNT, 0))), 1)  # a resumed run may have other metrics than before
        return {name: float(np.sum(metric_state.get(f"\0{name}", np.nan))) / count for name in ("loss", *self._metrics)}

    def structured(self, predictions: Sequence[Data]) -> Any:
        return predictions[0] if len(predictions) == 1 else list(predictions)

    def export(self, variables: Values) -> onnx.ModelProto:
        model = copy.deepcopy(self._proto)
        for tensor in model.graph.initializer:
            if tensor.name in variables:
                tensor.CopyFrom(numpy_helper.from_array(variables[tensor.name], tensor.name))
        return model

    def _check_inputs(self, mode: Mode, batch: Batch) -> None:
        wanted = self._predictions if mode == "predict" else [value.name for value in self._model.outputs]
        read = {name for n in self._model.needed(wanted) for name in self._model.reads[n]}
        feed = self.feed(batch)
        needed = [port.name for port in self._ports if port.name in read]
        needed += [_target(name) for name in self._losses if mode != "predict"]
        if missing := [name for name in needed if name not in feed]:
            raise InputError(f"No value was given for {missing[0].lstrip(chr(0))!r}.")

    def _new_pass(self, mode: Mode, is_weighted: bool) -> Pass:
        if mode == "predict":
            if not self._predictions:
                raise ModelError("The model's only output is its loss, so it has nothing to predict.")
            model = copy.deepcopy(self._proto) if self._own_loss else self._proto
            remove(model.graph.output, lambda value: value.name == self._own_loss)
            return Pass(model, predictions=self._predictions)
        sums = {name: np.zeros((), FLOAT32) for name in (_COUNT, "\0loss", *(f"\0{x}" for x in self._metrics))}
        updates = {name: f"{name} next" for name in sums} | (self._statistics if mode == "train" else {})
        model = self._training if mode == "train" else self._proto
        return Pass(model, _BATCH_LOSS, updates=updates, metric_state=sums, finish=partial(self._measure, is_weighted))

    def _measure(
        self, is_weighted: bool, outputs: Mapping[str, Tensor], given: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """As in Keras, sample weights count in the loss alone, and the mean is over samples rather than weights."""

        def mean(values: Tensor) -> Tensor:
            if is_weighted:
                weights = given(_WEIGHT)
                if weights.shape != values.shape[: weights.rank]:
                    raise InputError(f"Sample weights of shape {weights.shape} do not fit losses of {values.shape}.")
                padded = (*weights.shape, *[1] * (values.rank - weights.rank))
                values = values * weights.cast(values.dtype).reshape(padded)
            return values.mean()

        losses = [mean(outputs[self._own_loss])] if self._own_loss else []
        measures = {}
        for name, kind in self._losses.items():
            with coming_from(outputs[name].origin):
                losses.append(mean(LOSSES[kind](outputs[name], given(_target(name)))))
        for label, (name, kind) in self._metrics.items():
            measure = partial(accuracy, self._losses[name]) if kind == "accuracy" else LOSSES[kind]
            with coming_from(outputs[name].origin):
                measures[label] = measure(outputs[name], given(_target(name))).mean()
        loss = sum(losses[1:], losses[0])
        shape = given(self._ports[0].name).shape
        count = constant(shape[0] if shape else 1, FLOAT32)
        means = {"loss": loss, **measures}
        sums = {_COUNT: count} | {f"\0{name}": x.cast(FLOAT32) * count for name, x in means.items()}
        return {_BATCH_LOSS: loss} | {f"{name} next": given(name) + x for name, x in sums.items()}

    def _chosen_metrics(self, metrics: Sequence[str] | None) -> dict[str, tuple[str, str]]:
        """The output and the kind of each, by the name that it is reported under."""
        kinds = [metrics] if isinstance(metrics, str) else metrics
        if unknown := [kind for kind in kinds or () if kind != "accuracy" and kind not in LOSSES]:
            raise InputError(f"There is no metric {unknown[0]!r}. Choose from: accuracy, {', '.join(LOSSES)}.")
        if kinds and self._own_loss:
            raise InputError("A graph that computes its own loss has no targets for metrics. Leave metrics out.")
        chosen = {}
        for name, loss in self._losses.items():
            default = ["accuracy"] if "entropy" in loss else []
            for kind in default if kinds is None else kinds:
                chosen[f"{name}_{kind}" if len(self._losses) > 1 else kind] = (name, kind)
        return chosen


def _target(output: str) -> str:
    return f"\0the targets of {output}"


def _losses_by_output(loss: str | Mapping[str, str] | None, outputs: Sequence[str]) -> dict[str, str]:
    if loss is None:
        return {}
    if not isinstance(loss, Mapping) and len(outputs) > 1 and loss in LOSSES:
        raise InputError(
            f"The model has the outputs {listing(outputs)}. Choose, as in loss={{{outputs[0]!r}: {loss!r}}}."
        )
    losses = dict(loss) if isinstance(loss, Mapping) else {outputs[0]: loss}
    check_names(losses, outputs, "output")
    if unknown := [kind for kind in losses.values() if not isinstance(kind, str) or kind not in LOSSES]:
        raise InputError(f"There is no loss {unknown[0]!r}. Choose from {', '.join(LOSSES)}, or name an output.")
    return losses


def _named(values: Any, names: Sequence[str], kind: str) -> dict[str, Any]:
    if isinstance(values, Mapping):
        check_names(values, names, kind)
        return dict(values)
    parts = values if isinstance(values, list | tuple) and all(hasattr(x, "shape") for x in values) else [values]
    if len(parts) > len(names):
        raise InputError(f"{len(parts)} arrays were given for the {kind}s {listing(names) or '(none left)'}.")
    return dict(zip(names, parts, strict=False))


def _numbers(value: Any, what: str) -> Data:
    array = plain(value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must be numbers, not {array.dtype}.")
    return array.astype(FLOAT32) if array.dtype == FLOAT64 or array.dtype.kind == "b" else array


def _accepted(port: Port, value: Any) -> Data:
    """As Keras does, this converts any numbers to floats, and whole numbers to any integer type that holds them."""
    array = plain(value)
    if port.dtype is not None and array.dtype != port.dtype:
        converted = _numbers(array, f"Input {port.name!r}") if array.dtype != FLOAT64 else array
        with np.errstate(invalid="ignore"):
            converted = converted.astype(port.dtype)
        if not is_float(port.dtype) and (converted != array).any():
            raise InputError(f"Input {port.name!r} has values that its type, {port.dtype}, cannot hold.")
        array = converted
    port.check_shape(array.shape)
    return array
