"""A PyTorch module as something to train."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import onnx
import torch
from onnx import numpy_helper

from onnxcl.errors import InputError, ModelError, UnsupportedError, listing
from onnxcl.graph.dtypes import Data
from onnxcl.importer.editing import remove
from onnxcl.runtime.array import plain
from onnxcl.training.batches import leaves, map_nest
from onnxcl.training.losses import LOSSES
from onnxcl.training.objective import Objective
from onnxcl.training.onnx.dataflow import prune
from onnxcl.training.optimizers import Optimizer
from onnxcl.training.source import Batch, Mode, Pass, Progress, Source, Values
from onnxcl.training.torch.calls import Call, Parameters
from onnxcl.training.torch.export import Export
from onnxcl.training.torch.functional import LOSS, variables_of

_LABELS, _LOGITS = "labels", "logits"  # as Hugging Face's batches and outputs name them


class _Traced(NamedTuple):
    export: Export
    call: Call  # the first
    passes: dict[tuple[Mode, bool], tuple[Pass, Objective | None]]


class TorchSource(Source):
    def __init__(
        self, module: Any, loss: Any, optimizer: Optimizer | None, metrics: Sequence[str] | None, frozen: Sequence[str]
    ) -> None:
        """`loss` is what an `Objective` takes, or a function of the module's result and the targets."""
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise InputError(
                f"optimizer must be onnxcl's SGD, Adam, AdamW or RMSprop, not {type(optimizer).__module__}."
                f"{type(optimizer).__name__}. Pass one such as onnxcl.AdamW(1e-4, weight_decay=0.01)."
            )
        _check_variables(module)
        self.optimizer, self.trainable = optimizer, _trainable(module, frozen)
        self.parameters = Parameters(module)
        self._module, self._metrics, self._names = module, metrics, list(variables_of(module))
        self._function = loss if callable(loss) else None
        self._loss = LOSS if loss is None or callable(loss) else loss
        # Whether the module computes the loss, and so takes the targets itself.
        self._is_own = self._function is None and isinstance(self._loss, str) and self._loss not in LOSSES
        floats = (x.dtype for x in module.parameters() if x.is_floating_point())
        self._float = torch.empty(0, dtype=next(floats, torch.float32)).numpy().dtype
        self._traced = defaultdict[Hashable, list[_Traced]](list)
        self._found: dict[Hashable, _Traced] = {}  # by the shapes too
        self._objective = Objective(None, None, [])  # of the latest pass that has one
        self._predicting: _Traced  # the latest
        self._example: Batch | None = None

    def read(self) -> Progress:
        return Progress({name: x.detach().cpu().numpy().copy() for name, x in variables_of(self._module).items()})

    def prepare(self, mode: Mode, batch: Batch) -> None:
        self.pass_for(mode, batch)

    def feed(self, batch: Batch) -> dict[str, Data]:
        batch = self._with_targets(batch)
        call = self._call(batch)
        return dict(zip(self._inputs(call), leaves(call), strict=True)) | self._objective.feed(batch)

    def pass_for(self, mode: Mode, batch: Batch) -> Pass:
        batch = self._with_targets(batch)
        if mode != "predict" and self._function is not None and batch.sample_weight is not None:
            raise InputError("A loss function takes no sample or class weights. Put them into it, or name the loss.")
        if any(x.shape[:1] == (0,) for x in leaves(batch)):
            raise InputError("The batch is empty.")
        traced = self._trace(mode, self._call(Batch(batch.x) if mode == "predict" else batch))
        key = mode, batch.sample_weight is not None
        if key not in traced.passes:
            traced.passes[key] = self._new_pass(traced, *key)
        found, objective = traced.passes[key]
        if objective is None:
            self._predicting = traced
        else:
            objective.check(batch)
            self._objective = objective
        if self._example is None or len(next(leaves(self._example.x))) == 1:  # one row is never symbolic
            self._example = Batch(batch.x)
        return found

    def results(self, metric_state: Values) -> dict[str, float]:
        return self._objective.results(metric_state)

    def structured(self, predictions: Sequence[Data]) -> Any:
        layout = self._predicting.export.layout
        return layout.structured(dict(zip(self._predictions(layout.outputs), predictions, strict=True)))

    def export(self, variables: Values) -> onnx.ModelProto:
        if self._example is None:
            raise InputError("A module is exported on a batch, and has seen none. Call fit, step or predict first.")
        export, call, _ = self._trace("predict", self._call(self._example))
        outputs = export.layout.outputs
        inputs = [f"{x}.input" if x in (*self._names, *outputs) else x for x in call.names(self.parameters.positional)]
        model = self._model(export, inputs)
        kept = self._predictions(outputs)
        remove(model.graph.output, lambda value: value.name not in kept)
        model.graph.initializer.extend(numpy_helper.from_array(variables[name], name) for name in self._names)
        remove(model.graph.input, lambda value: value.name in variables)
        prune(model)
        read = {name for node in model.graph.node for name in node.input}
        remove(model.graph.input, lambda value: value.name == _LABELS and _LABELS not in read)
        return model

    def _with_targets(self, batch: Batch) -> Batch:
        """A dict's labels are the targets, unless the module may shift or mask them, as a language model does."""
        if self._is_own or batch.y is not None or not isinstance(batch.x, dict) or _LABELS not in batch.x:
            return batch
        labels = batch.x[_LABELS]
        if self._function is None and _LABELS in self.parameters.positional and labels.ndim > 1:
            raise InputError(
                f'The module has a loss of its own for these labels. Train on that, with loss="{LOSS}", or pass the '
                "targets apart, as y."
            )
        return batch._replace(x={key: x for key, x in batch.x.items() if key != _LABELS}, y=labels)

    def _call(self, batch: Batch) -> Call:
        call = self.parameters.call(map_nest(self._accepted, batch.x))
        if batch.y is None or not (self._is_own or self._function is not None):
            return call
        y = map_nest(self._accepted, batch.y)
        if self._function is not None:
            return call._replace(targets=(y,))
        if isinstance(y, dict) or _LABELS in self.parameters.positional:
            return call._replace(kwargs=call.kwargs | (y if isinstance(y, dict) else {_LABELS: y}))
        if call.kwargs or not self.parameters.takes(len(call.args) + 1):
            raise InputError(f"The module takes no targets. Pass loss= with one of {', '.join(LOSSES)}, or a function.")
        return call._replace(args=(*call.args, y))

    def _accepted(self, value: Any) -> Data:
        array = plain(value)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"A module's inputs must be numbers, not {array.dtype}. Leave the others out of the batch."
            )
        return array.astype(self._float, copy=False) if array.dtype.kind == "f" else array

    def _inputs(self, call: Call) -> list[str]:
        return [f"input {name}" for name in call.names(self.parameters.positional)]

    def _trace(self, mode: Mode, call: Call) -> _Traced:
        """The batch's axis is symbolic from the start, and any other once it has had two sizes."""
        function = None if mode == "predict" else self._function
        kind, shapes = (mode == "train", function is None, call.structure), tuple(x.shape for x in leaves(call))
        if (kind, shapes) not in self._found:
            if mode == "train" and not self._module.training and not self._traced[kind]:
                warnings.warn(
                    "The module is in eval mode, so it is trained without dropout and with batch norm fixed. Call "
                    "module.train() first, unless you mean that.",
                    stacklevel=6,
                )
            earlier = self._traced[kind]
            traced = next((each for each in earlier if each.export.fits(shapes)), None)
            if traced is None:
                first = earlier[0].export.shapes if earlier else shapes
                axes = [
                    [axis for axis, size in enumerate(shape) if axis == 0 or size != before[axis]]
                    for shape, before in zip(shapes, first, strict=True)
                ]
                traced = _Traced(Export(self._module, self.trainable, mode == "train", call, function, axes), call, {})
                earlier.append(traced)
            self._found[kind, shapes] = traced
        return self._found[kind, shapes]

    def _model(self, export: Export, inputs: Sequence[str]) -> onnx.ModelProto:
        if clashing := [name for name in export.layout.outputs if name in self._names]:
            raise ModelError(f"The module has both an output and a tensor named {clashing[0]!r}. Rename the output.")
        return export.model([*self._names, *inputs], [*export.layout.outputs, *map(_next, export.layout.updated)])

    def _new_pass(self, traced: _Traced, mode: Mode, is_weighted: bool) -> tuple[Pass, Objective | None]:
        inputs, outputs = self._inputs(traced.call), traced.export.layout.outputs
        model = self._model(traced.export, inputs)
        updates = {name: _next(name) for name in traced.export.layout.updated}
        if mode == "predict":
            return Pass(model, predictions=self._predictions(outputs), updates=updates), None
        objective = Objective(self._loss_among(outputs), self._metrics, outputs)
        return objective.measuring(model, updates, inputs[0], is_weighted), objective

    def _loss_among(self, outputs: Sequence[str]) -> str | Mapping[str, str] | None:
        if self._loss == LOSS and LOSS not in outputs:
            raise InputError(
                f"The module returns {listing(outputs)}, but no {LOSS!r}. Give it labels, or pass loss= with one of "
                f"{', '.join(LOSSES)}, an output's name or a function."
            )
        is_for_logits = not self._is_own and isinstance(self._loss, str) and _LOGITS in outputs
        return {_LOGITS: self._loss} if is_for_logits else self._loss

    def _predictions(self, outputs: Sequence[str]) -> list[str]:
        predictions = [name for name in outputs if not (self._is_own and name == self._loss)]
        if not predictions:
            raise ModelError("The module's only output is its loss, so it has nothing to predict.")
        return predictions


def _next(name: str) -> str:
    return f"next {name}"


def _check_variables(module: Any) -> None:
    for name, x in variables_of(module).items():
        if torch.nn.parameter.is_lazy(x) or x.is_meta:
            raise InputError(f"{name!r} has no values yet. Load the module's weights, or call it once, first.")
        if x.is_complex() or (x.is_floating_point() and x.dtype not in (torch.float32, torch.float64)):
            raise UnsupportedError(f"{name!r} is of {x.dtype}. Train module.float(), and set the Trainer's precision.")
        if x._backward_hooks:
            raise UnsupportedError(f"{name!r} has a hook on its gradient, which would not be called. Remove it.")


def _trainable(module: Any, frozen: Sequence[str]) -> list[str]:
    every_name = dict(module.named_parameters(remove_duplicate=False))
    left_alone = set()
    for pattern in frozen:
        if not (matches := {id(x) for name, x in every_name.items() if fnmatchcase(name, pattern)}):
            raise InputError(f"No weights match {pattern!r}. They have names such as {listing([*every_name][:3])}.")
        left_alone |= matches
    return [name for name, x in module.named_parameters() if x.requires_grad and id(x) not in left_alone]
