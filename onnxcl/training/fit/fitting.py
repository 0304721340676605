"""One run of `fit`: epochs of steps, which may be cut off anywhere and taken up again."""

from __future__ import annotations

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
from onnxcl.training.fit.display import Display
from onnxcl.training.fit.evaluation import IN_FLIGHT, drain, evaluate
from onnxcl.training.fit.history import History
from onnxcl.training.fit.hooks import Hooks
from onnxcl.training.fit.interrupts import Interrupts
from onnxcl.training.fit.priming import Primer
from onnxcl.training.source import Batch
from onnxcl.training.sync import ModelSync

_TAKE_OVER = "To begin a new run from its weights, call trainer.load_checkpoint first."


@dataclass(frozen=True)
class Course:
    """What `fit` was asked to do."""

    data: Batches
    weigh: Callable[[Batch], Batch] | None
    shuffle: bool
    epochs: range
    steps: int | None  # in an epoch; else a lap of the data
    validation: Batches | None
    validation_steps: int | None
    validates: Callable[[int], bool]  # whether an epoch does
    checkpoint: Path | None
    checkpoint_seconds: float
    model: str  # its fingerprint, if there is a checkpoint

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
    first_step: int  # the learner's, when the run began
    first_rate: float | None
    epoch: int
    step: int | None = None  # taken in this epoch; None until its callbacks have begun it
    lap: int = 0
    batch: int = 0  # taken in this lap
    seconds: float = 0.0  # spent on this epoch by earlier processes


