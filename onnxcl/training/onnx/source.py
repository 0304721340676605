"""An ONNX model as something to train."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxcl.engine.feeds import Port
from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import FLOAT64, Data, is_float
from onnxcl.importer.editing import remove
from onnxcl.importer.model import Model, ModelSource
from onnxcl.runtime.array import plain
from onnxcl.training import fingerprints
from onnxcl.training.objective import Objective, named, numbers
from onnxcl.training.onnx.dataflow import Dataflow, prune
from onnxcl.training.onnx.exporters import exporter_of
from onnxcl.training.onnx.initializers import hoist
from onnxcl.training.onnx.modes import enter_training, leave_training, stuck_norms
from onnxcl.training.onnx.noise import remove_noise
from onnxcl.training.onnx.roles import Role, survey
from onnxcl.training.onnx.selection import choose_trainable
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.source import Batch, Mode, Pass, Progress, Source, Values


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
        self._objective = Objective(loss, metrics, outputs)
        self._own_loss = self._objective.own_loss
        self._predictions = [name for name in outputs if name != self._own_loss]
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
        given = named(batch.x, names, "input")
        if self._own_loss and batch.y is not None:  # the graph takes its targets as further inputs
            given |= named(batch.y, [name for name in names if name not in given], "input")
        feed = {port.name: _accepted(port, given[port.name]) for port in self._ports if port.name in given}
        return feed | self._objective.feed(batch)

    def pass_for(self, mode: Mode, batch: Batch) -> Pass:
        if mode != "predict":
            self._objective.check(batch)
        key = mode, batch.sample_weight is not None
        if key not in self._passes:
            self._check_inputs(mode, batch)
            self._passes[key] = self._new_pass(*key)
        return self._passes[key]

    def results(self, metric_state: Values) -> dict[str, float]:
        return self._objective.results(metric_state)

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
        needed += self._objective.targets if mode != "predict" else []
        if missing := [name for name in needed if name not in feed]:
            raise InputError(f"No value was given for {missing[0].lstrip(chr(0))!r}.")

    def _new_pass(self, mode: Mode, is_weighted: bool) -> Pass:
        if mode == "predict":
            if not self._predictions:
                raise ModelError("The model's only output is its loss, so it has nothing to predict.")
            model = copy.deepcopy(self._proto) if self._own_loss else self._proto
            remove(model.graph.output, lambda value: value.name == self._own_loss)
            return Pass(model, predictions=self._predictions)
        model, updates = (self._training, self._statistics) if mode == "train" else (self._proto, {})
        return self._objective.measuring(model, updates, self._ports[0].name, is_weighted)


def _accepted(port: Port, value: Any) -> Data:
    """As Keras does, this converts any numbers to floats, and whole numbers to any integer type that holds them."""
    array = plain(value)
    if port.dtype is not None and array.dtype != port.dtype:
        converted = numbers(array, f"Input {port.name!r}") if array.dtype != FLOAT64 else array
        with np.errstate(invalid="ignore"):
            converted = converted.astype(port.dtype)
        if not is_float(port.dtype) and (converted != array).any():
            raise InputError(f"Input {port.name!r} has values that its type, {port.dtype}, cannot hold.")
        array = converted
    port.check_shape(array.shape)
    return array
