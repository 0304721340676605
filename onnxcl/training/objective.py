"""The loss and the metrics that a user has chosen by name, for the outputs of a model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnxcl.engine.feeds import check_names
from onnxcl.errors import InputError, listing
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, Data
from onnxcl.graph.node import coming_from
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.runtime.array import plain
from onnxcl.training.losses import LOSSES, accuracy
from onnxcl.training.source import Batch, Pass, Values

_WEIGHT, _COUNT, _BATCH_LOSS = "\0sample weight", "\0count", "\0batch loss"


class Objective:
    def __init__(
        self, loss: str | Mapping[str, str] | None, metrics: Sequence[str] | None, outputs: Sequence[str]
    ) -> None:
        """`loss` names a loss, one for each of some outputs, or the output that is the loss."""
        self.own_loss = loss if isinstance(loss, str) and loss in outputs else None
        self._losses = {} if self.own_loss else _losses_by_output(loss, outputs)
        self._metrics = self._chosen_metrics(metrics)
        self.targets = [_target(name) for name in self._losses]  # their names in a feed

    def check(self, batch: Batch) -> None:
        if not (self.own_loss or self._losses):
            raise InputError(f"There is no loss. Pass loss= with one of {', '.join(LOSSES)}, or an output's name.")
        if self._losses and batch.y is None:
            raise InputError("The loss needs targets. Pass them as y, or as the second part of each batch.")

    def feed(self, batch: Batch) -> dict[str, Data]:
        """The targets and the sample weights."""
        feed: dict[str, Data] = {}
        if batch.y is not None and self._losses:
            targets = named(batch.y, list(self._losses), "output")
            feed |= {_target(name): numbers(y, f"The targets of {name!r}") for name, y in targets.items()}
        if batch.sample_weight is not None:
            feed[_WEIGHT] = numbers(batch.sample_weight, "The sample weights").astype(FLOAT32, copy=False)
        return feed

    def measuring(self, model: onnx.ModelProto, updates: Mapping[str, str], rows: str, is_weighted: bool) -> Pass:
        """The pass that adds the loss and the metrics to a model. `rows` is an input with a row for each sample."""
        sums = {name: np.zeros((), FLOAT32) for name in (_COUNT, "\0loss", *(f"\0{x}" for x in self._metrics))}
        updates = {**{name: f"{name} next" for name in sums}, **updates}
        finish = partial(self._measure, rows, is_weighted)
        return Pass(model, _BATCH_LOSS, updates=updates, metric_state=sums, finish=finish)

    def results(self, metric_state: Values) -> dict[str, float]:
        count = max(float(np.sum(metric_state.get(_COUNT, 0))), 1)  # a resumed run may have other metrics than before
        return {name: float(np.sum(metric_state.get(f"\0{name}", np.nan))) / count for name in ("loss", *self._metrics)}

    def _measure(
        self, rows: str, is_weighted: bool, outputs: Mapping[str, Tensor], given: Callable[[str], Tensor]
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

        losses = [mean(outputs[self.own_loss])] if self.own_loss else []
        measures = {}
        for name, kind in self._losses.items():
            with coming_from(outputs[name].origin):
                losses.append(mean(LOSSES[kind](outputs[name], given(_target(name)))))
        for label, (name, kind) in self._metrics.items():
            measure = partial(accuracy, self._losses[name]) if kind == "accuracy" else LOSSES[kind]
            with coming_from(outputs[name].origin):
                measures[label] = measure(outputs[name], given(_target(name))).mean()
        loss = sum(losses[1:], losses[0])
        shape = given(rows).shape
        count = constant(shape[0] if shape else 1, FLOAT32)
        means = {"loss": loss, **measures}
        sums = {_COUNT: count} | {f"\0{name}": x.cast(FLOAT32) * count for name, x in means.items()}
        return {_BATCH_LOSS: loss} | {f"{name} next": given(name) + x for name, x in sums.items()}

    def _chosen_metrics(self, metrics: Sequence[str] | None) -> dict[str, tuple[str, str]]:
        """The output and the kind of each, by the name that it is reported under."""
        kinds = [metrics] if isinstance(metrics, str) else metrics
        if unknown := [kind for kind in kinds or () if kind != "accuracy" and kind not in LOSSES]:
            raise InputError(f"There is no metric {unknown[0]!r}. Choose from: accuracy, {', '.join(LOSSES)}.")
        if kinds and self.own_loss:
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


def named(values: Any, names: Sequence[str], kind: str) -> dict[str, Any]:
    if isinstance(values, Mapping):
        check_names(values, names, kind)
        return dict(values)
    parts = values if isinstance(values, list | tuple) and all(hasattr(x, "shape") for x in values) else [values]
    if len(parts) > len(names):
        raise InputError(f"{len(parts)} arrays were given for the {kind}s {listing(names) or '(none left)'}.")
    return dict(zip(names, parts, strict=False))


def numbers(value: Any, what: str) -> Data:
    array = plain(value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must be numbers, not {array.dtype}.")
    return array.astype(FLOAT32) if array.dtype == FLOAT64 or array.dtype.kind == "b" else array
