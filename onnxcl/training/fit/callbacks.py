"""What `fit` calls as it goes. The arguments and the rules are those of Keras's callbacks of the same names."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from onnxcl.errors import InputError, listing
from onnxcl.graph.dtypes import Data
from onnxcl.storage.writing import check_destination
from onnxcl.training.batches import check_count
from onnxcl.training.fit.display import say

Logs: TypeAlias = dict[str, Any]

_RISING = re.compile(r"(^|_)(acc|accuracy|auc|precision|recall|score|iou|io_u|similarity)(_|$)", re.IGNORECASE)
_FALLING = re.compile(r"(^|_)(loss|error|crossentropy|entropy|mse|mae|mape|msle|rmse|hinge)(_|$)", re.IGNORECASE)


class Callback:
    """Override what you need. `on_train_batch_end` makes the host wait for each step, to give it the logs."""

    trainer: Any  # the Trainer, whose module imports this one
    params: dict[str, Any]
    checkpointed: Sequence[str] = ()  # the attributes that a resumed run gets back

    def on_train_begin(self, logs: Logs) -> None: ...

    def on_train_end(self, logs: Logs) -> None: ...

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None: ...

    def on_epoch_end(self, epoch: int, logs: Logs) -> None: ...

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None: ...

    def on_train_batch_end(self, batch: int, logs: Logs) -> None: ...

    def on_test_begin(self, logs: Logs) -> None: ...

    def on_test_end(self, logs: Logs) -> None: ...

    def on_test_batch_begin(self, batch: int, logs: Logs) -> None: ...

    def on_test_batch_end(self, batch: int, logs: Logs) -> None: ...


class _Monitor(Callback):
    def __init__(self, monitor: str, mode: str, min_delta: float, verbose: int) -> None:
        if mode == "auto" and _FALLING.search(monitor):
            mode = "min"
        elif mode == "auto" and _RISING.search(monitor):
            mode = "max"
        if mode not in ("min", "max"):
            raise InputError(f'{type(self).__name__} needs mode="min" or mode="max" for {monitor!r}, not {mode!r}.')
        self.monitor, self.mode, self.min_delta, self.verbose = monitor, mode, abs(min_delta), verbose
        self.best: float | None = None

    def _check_measured(self) -> None:
        if self.monitor.startswith("val_") and not self.params["validates"]:
            raise InputError(
                f"{type(self).__name__} watches {self.monitor!r}, but there is no validation data. "
                f"Give some, or watch {self.monitor.removeprefix('val_')!r}."
            )

    def _current(self, logs: Logs) -> float | None:
        """None in an epoch without validation."""
        if self.monitor in logs:
            return float(logs[self.monitor])
        if self.monitor.startswith("val_") and "val_loss" not in logs:
            return None
        raise InputError(f"{type(self).__name__} watches {self.monitor!r}. Choose among {listing(logs)}.")

    def _beats(self, value: float, other: float | None) -> bool:
        if other is None or math.isnan(other):  # any number beats NaN
            return True
        return value + self.min_delta < other if self.mode == "min" else value - self.min_delta > other

    def _say(self, text: str) -> None:
        if self.verbose:
            say(text)


class EarlyStopping(_Monitor):
    checkpointed = ("best", "best_epoch", "best_weights", "stopped_epoch", "wait")

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta, verbose)
        check_count("patience", patience, 0)
        self.patience, self.baseline = patience, baseline
        self.restore_best_weights, self.start_from_epoch = restore_best_weights, start_from_epoch
        self.best_weights: dict[str, Data] | None = None
        self.wait = self.stopped_epoch = self.best_epoch = 0

    def on_train_begin(self, logs: Logs) -> None:
        self._check_measured()
        self.best = self.best_weights = None
        self.wait = self.stopped_epoch = self.best_epoch = 0

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if (current := self._current(logs)) is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._beats(current, self.best):
            self.best, self.best_epoch = current, epoch
            self.best_weights = self.trainer.weights() if self.restore_best_weights else None
            if self._beats(current, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience:
            self.stopped_epoch, self.trainer.stop_training = epoch, True

    def on_train_end(self, logs: Logs) -> None:
        if self.stopped_epoch:
            self._say(f"Stopped after epoch {self.stopped_epoch + 1}, as {self.monitor} no longer improves.")
        if self.restore_best_weights and self.best_weights is not None:
            self._say(f"Keeping the weights of epoch {self.best_epoch + 1}, where {self.monitor} was {self.best:.4g}.")
            self.trainer.set_weights(self.best_weights)


class ReduceLROnPlateau(_Monitor):
    checkpointed = ("best", "cooldown_counter", "wait")

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta, verbose)
        check_count("patience", patience, 0)
        if not 0 <= factor < 1:
            raise InputError(f"ReduceLROnPlateau's factor must be from 0 up to below 1, not {factor!r}.")
        self.factor, self.patience, self.cooldown, self.min_lr = factor, patience, cooldown, min_lr
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Logs) -> None:
        self._check_measured()
        self.trainer.learning_rate = self.trainer.learning_rate  # under a schedule, fail now and not epochs later
        self.best, self.wait, self.cooldown_counter = None, 0, 0

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        rate = logs["learning_rate"] = self.trainer.learning_rate
        if (current := self._current(logs)) is None:
            return
        if self.cooldown_counter:
            self.cooldown_counter, self.wait = self.cooldown_counter - 1, 0
        if self._beats(current, self.best):
            self.best, self.wait = current, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience and rate > self.min_lr:
                self.trainer.learning_rate = max(rate * self.factor, self.min_lr)
                self.cooldown_counter, self.wait = self.cooldown, 0
                self._say(f"After epoch {epoch + 1}, the learning rate falls to {self.trainer.learning_rate:.4g}.")


class ModelCheckpoint(_Monitor):
    """After an epoch, writes an .onnx file or a .safetensors checkpoint. The path may use {epoch} and the logs."""

    checkpointed = ("best",)

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        *,
        mode: str = "auto",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode, 0, verbose)
        self.filepath, self.save_best_only, self.best = os.fspath(filepath), save_best_only, initial_value_threshold
        if not self.filepath.endswith((".onnx", ".safetensors")):
            raise InputError(
                f"onnxcl.ModelCheckpoint writes .onnx or .safetensors, not '{self.filepath}'. "
                "For Keras's formats, use keras.callbacks.ModelCheckpoint."
            )

    def on_train_begin(self, logs: Logs) -> None:
        if self.save_best_only:
            self._check_measured()
        if "{" not in str(Path(self.filepath).parent):
            check_destination(Path(self.filepath), make_folder=True)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.save_best_only:
            if (current := self._current(logs)) is None or not self._beats(current, self.best):
                return
            self.best = current
        try:
            path = self.filepath.format(epoch=epoch + 1, **logs)
        except (KeyError, IndexError, ValueError):
            raise InputError(f"Cannot fill in '{self.filepath}'. It may use epoch, {listing(logs)}.") from None
        if path.endswith(".onnx"):
            self.trainer.export(path)
        else:
            self.trainer.save_checkpoint(path)
        self._say(f"Saved epoch {epoch + 1} as {path}.")
