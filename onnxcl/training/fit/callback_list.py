"""Calling the callbacks of one run, ours and Keras's."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from onnxcl.errors import InputError, UnsupportedError
from onnxcl.training.fit.callbacks import Callback, EarlyStopping, ReduceLROnPlateau
from onnxcl.training.fit.history import History
from onnxcl.training.sync import ModelSync

_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]
_REFUSED = {
    "BackupAndRestore": 'Pass checkpoint="run/" to fit instead.',
    "OrbaxCheckpoint": 'Pass checkpoint="run/" to fit instead.',
}
_CHECKPOINTED = {  # the attributes of Keras's callbacks that a resumed run gets back
    "EarlyStopping": EarlyStopping.checkpointed,
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "ReduceLROnPlateau": ReduceLROnPlateau.checkpointed,
    "SwapEMAWeights": ("_ema_weights_in_model",),
}


class CallbackList:
    def __init__(self, callbacks: Any, trainer: Any, sync: ModelSync, params: dict[str, Any]) -> None:
        self._trainer, self._sync, self._model = trainer, sync, sync.state.source.keras_model
        self.by_name: dict[str, Any] = {}  # names find them again in a resumed run, even if others came or went
        self.stopper: str | None = None  # the one that stopped the run
        self.ends_quietly = False  # when the loss is not finite
        self._listeners: dict[str, list[tuple[str, Callable[..., None]]]] = {event: [] for event in _EVENTS}
        seen: Counter[str] = Counter()
        given = getattr(callbacks, "callbacks", callbacks) or []  # Keras's CallbackList
        for callback in given if isinstance(given, Iterable) else [given]:
            kind = type(callback).__name__
            seen[kind] += 1
            name = f"{kind}.{seen[kind]}"
            self.by_name[name] = callback
            attach = self._attach_ours if isinstance(callback, Callback) else self._attach_keras
            for event in attach(callback, params):
                self._listeners[event].append((name, getattr(callback, event)))

    def wants(self, event: str) -> bool:
        return bool(self._listeners[event])

    def call(self, event: str, *arguments: Any) -> None:
        for name, listener in self._listeners[event]:
            if isinstance(self.by_name[name], Callback):
                listener(*arguments)
                self._sync.after_callback()
            else:
                # It may read or change anything of the model, also by a reference of its own.
                self._sync.write_back()
                listener(*arguments)
                self._sync.current()
            if self.stopper is None and (self._trainer.stop_training or getattr(self._model, "stop_training", False)):
                self.stopper = name

    def checkpointed(self) -> dict[str, dict[str, Any]]:
        return {
            name: {key: getattr(callback, key) for key in _checkpointed(callback) if hasattr(callback, key)}
            for name, callback in self.by_name.items()
        }

    def restore(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        for name, callback in self.by_name.items():
            for key, value in saved.get(name, {}).items():
                setattr(callback, key, value)

    def replay_history(self, history: History) -> None:
        """A log file that was begun afresh gets back the epochs from before the run was resumed."""
        for callback in self.by_name.values():
            if _is_keras(callback, "CSVLogger") and not callback.append:
                for epoch, logs in zip(history.epoch, history.logs, strict=True):
                    callback.on_epoch_end(epoch, dict(logs))

    def _attach_ours(self, callback: Callback, params: dict[str, Any]) -> list[str]:
        """Returns the events that it listens to, as `_attach_keras` does."""
        callback.trainer, callback.params = self._trainer, params
        return [event for event in _EVENTS if _overrides(callback, Callback, event)]

    def _attach_keras(self, callback: Any, params: dict[str, Any]) -> list[str]:
        kind = type(callback).__name__
        if not _is_keras(callback, "Callback"):
            raise InputError(f"{callback!r} is not a callback. Pass an instance of onnxcl.Callback, or of Keras's.")
        if self._model is None:
            ours = f"onnxcl.{kind}" if kind in _CHECKPOINTED else "a subclass of onnxcl.Callback"
            raise UnsupportedError(f"The Keras callback {kind} needs a Keras model. Use {ours}.")
        for refused, advice in _REFUSED.items():
            if _is_keras(callback, refused):
                raise UnsupportedError(f"Keras's {refused} does not work with onnxcl. {advice}")
        callback.set_model(self._model)
        callback.set_params(params)
        keras = sys.modules["keras"].callbacks
        if type(callback) is keras.TerminateOnNaN:  # fit watches the loss anyway, without waiting for each step
            self.ends_quietly = not getattr(callback, "raise_error", False)
            return []
        # Keras's hooks for training batches default to their older names.
        events = [
            event
            for event in _EVENTS
            if any(_overrides(callback, keras.Callback, e) for e in (event, event.replace("train_batch", "batch")))
        ]
        by_epoch = (type(callback) is keras.ModelCheckpoint and callback.save_freq == "epoch") or (
            type(callback) is keras.TensorBoard and callback.update_freq == "epoch" and not callback._should_trace
        )
        return [event for event in events if not (by_epoch and "batch" in event)]


def _overrides(callback: Any, base: type, event: str) -> bool:
    return getattr(getattr(callback, event), "__func__", None) is not getattr(base, event)


def _is_keras(callback: Any, kind: str) -> bool:
    """Whoever has one of Keras's callbacks has imported Keras."""
    return "keras" in sys.modules and isinstance(callback, getattr(sys.modules["keras"].callbacks, kind, ()))


def _checkpointed(callback: Any) -> list[str]:
    known = [key for kind, keys in _CHECKPOINTED.items() if _is_keras(callback, kind) for key in keys]
    return [*known, *getattr(callback, "checkpointed", ())]
