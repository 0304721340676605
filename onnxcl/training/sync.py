"""Keeping a learner and the Keras model that it came from in agreement, whichever of them changes."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from onnxcl.errors import TrainingError, UnsupportedError
from onnxcl.graph.dtypes import Data
from onnxcl.training.checkpoint import check_finite, fixed_rate
from onnxcl.training.fingerprints import with_changes
from onnxcl.training.source import Mode, Progress
from onnxcl.training.state import TrainingState

if TYPE_CHECKING:
    from onnxcl.training.keras.source import KerasSource


class ModelSync:
    """Holds the learner of a model that nobody else can change."""

    def __init__(self, training_state: TrainingState) -> None:
        self.training_state = training_state
        self.is_ahead = False  # whether the device holds something that the model lacks
        self.fingerprint = ""  # of what the user gave, which steps do not change

    def current(self, quickly: bool = False) -> TrainingState:
        """The learner, with the user's changes to the model. `quickly` trusts that no weight changed unannounced."""
        return self.training_state

    def write_back(self) -> None:
        self.is_ahead = False

    def reset_metrics(self, mode: Mode) -> None:
        self.training_state.reset_metrics(mode)

    def write_metrics(self) -> None:
        """Bring the model's own metrics up to date."""

    def tallies(self) -> dict[str, Data]:
        """Those from which training would go on."""
        return self.training_state.tallies("train")

    def batch_logs(self, mode: Mode) -> dict[str, float]:
        return self.training_state.metrics(mode)

    def check_validation(self) -> None:
        """Raises UnsupportedError if the model would validate in a way of its own."""