class Run:
    def __init__(self, course: Course, sync: ModelSync, hooks: Hooks, display: Display, history: History) -> None:
        self._course, self._sync, self._hooks, self._display, self._history = course, sync, hooks, display, history
        self._at = _Position(sync.training_state.steps, fixed_rate(sync.training_state), course.epochs.start)
        self._stream: Stream | None = None
        self._losses: deque[tuple[int, int, SupportsFloat]] = deque()  # not looked at yet; with epoch and step
        self._primer, self._interrupts = Primer(), Interrupts()
        self._fingerprint = None if course.checkpoint is None else course.data.fingerprint()
        self._between_steps = False  # so that the position describes the learner and the callbacks
        self._began = time.monotonic()  # this process's share of the epoch
        self._save_at = self._began + course.checkpoint_seconds
        self._good: Checkpoint  # the latest state that is known to be finite
        self._saved: Checkpoint | None = None
        self._models = [course.model]
        # Of the epoch so far. A source may need a batch before it can read tallies, and a resumed epoch may have none.
        self._logs: dict[str, Any] | None = {}

    def run(self) -> None:
        if self._course.validation is not None:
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
                    self._rescue()
                    raise
                finally:
                    self._display.clear()
                    self._end_lap()
            except TrainingError as error:
                self._roll_back(error)
            self._hooks.call("on_train_end", dict(self._history.logs[-1]) if self._history.logs else {})
            self._sync.write_back()
        self._interrupts.heed()

    def _goes_on(self) -> bool:
        """An epoch that has begun is also ended, with its validation, even if a callback has stopped the steps."""
        return self._at.epoch < self._course.epochs.stop and (self._hooks.stopper is None or self._at.step is not None)

    def _find_checkpoint(self) -> Checkpoint | None:
        if (path := self._course.checkpoint) is None:
            return None
        check_destination(path, make_folder=True)
        if not path.exists():
            return None
        stored = Checkpoint.read(path, ELSEWHERE).fitted(self._sync.training_state, path, ELSEWHERE)
        if not stored.may_resume(self._sync.training_state, self._course.model):
            raise InputError(
                f"The checkpoint '{path}' is of another model: its run began with other weights, layers or loss. "
                f"{ELSEWHERE} {_TAKE_OVER}"
            )
        self._models = sorted({*stored.models, self._course.model})
        if stored.run is not None and (found := difference(stored.run["data"], self._course.identity(), "unset")):
            raise InputError(f"The checkpoint '{path}' is of a run on other data: {found}. {ELSEWHERE}")
        if stored.run is not None and stored.run["fingerprint"] != self._fingerprint:
            raise InputError(f"The checkpoint '{path}' is of a run on data with other values. {ELSEWHERE} {_TAKE_OVER}")
        # A rate that is neither the run's first nor its latest is a wish to change it, as after a divergence.
        known = [stored.learning_rate, stored.run and stored.run["position"]["first_rate"]]
        if (rate := self._at.first_rate) and not any(math.isclose(rate, k or 0, rel_tol=1e-6) for k in known):
            stored.learning_rate = rate
            if stored.run is not None:
                stored.run["position"]["first_rate"] = rate
        return stored

    def _begin(self, stored: Checkpoint | None) -> None:
        if stored is not None:
            self._restore(stored)
            self._at.first_step = stored.progress.steps
        self._hooks.call("on_train_begin", {})
        if stored is not None and stored.run is not None:
            self._resume(stored, stored.run)
        self._mark()

    def _resume(self, stored: Checkpoint, run: dict[str, Any]) -> None:
        self._at = at = _Position(**run["position"])
        vars(self._history).update(run["history"])
        self._hooks.retell(self._history)
        if at.step is not None:
            self._hooks.call("on_epoch_begin", at.epoch, {})
        self._restore(stored)  # again, since what those callbacks did to the rate or the weights is in it already
        self._hooks.restore(run["callbacks"])
        if run["tallies"] is not None:
            self._sync.training_state.set_tallies("train", run["tallies"])
            self._sync.training_state.counted = "train"
            self._sync.write_metrics()
        self._logs = run["logs"]
        self._primer = Primer(run["shapes"])
        if run["stopper"] in self._hooks.by_name:
            self._hooks.stopper = run["stopper"]
        if not self._goes_on():
            self._display.note(f"The run in '{self._course.checkpoint}' has already ended, after {at.epoch} epochs.")
        else:
            self._display.note(f"Resuming '{self._course.checkpoint}' at epoch {at.epoch + 1}, step {at.step or 0}.")
            self._course.data.skip(at.lap)

    def _restore(self, state: Checkpoint) -> None:
        state.restore(self._sync.training_state)
        self._sync.is_ahead = True

    def _epoch(self) -> None:
        at, hooks, self._began = self._at, self._hooks, time.monotonic()
        self._display.begin(at.epoch)
        if at.step is None:
            self._sync.reset_metrics("train")
            hooks.call("on_epoch_begin", at.epoch, {})
            at.step, self._logs = 0, {}
        self._between_steps = True
        while at.step != self._course.steps and hooks.stopper is None and (batch := self._next_batch()) is not None:
            self._step(batch, at.step)
            self._interrupts.heed()
            if self._course.checkpoint is not None and time.monotonic() >= self._save_at:
                self._mark()
                self._save()
        self._end_epoch()

    def _step(self, batch: Batch, step: int) -> None:
        at, hooks = self._at, self._hooks
        if self._course.weigh is not None:
            batch = self._course.weigh(batch)
        self._between_steps = False
        self._primer.before_step(self._sync.training_state, batch)
        hooks.call("on_train_batch_begin", step, {})
        try:
            loss = self._sync.training_state.train(batch)
        except InputError:  # the batch was refused, so nothing has changed; or an earlier step has failed
            self._between_steps = True
            raise
        self._sync.is_ahead = True
        self._losses.append((at.epoch, step, loss))
        at.step, at.batch, self._logs = step + 1, at.batch + 1, None
        if hooks.wants("on_train_batch_end"):
            self._check_losses()
            self._between_steps = True
            hooks.call("on_train_batch_end", step, self._sync.batch_logs("train"))
        self._between_steps = True
        self._check_losses(IN_FLIGHT)

    def _end_epoch(self) -> None:
        at, course, hooks = self._at, self._course, self._hooks
        self._mark()  # before a callback can store weights that are not finite
        self._between_steps = False
        logs = dict(self._logs or {})
        if course.validation is not None and course.validates(at.epoch):
            measured = evaluate(self._sync, course.validation, course.validation_steps, hooks, self._interrupts.heed)
            logs |= {f"val_{name}": value for name, value in measured.items()}
        seconds = at.seconds + time.monotonic() - self._began
        self._display.end(at.step or 0, seconds, logs)
        hooks.call("on_epoch_end", at.epoch, logs)
        self._history.epoch.append(at.epoch)
        self._history.logs.append(logs)
        self._history.seconds.append(seconds)
        if course.steps is None:
            self._end_lap()
            at.lap, at.batch = at.lap + 1, 0
        at.epoch, at.step, at.seconds = at.epoch + 1, None, 0.0
        if course.checkpoint is not None:
            self._mark()
            self._save()
        self._interrupts.heed()

    def _next_batch(self) -> Batch | None:
        """None at the end of an epoch that is one lap. Epochs of so many steps run on into the next lap."""
        at, data = self._at, self._course.data
        while True:
            if self._stream is None:
                # The order depends on the step at which the lap began, so two short runs equal a long one.
                order = (self._sync.training_state.seed % 2**64, at.first_step + at.lap * (data.length or 0))
                self._stream = data.lap(at.batch, order if self._course.shuffle else None)
            if (batch := next(self._stream, None)) is not None:
                return batch
            if not at.batch:
                raise ran_dry()
            self._end_lap()
            if self._course.steps is None:
                return None
            at.lap, at.batch = at.lap + 1, 0

    def _end_lap(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _check_losses(self, leave: int = 0) -> None:
        while len(self._losses) > leave:
            epoch, step, loss = self._losses.popleft()
            try:
                value = float(loss)
            except InputError as error:
                raise _Spoilt(f"Step {step + 1} of epoch {epoch + 1} failed. {error}") from error
            if not math.isfinite(value):
                raise TrainingError(
                    f"Training diverged: the loss is {value} at step {step + 1} of epoch {epoch + 1}. "
                    "Lower the learning rate, clip the gradients, or look for NaN in the data."
                )
            self._display.advance(step + 1, value)

    def _mark(self) -> None:
        """Copy the state to the host, as the one to fall back on. Raises TrainingError if it is not finite."""
        self._check_losses()
        at, training_state, run = self._at, self._sync.training_state, None
        if self._logs is None:
            self._logs = training_state.metrics("train")
        if self._course.checkpoint is not None:
            spent = 0.0 if at.step is None else at.seconds + time.monotonic() - self._began
            history = self._history
            run = {
                "data": self._course.identity(),
                "fingerprint": self._fingerprint,
                "position": asdict(replace(at, seconds=spent)),
                "tallies": self._sync.tallies(),
                "logs": self._logs,
                "shapes": list(self._primer.shapes),
                "history": {"epoch": [*history.epoch], "logs": [*history.logs], "seconds": [*history.seconds]},
                "callbacks": copy.deepcopy(self._hooks.state()),
                "stopper": self._hooks.stopper,
            }
        self._good = Checkpoint.of(training_state, self._models, run)

    def _save(self) -> None:
        if self._course.checkpoint is not None and self._good is not self._saved:
            self._saved = self._good
            self._good.write(self._course.checkpoint)
            self._save_at = time.monotonic() + self._course.checkpoint_seconds

    def _rescue(self) -> None:
        """Keep what has been learnt, when Ctrl-C or a failure ends the run."""
        if self._between_steps:
            self._mark()
        self._check_losses()
        if self._good.progress.steps > self._at.first_step:
            self._save()
        self._sync.write_back()

    def _roll_back(self, error: TrainingError) -> None:
        drain(self._sync.training_state)
        self._restore(self._good)
        self._sync.write_back()
        message = f"{error} The weights are back as they were after {self._good.progress.steps} steps."
        if self._good.progress.steps > self._at.first_step:
            self._save()
        if isinstance(error, _Spoilt):
            raise InputError(message) from None
        if not self._hooks.ends_quietly:
            raise TrainingError(message) from None
        warnings.warn(message, stacklevel=4)


class _Spoilt(TrainingError):
    """A step has moved the weights by a batch that turned out to be bad."""
