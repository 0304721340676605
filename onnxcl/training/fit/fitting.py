"""One run of `fit`: epochs of steps, which may be cut off anywhere and taken up again."""

import copy
import math
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, SupportsFloat

from onnxcl.errors import InputError, TrainingError
from onnxcl.storage.writing import check_destination
from onnxcl.training.batches import Batches, Stream, ran_dry
from onnxcl.training.checkpoint import ELSEWHERE, Checkpoint, difference, fixed_rate
from onnxcl.training.fit.callback_list import CallbackList
from onnxcl.training.fit.display import Display
from onnxcl.training.fit.evaluation import IN_FLIGHT, drain, evaluate
from onnxcl.training.fit.history import History
from onnxcl.training.fit.interrupts import Interrupts
from onnxcl.training.fit.priming import Primer
from onnxcl.training.source import Batch
from onnxcl.training.sync import ModelSync

_TAKE_OVER = "To begin a new run from its weights, call trainer.load_checkpoint first."


@dataclass(frozen=True)
class FitSettings:
    """What `fit` was asked to do."""

    data: Batches
    weigh: Callable[[Batch], Batch] | None
    shuffle: bool
    epochs: range
    steps: int | None  # in an epoch; None for one lap of the data
    validation: Batches | None
    validation_steps: int | None
    validates: Callable[[int], bool]  # whether to validate after an epoch
    checkpoint: Path | None
    checkpoint_seconds: float
    model_fingerprint: str  # empty without a checkpoint

    def first_batch(self) -> Batch:
        return self.data.first() if self.weigh is None else self.weigh(self.data.first())

    def identity(self) -> dict[str, Any]:
        """What must be the same for a stored position to mean anything."""
        values = {
            "the number of samples": self.data.samples,
            "the number of batches": self.data.length,
            "steps_per_epoch": self.steps,
            "shuffle": self.shuffle,
        }
        return {name: value for name, value in values.items() if value is not None}


@dataclass
class _Position:
    """Where a run has got to. Checkpoints store its fields by name."""

    first_step: int  # the steps already taken when the run began
    first_rate: float | None
    epoch: int
    step: int | None = None  # taken in this epoch; None until its callbacks have begun it
    lap: int = 0
    batch: int = 0  # taken in this lap
    seconds: float = 0.0  # spent on this epoch by earlier processes


