"""Keeping a training state and the Keras model that it came from in agreement, whichever of them changes."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import numpy as np
import tensorflow as tf

from onnxcl.errors import TrainingError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.training.checkpoint import check_finite, fixed_rate
from onnxcl.training.fingerprints import with_changes
from onnxcl.training.keras.metrics import overrides
from onnxcl.training.keras.source import LOOSE, KerasSource
from onnxcl.training.source import Batch, Mode, Progress
from onnxcl.training.state import TrainingState
from onnxcl.training.sync import ModelSync


class KerasSync(ModelSync):
    """Pending steps are written back just before anything is assigned to a variable of the model.

    So the model is either up to date, and whatever then differs in it is the user's doing, or it is untouched.
    """

    def __init__(self, make_state: Callable[[TrainingState | None], TrainingState], shares_optimizer: bool) -> None:
        super().__init__(make_state(None))
        self._make_state, self._shares_optimizer = make_state, shares_optimizer
        self._model = self.state.source.keras_model
        self._optimizer: Any = None
        self._rate: float | None = None  # as the model last had it; None if it has none of its own to follow
        self._metrics_mode: Mode  # the mode whose metric state the model's metrics hold
        self._seen_metrics: dict[str, Data]
        self._start()

    def current(self, quickly: bool = False) -> TrainingState:
        if self._source.is_stale():
            self._restart()
        self._take_rate()
        if not (quickly and self.is_ahead):
            self._take_weights()
            self._take_metrics()
        return self.state

    def may_grow(self, mode: Mode) -> bool:
        return self._source.may_grow(mode)

    def ready_for(self, mode: Mode, batch: Batch) -> TrainingState:
        if self.may_grow(mode) and self._source.grow(mode, batch):
            self._restart()
        return self.state

    def expect(self, progress: Progress, first: Callable[[], Batch]) -> None:
        if any(slot.startswith(LOOSE) for slot, _ in progress.slots):
            self._source.pass_for("train", first())

    def finish(self) -> None:
        self.write_back()
        self._source.finish()
        self._take_weights()

    def write_back(self) -> None:
        self._take_rate()
        self._take_weights()
        if self.is_ahead:
            progress = self.state.progress()
            check_finite(progress, self.state)
            self.is_ahead = False  # first, since writing calls the assignment hooks
            try:
                self._source.write_back(progress)
            except BaseException:
                self.is_ahead = True
                raise
            finally:
                self._remember(self._read())
        if self._rate is not None and np.float32(self.state.learning_rate) != np.float32(self._rate):
            self._optimizer.learning_rate = self.state.learning_rate
            self._rate = self._model_rate()
        self.write_metrics()

    def reset_metrics(self, mode: Mode) -> None:
        """Left to Keras, since an overridden reset may keep some state, or change more than the metrics."""
        is_custom = overrides(self._model, "reset_metrics")
        if is_custom:
            self.write_back()
        self.write_metrics()
        self._model.reset_metrics()
        if is_custom:
            self.current()
        self._metrics_mode, self._seen_metrics = mode, self._source.metrics.read()
        self.state.set_metric_state(mode, self._seen_metrics)

    def write_metrics(self) -> None:
        self._take_metrics()
        if (mode := self.state.counted) is not None:
            self._source.metrics.write(self.state.metric_state(mode))
            self._metrics_mode, self._seen_metrics = mode, self._source.metrics.read()
            self.state.counted = None

    def metric_state(self) -> dict[str, Data]:
        """A metric that is never reset has counted the validation too."""
        self.write_metrics()
        return self.state.metric_state("train") | self._source.metrics.read()

    def batch_logs(self, mode: Mode) -> dict[str, float]:
        return self._source.metrics.results(self.state.metric_state(mode), of_batch=True)

    def check_validation(self) -> None:
        if overrides(self._model, "evaluate"):
            raise UnsupportedError(
                "The model overrides evaluate, through which Keras would validate, and onnxcl cannot honour that. "
                "Fit without validation data, and call model.evaluate from a Keras callback."
            )

    def before_assignment(self) -> None:
        """Write pending steps back. If they have diverged, drop them, so that the user can assign good weights."""
        try:
            self.write_back()
        except TrainingError:
            self.state.restore(self._seen)
            self.is_ahead = False

    @property
    def _source(self) -> KerasSource:
        return cast(KerasSource, self.state.source)

    def _restart(self) -> None:
        self.write_back()
        earlier = self.state
        self.state = self._make_state(earlier)
        self.state.workers = earlier.workers
        rate = fixed_rate(earlier)
        if rate is not None and not self._shares_optimizer:
            self.state.learning_rate = rate
        self._start()

    def _start(self) -> None:
        self._metrics_mode, self._seen_metrics = "train", {}
        self._optimizer = getattr(self._model, "optimizer", None) if self._shares_optimizer else None
        self._rate = None if self._optimizer is None or fixed_rate(self.state) is None else self._model_rate()
        self._remember(self._read())

    def _read(self) -> Progress:
        """The model's values. Reading them also takes over its optimizer's settings, so our rate is put back."""
        ours, progress = fixed_rate(self.state), self.state.source.read()
        if fixed_rate(self.state) is None:
            self._rate = None
        elif ours is not None:
            self.state.learning_rate = ours
        return progress

    def _model_rate(self) -> float:
        return float(self._optimizer.learning_rate.numpy())

    def _take_rate(self) -> None:
        if self._rate is not None and (rate := self._model_rate()) != self._rate:
            self._rate = self.state.learning_rate = rate

    def _take_weights(self) -> None:
        now, seen = self._read(), self._seen
        if now.steps == seen.steps and _equal(seen.variables, now.variables) and _equal(seen.slots, now.slots):
            if len(now.slots) > len(seen.slots):  # a trace has made or found them
                self._remember(now)
            return
        if self.is_ahead:
            warnings.warn(
                "The Keras model was trained by other means while the Trainer held steps that it had not written "
                "back, so those steps are dropped. Call trainer.write_back() first.",
                stacklevel=4,
            )
        self.fingerprint = with_changes(self.fingerprint, seen.variables, now.variables)
        self.state.restore(now)
        self.is_ahead = False
        self._remember(now)

    def _take_metrics(self) -> None:
        """Take over changes to the model's metrics, as when a callback has reset one."""
        now, seen = self._source.metrics.read(), self._seen_metrics
        if changed := {name: x for name, x in now.items() if name in seen and x.tobytes() != seen[name].tobytes()}:
            self.state.set_metric_state(self._metrics_mode, self.state.metric_state(self._metrics_mode) | changed)
            seen.update(changed)

    def _remember(self, progress: Progress) -> None:
        self._seen = progress
        for variable in self._source.held:  # not the rate, which is asked for at each step, since some loops set it so
            _AssignHook.on(variable).syncs.add(self)


class _AssignHook:
    """Replaces a TensorFlow variable's `assign`. A Keras variable's is also called in a StatelessScope."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self.syncs: weakref.WeakSet[KerasSync] = weakref.WeakSet()

    @classmethod
    def on(cls, variable: Any) -> Self:
        if not isinstance(variable.assign, cls):
            variable.assign = cls(variable)
        return cast(Self, variable.assign)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if tf.executing_eagerly():  # while tracing, nothing is assigned yet
            for sync in list(self.syncs):
                if sync.is_ahead:
                    sync.before_assignment()
        return type(self._variable).assign(self._variable, *arguments, **keywords)


def _equal(earlier: Mapping[Any, Data], now: Mapping[Any, Data]) -> bool:
    return all(
        name in now and (np.array_equal(x, now[name]) or x.tobytes() == now[name].tobytes())
        for name, x in earlier.items()
    )