class KerasSync(ModelSync):
    """Pending steps are written back just before anything is assigned to a variable of the model.

    So the model is either up to date, and whatever then differs in it is the user's doing, or it is untouched.
    """

    def __init__(self, make: Callable[[TrainingState | None], TrainingState], shares_optimizer: bool) -> None:
        super().__init__(make(None))
        self._make, self._shares_optimizer = make, shares_optimizer
        self._model = self.training_state.source.keras_model
        self._optimizer: Any = None
        self._rate: float | None = None  # as the model last had it; None if it has none of its own to follow
        self._counting: Mode  # whose tallies the model's metrics stand for
        self._seen_metrics: dict[str, Data]
        self._start()

    def current(self, quickly: bool = False) -> TrainingState:
        if self.training_state.source.is_stale():
            self.write_back()
            earlier, self.training_state = self.training_state, self._make(self.training_state)
            rate, self.training_state.workers = fixed_rate(earlier), earlier.workers
            if rate is not None and not self._shares_optimizer:
                self.training_state.learning_rate = rate
            self._start()
        self._take_rate()
        if not (quickly and self.is_ahead):
            self._take_weights()
            self._take_metrics()
        return self.training_state

    def write_back(self) -> None:
        self._take_rate()
        self._take_weights()
        if self.is_ahead:
            check_finite(progress := self.training_state.progress(), self.training_state)
            self.is_ahead = False  # first, since writing sets off the alarms
            try:
                self.training_state.source.write_back(progress)
            except BaseException:
                self.is_ahead = True
                raise
            finally:
                self._remember(self._read())
        if self._rate is not None and np.float32(self.training_state.learning_rate) != np.float32(self._rate):
            self._optimizer.learning_rate = self.training_state.learning_rate
            self._rate = self._model_rate()
        self.write_metrics()

    def reset_metrics(self, mode: Mode) -> None:
        """Keras does it, since a model or a metric may keep something, or reset more than its metrics."""
        is_custom = self._source.overrides("reset_metrics")
        if is_custom:
            self.write_back()
        self.write_metrics()
        self._model.reset_metrics()
        if is_custom:
            self.current()
        self._counting, self._seen_metrics = mode, self._source.metrics.read()
        self.training_state.set_tallies(mode, self._seen_metrics)

    def write_metrics(self) -> None:
        self._take_metrics()
        if (mode := self.training_state.counted) is not None:
            self._source.metrics.write(self.training_state.tallies(mode))
            self._counting, self._seen_metrics, self.training_state.counted = mode, self._source.metrics.read(), None

    def tallies(self) -> dict[str, Data]:
        """A metric that is never reset has counted the validation too."""
        self.write_metrics()
        return self.training_state.tallies("train") | self._source.metrics.read()

    def batch_logs(self, mode: Mode) -> dict[str, float]:
        return self._source.metrics.results(self.training_state.tallies(mode), of_batch=True)

    def check_validation(self) -> None:
        if self._source.overrides("evaluate"):
            raise UnsupportedError(
                "The model overrides evaluate, through which Keras would validate, and onnxcl cannot honour that. "
                "Fit without validation data, and call model.evaluate from a Keras callback."
            )

    def yield_to_user(self) -> None:
        """Weights that have diverged must not stand in the way of good ones: they are given up."""
        try:
            self.write_back()
        except TrainingError:
            self.training_state.restore(self._seen)
            self.is_ahead = False

    @property
    def _source(self) -> KerasSource:
        return cast("KerasSource", self.training_state.source)

    def _start(self) -> None:
        self._counting, self._seen_metrics = "train", {}
        self._optimizer = getattr(self._model, "optimizer", None) if self._shares_optimizer else None
        self._rate = None if self._optimizer is None or fixed_rate(self.training_state) is None else self._model_rate()
        self._remember(self._read())

    def _read(self) -> Progress:
        """Reading also takes the optimizer's settings from the model, whose rate may be behind ours."""
        ours, progress = fixed_rate(self.training_state), self.training_state.source.read()
        if fixed_rate(self.training_state) is None:
            self._rate = None
        elif ours is not None:
            self.training_state.learning_rate = ours
        return progress

    def _model_rate(self) -> float:
        return float(self._optimizer.learning_rate.numpy())

    def _take_rate(self) -> None:
        if self._rate is not None and (rate := self._model_rate()) != self._rate:
            self._rate = self.training_state.learning_rate = rate

    def _take_weights(self) -> None:
        now, seen = self._read(), self._seen
        if now.steps == seen.steps and _equal(now.variables, seen.variables) and _equal(now.slots, seen.slots):
            return
        if self.is_ahead:
            warnings.warn(
                "The Keras model was trained by other means while the Trainer held steps that it had not written "
                "back, so those steps are dropped. Call trainer.write_back() first.",
                stacklevel=4,
            )
        self.fingerprint = with_changes(self.fingerprint, seen.variables, now.variables)
        if not self._shares_optimizer:
            held = self.training_state.progress()
            self.training_state.restore(Progress(now.variables, held.slots, held.steps))
        else:
            self.training_state.restore(now)
        self.is_ahead = False
        self._remember(now)

    def _take_metrics(self) -> None:
        """A callback may have reset some, say."""
        now, seen = self._source.metrics.read(), self._seen_metrics
        if changed := {name: x for name, x in now.items() if name in seen and x.tobytes() != seen[name].tobytes()}:
            self.training_state.set_tallies(self._counting, self.training_state.tallies(self._counting) | changed)
            seen.update(changed)

    def _remember(self, progress: Progress) -> None:
        self._seen = progress
        # The rate is left out, and asked for at each step, since some loops set it at each step.
        rate = None if self._rate is None else self._optimizer.learning_rate
        for variable in (*self._model.weights, *getattr(self._optimizer, "variables", ())):
            if variable is not rate:
                _Alarm.on(variable).syncs.add(self)


class _Alarm:
    """Stands in for the method through which Keras makes every assignment to a variable."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self.syncs: weakref.WeakSet[KerasSync] = weakref.WeakSet()

    @classmethod
    def on(cls, variable: Any) -> _Alarm:
        if not isinstance(alarm := variable._direct_assign, cls):
            alarm = variable._direct_assign = cls(variable)
        return alarm

    def __call__(self, value: Any) -> Any:
        import tensorflow as tf

        if tf.executing_eagerly():  # while tracing, nothing is assigned yet
            for sync in list(self.syncs):
                if sync.is_ahead:
                    sync.yield_to_user()
        return type(self._variable)._direct_assign(self._variable, value)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return _Alarm, (self._variable,)


def _equal(first: Mapping[Any, Data], second: Mapping[Any, Data]) -> bool:
    return first.keys() == second.keys() and all(
        np.array_equal(x, second[name]) or x.tobytes() == second[name].tobytes() for name, x in first.items()
    )