class Run:
    def __init__(
        self, settings: FitSettings, sync: ModelSync, callbacks: CallbackList, display: Display, history: History
    ) -> None:
        self._settings, self._sync, self._callbacks = settings, sync, callbacks
        self._display, self._history = display, history
        self._position = _Position(sync.state.steps, fixed_rate(sync.state), settings.epochs.start)
        self._stream: Stream | None = None
        self._losses: deque[tuple[int, int, SupportsFloat]] = deque()  # not looked at yet; with epoch and step
        self._primer, self._interrupts = Primer(), Interrupts()
        self._data_fingerprint = None if settings.checkpoint is None else settings.data.fingerprint()
        self._between_steps = False  # so that the position describes the training state and the callbacks
        self._began = time.monotonic()  # when this process began its part of the epoch
        self._save_at = self._began + settings.checkpoint_seconds
        self._snapshot: Checkpoint  # the latest state that is known to be finite
        self._saved: Checkpoint | None = None
        self._model_fingerprints = [settings.model_fingerprint]
        # Of the epoch so far; None when out of date. Checkpoints store them, since a source may be unable to compute
        # them before it has seen a batch, and a resumed epoch may have no batch left.
        self._logs: dict[str, Any] | None = {}

    def run(self) -> None:
        if self._settings.validation is not None:
            self._sync.check_validation()
        stored = self._find_checkpoint()
        with self._interrupts.deferred():
            self._begin(stored)
            try:
                try:
                    while self._goes_on():
                        self._epoch()
                except TrainingError:
                    raise
                except BaseException:
                    self._keep_progress()
                    raise
                finally:
                    self._display.clear()
                    self._end_lap()
            except TrainingError as error:
                self._roll_back(error)
            self._sync.finish()
            self._callbacks.call("on_train_end", dict(self._history.logs[-1]) if self._history.logs else {})
            self._sync.write_back()
        self._interrupts.raise_if_pending()

    def _goes_on(self) -> bool:
        """An epoch that has begun is also ended, with its validation, even if a callback has stopped the steps."""
        at = self._position
        return at.epoch < self._settings.epochs.stop and (self._callbacks.stopper is None or at.step is not None)

    def _find_checkpoint(self) -> Checkpoint | None:
        if (path := self._settings.checkpoint) is None:
            return None
        check_destination(path, make_folder=True)
        if not path.exists():
            return None
        stored = Checkpoint.read(path, ELSEWHERE).fitted(self._sync.state, path, ELSEWHERE)
        if not stored.may_resume(self._sync.state, self._settings.model_fingerprint):
            raise InputError(
                f"The checkpoint '{path}' is of another model: its run began with other weights, layers or loss. "
                f"{ELSEWHERE} {_TAKE_OVER}"
            )
        self._model_fingerprints = sorted({*stored.models, self._settings.model_fingerprint})
        used_rates = [stored.learning_rate]
        if (run := stored.run) is not None:
            if found := difference(run["data"], self._settings.identity(), "unset"):
                raise InputError(f"The checkpoint '{path}' is of a run on other data: {found}. {ELSEWHERE}")
            if run["fingerprint"] != self._data_fingerprint:
                raise InputError(
                    f"The checkpoint '{path}' is of a run on data with other values. {ELSEWHERE} {_TAKE_OVER}"
                )
            used_rates.append(run["position"]["first_rate"])
        # A rate that is neither the run's first nor its latest is a wish to change it, as after a divergence.
        rate = self._position.first_rate
        if rate and not any(math.isclose(rate, used, rel_tol=1e-6) for used in used_rates if used):
            stored.learning_rate = rate
            if run is not None:
                run["position"]["first_rate"] = rate
        return stored

    def _begin(self, stored: Checkpoint | None) -> None:
        if stored is not None:
            self._sync.expect(stored.progress, self._settings.first_batch)
            self._restore(stored)
            self._position.first_step = stored.progress.steps
        self._callbacks.call("on_train_begin", {})
        if stored is not None and stored.run is not None:
            self._resume(stored, stored.run)
        self._take_snapshot()

    def _resume(self, stored: Checkpoint, run: dict[str, Any]) -> None:
        self._position = at = _Position(**run["position"])
        vars(self._history).update(run["history"])
        self._callbacks.replay_history(self._history)
        if at.step is not None:
            self._callbacks.call("on_epoch_begin", at.epoch, {})
        self._restore(stored)  # again, since what those callbacks did to the rate or the weights is in it already
        self._callbacks.restore(run["callbacks"])
        if run["tallies"] is not None:
            self._sync.state.set_metric_state("train", run["tallies"])
            self._sync.state.counted = "train"
            self._sync.write_metrics()
        self._logs = run["logs"]
        self._primer = Primer(run["shapes"])
        if run["stopper"] in self._callbacks.by_name:
            self._callbacks.stopper = run["stopper"]
        path = self._settings.checkpoint
        if not self._goes_on():
            self._display.note(f"The run in '{path}' has already ended, after {at.epoch} epochs.")
        else:
            self._display.note(f"Resuming '{path}' at epoch {at.epoch + 1}, step {at.step or 0}.")
            self._settings.data.skip(at.lap)

    def _restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.restore(self._sync.state)
        self._sync.is_ahead = True

    def _epoch(self) -> None:
        at, callbacks = self._position, self._callbacks
        self._began = time.monotonic()
        self._display.begin(at.epoch)
        if at.step is None:
            self._sync.reset_metrics("train")
            callbacks.call("on_epoch_begin", at.epoch, {})
            at.step, self._logs = 0, {}
        self._between_steps = True
        while at.step != self._settings.steps and callbacks.stopper is None:
            if (batch := self._next_batch()) is None:
                break
            self._step(batch, at.step)
            self._interrupts.raise_if_pending()
            if self._settings.checkpoint is not None and time.monotonic() >= self._save_at:
                self._take_snapshot()
                self._save()
        self._end_epoch()

    def _step(self, batch: Batch, step: int) -> None:
        at, callbacks = self._position, self._callbacks
        if self._settings.weigh is not None:
            batch = self._settings.weigh(batch)
        self._between_steps = False
        self._primer.before_step(self._sync.state, batch)
        callbacks.call("on_train_batch_begin", step, {})
        try:
            loss = self._sync.state.train(batch)
        except InputError:  # the batch was refused, so nothing has changed; or an earlier step has failed
            self._between_steps = True
            raise
        self._sync.is_ahead = True
        self._losses.append((at.epoch, step, loss))
        at.step, at.batch = step + 1, at.batch + 1
        self._logs = None
        if callbacks.wants("on_train_batch_end"):
            self._check_losses()
            self._between_steps = True
            callbacks.call("on_train_batch_end", step, self._sync.batch_logs("train"))
        self._between_steps = True
        self._check_losses(IN_FLIGHT)

    def _end_epoch(self) -> None:
        at, settings, callbacks = self._position, self._settings, self._callbacks
        self._take_snapshot()  # before a callback can store weights that are not finite
        self._between_steps = False
        logs = dict(self._logs or {})
        if settings.validation is not None and settings.validates(at.epoch):
            measured = evaluate(
                self._sync, settings.validation, settings.validation_steps, callbacks, self._interrupts.raise_if_pending
            )
            logs |= {f"val_{name}": value for name, value in measured.items()}
        seconds = at.seconds + time.monotonic() - self._began
        self._display.end(at.step or 0, seconds, logs)
        callbacks.call("on_epoch_end", at.epoch, logs)
        self._history.epoch.append(at.epoch)
        self._history.logs.append(logs)
        self._history.seconds.append(seconds)
        if settings.steps is None:
            self._end_lap()
            at.lap, at.batch = at.lap + 1, 0
        at.epoch, at.step, at.seconds = at.epoch + 1, None, 0.0
        if settings.checkpoint is not None:
            self._take_snapshot()
            self._save()
        self._interrupts.raise_if_pending()

    def _next_batch(self) -> Batch | None:
        """None at the end of an epoch that is one lap. Epochs of so many steps run on into the next lap."""
        at, data = self._position, self._settings.data
        while True:
            if self._stream is None:
                # The order depends on the step at which the lap began, so two short runs equal a long one.
                order = (self._sync.state.seed % 2**64, at.first_step + at.lap * (data.length or 0))
                self._stream = data.lap(at.batch, order if self._settings.shuffle else None)
            if (batch := next(self._stream, None)) is not None:
                return batch
            if not at.batch:
                raise ran_dry()
            self._end_lap()
            if self._settings.steps is None:
                return None
            at.lap, at.batch = at.lap + 1, 0

    def _end_lap(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _check_losses(self, leave: int = 0) -> None:
        """Wait for the loss of every step but the last `leave`."""
        while len(self._losses) > leave:
            epoch, step, loss = self._losses.popleft()
            try:
                value = float(loss)
            except InputError as error:
                raise _BadBatch(f"Step {step + 1} of epoch {epoch + 1} failed. {error}") from error
            if not math.isfinite(value):
                raise TrainingError(
                    f"Training diverged: the loss is {value} at step {step + 1} of epoch {epoch + 1}. "
                    + self._sync.state.divergence_advice
                )
            self._display.advance(step + 1, value)

    def _take_snapshot(self) -> None:
        """Copy the state to the host, as the one to fall back on. Raises TrainingError if it is not finite."""
        self._check_losses()
        at, state = self._position, self._sync.state
        if self._logs is None:
            self._logs = state.metrics("train")
        run = None
        if self._settings.checkpoint is not None:
            spent = 0.0 if at.step is None else at.seconds + time.monotonic() - self._began
            history = self._history
            run = {
                "data": self._settings.identity(),
                "fingerprint": self._data_fingerprint,
                "position": asdict(replace(at, seconds=spent)),
                "tallies": self._sync.metric_state(),
                "logs": self._logs,
                "shapes": list(self._primer.shapes),
                "history": {"epoch": [*history.epoch], "logs": [*history.logs], "seconds": [*history.seconds]},
                "callbacks": copy.deepcopy(self._callbacks.checkpointed()),
                "stopper": self._callbacks.stopper,
            }
        self._snapshot = Checkpoint.of(state, self._model_fingerprints, run)

    def _save(self) -> None:
        if self._settings.checkpoint is not None and self._snapshot is not self._saved:
            self._saved = self._snapshot
            self._snapshot.write(self._settings.checkpoint)
            self._save_at = time.monotonic() + self._settings.checkpoint_seconds

    def _keep_progress(self) -> None:
        """Keep what has been learnt, when Ctrl-C or a failure ends the run."""
        if self._between_steps:
            self._take_snapshot()
        self._check_losses()
        if self._snapshot.progress.steps > self._position.first_step:
            self._save()
        self._sync.write_back()

    def _roll_back(self, error: TrainingError) -> None:
        drain(self._sync.state)
        self._restore(self._snapshot)
        self._sync.write_back()
        message = f"{error} The weights are back as they were after {self._snapshot.progress.steps} steps."
        if self._snapshot.progress.steps > self._position.first_step:
            self._save()
        if isinstance(error, _BadBatch):
            raise InputError(message) from None
        if not self._callbacks.ends_quietly:
            raise TrainingError(message) from None
        warnings.warn(message, stacklevel=4)


class _BadBatch(TrainingError):
    """A step has moved the weights by a batch that turned out to be bad."""
