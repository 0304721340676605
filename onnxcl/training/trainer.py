"""`Trainer`, the public class for training."""

import os
import random
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import onnx

from onnxcl.converters import needs_conversion
from onnxcl.data.model_file import ModelFile
from onnxcl.data.preprocessing import Preprocessing
from onnxcl.errors import InputError
from onnxcl.graph.dtypes import Data
from onnxcl.metadata import UNKNOWN, entries
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl.device import Device, choose_device
from onnxcl.storage.writing import write_file
from onnxcl.training import batches, fingerprints
from onnxcl.training.checkpoint import Checkpoint, locate
from onnxcl.training.fit.callback_list import CallbackList
from onnxcl.training.fit.display import Display, describe, say
from onnxcl.training.fit.evaluation import evaluate
from onnxcl.training.fit.fitting import FitSettings, Run
from onnxcl.training.fit.history import History
from onnxcl.training.interrupts import Interrupts
from onnxcl.training.keras.files import freeze, open_model
from onnxcl.training.onnx.source import OnnxSource
from onnxcl.training.source import Batch
from onnxcl.training.state import TrainingState
from onnxcl.training.sync import ModelSync


class Trainer:
    """Trains a Keras model, a .keras or .h5 file, a PyTorch module or an ONNX model, on an OpenCL device.

    A Keras model brings its loss, optimizer and metrics from `compile`. `frozen` and `trainable` hold patterns of the
    names of weights. `trainable` is for ONNX, and decides what the file leaves open.
    """

    def __init__(
        self,
        model: Any,
        device: Device | int | str | None = None,
        precision: str = "fp32",
        seed: int | None = None,
        *,
        loss: Any = None,
        optimizer: Any = None,
        metrics: Any = None,
        frozen: str | Sequence[str] = (),
        trainable: str | Sequence[str] = (),
        _options: Options | None = None,
    ) -> None:
        if seed is not None:
            batches.check_count("seed", seed, 0)
        self._origin = ModelFile.of(model)
        chosen = choose_device(device)
        # From Python's generator, which keras.utils.set_random_seed seeds too.
        before = random.getstate()
        drawn = random.getrandbits(31) if seed is None else int(seed)
        frozen, trainable = _patterns("frozen", frozen), _patterns("trainable", trainable)
        is_path = isinstance(model, str | os.PathLike)
        self.stop_training = False  # a callback sets it
        self._sync: ModelSync
        if isinstance(model, bytes | onnx.ModelProto) or (is_path and not needs_conversion(model)):
            source = OnnxSource(model, loss, optimizer, metrics, frozen, trainable)
            self._sync = ModelSync(TrainingState(source, chosen, precision, drawn, _options))
            self._sync.fingerprint = source.fingerprint
            return

        if _is_torch_module(model):
            from onnxcl.training.torch.sync import TorchSync

            make = partial(TrainingState, device=chosen, precision=precision, _options=_options)
            self._sync = TorchSync(model, make, seed, loss, optimizer, metrics, frozen, trainable)
            return

        random.setstate(before)  # so that Keras goes on to draw the seeds that it would have drawn without us
        if trainable:
            raise InputError(
                "A Keras model says itself what is trained, so it takes no trainable= (--trainable). Set "
                "layer.trainable, or name the layers to leave alone in frozen= (--freeze)."
            )
        if is_path:
            model, loss, metrics = open_model(Path(model), loss, metrics), None, None
        if "keras" not in sys.modules or not isinstance(model, sys.modules["keras"].Model):
            raise InputError(f"Cannot train a {type(model).__name__}. Give a Keras, PyTorch or ONNX model, or a path.")
        freeze(model, frozen)

        from onnxcl.training.keras.source import KerasSource
        from onnxcl.training.keras.sync import KerasSync

        def make_state(earlier: TrainingState | None) -> TrainingState:
            source = KerasSource(model, loss, optimizer, metrics, seed, earlier.source if earlier else None)
            return TrainingState(source, chosen, precision, earlier.seed if earlier else drawn, _options)

        self._sync = KerasSync(make_state, shares_optimizer=optimizer is None)
        self._sync.fingerprint = fingerprints.of_keras_weights(model, is_path)

    @property
    def device(self) -> Device:
        return self._sync.state.device

    @property
    def keras_model(self) -> Any:
        """The Keras model, with every step written back, or None for ONNX."""
        self.write_back()
        return self._sync.state.source.keras_model

    @property
    def steps(self) -> int:
        return self._sync.current(quickly=True).steps

    @property
    def learning_rate(self) -> float:
        return self._sync.current(quickly=True).learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._sync.current(quickly=True).learning_rate = rate

    def step(self, x: Any, y: Any = None, sample_weight: Any = None) -> SupportsFloat:
        """Start a step on one batch. `float` of the result waits for its loss."""
        self._sync.current(quickly=True)
        batch = batches.as_batch(x, y, sample_weight)
        state, interrupts = self._sync.ready_for("train", batch), Interrupts()
        with interrupts.deferred():
            loss = state.train(batch)
            self._sync.is_ahead = True
        interrupts.raise_if_pending()
        return loss

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[Any] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 60.0,
    ) -> History:
        """As Keras's `fit`. With a `checkpoint`, it goes on from wherever an earlier call got to."""
        batches.check_count("epochs", epochs, 0)
        batches.check_count("initial_epoch", initial_epoch, 0)
        if not isinstance(checkpoint_seconds, Real) or not checkpoint_seconds >= 0:
            raise InputError(f"checkpoint_seconds must be a number of at least 0, not {checkpoint_seconds!r}.")
        data = batches.batches_of(self._sync.batches(x), y, sample_weight, batch_size)
        batches.check_ends(data, steps_per_epoch, "steps_per_epoch")
        validation = None
        if validation_batch_size is not None:
            batches.check_count("validation_batch_size", validation_batch_size)
        if validation_data is not None:
            validation_data = self._sync.batches(validation_data)
            validation = batches.validation_batches(validation_data, validation_batch_size or batch_size)
        elif validation_split:
            if not isinstance(data, batches.Arrays):
                raise InputError("validation_split needs arrays, but x yields batches. Pass validation_data instead.")
            data, validation = data.split(validation_split, validation_batch_size)
        if validation is not None:
            batches.check_ends(validation, validation_steps, "validation_steps")
        settings = FitSettings(
            data=data,
            weigh=None if class_weight is None else batches.class_weigher(class_weight),
            shuffle=bool(shuffle),
            epochs=range(initial_epoch, epochs),
            steps=steps_per_epoch,
            validation=validation,
            validation_steps=validation_steps,
            validates=_validating_epochs(validation_freq),
            checkpoint=None if checkpoint is None else locate(checkpoint),
            checkpoint_seconds=checkpoint_seconds,
            model_fingerprint="" if checkpoint is None else self._fingerprint(),
        )
        self._sync.current()
        if self._sync.may_grow("train"):  # now, since a checkpoint may hold those weights
            self._sync.ready_for("train", settings.first_batch())
        steps = steps_per_epoch or data.length
        display = Display(verbose, epochs, steps)
        params = {"verbose": 1 if verbose == "auto" else verbose, "epochs": epochs, "steps": steps}
        history, model = History(params), self._sync.state.source.keras_model
        self.stop_training = False
        if model is not None:
            model.stop_training, model.history = False, history
        callback_list = CallbackList(callbacks, self, self._sync, params | {"validates": validation is not None})
        given = self._sync.fingerprint
        try:
            Run(settings, self._sync, callback_list, display, history).run()
        finally:
            self._sync.fingerprint = given  # what callbacks set is a part of the run
        return history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int = 0,
        sample_weight: Any = None,
        steps: int | None = None,
    ) -> dict[str, float]:
        data = batches.batches_of(self._sync.batches(x), y, sample_weight, batch_size)
        batches.check_ends(data, steps, "steps")
        self._sync.current()
        logs = evaluate(self._sync, data, steps)
        if verbose:
            say(describe(logs))
        return logs

    def predict(self, x: Any, batch_size: int | None = None, verbose: int = 0, steps: int | None = None) -> Any:
        data = batches.batches_of(self._sync.batches(x), batch_size=batch_size)
        batches.check_ends(data, steps, "steps")
        self._sync.current()
        parts = [self._sync.ready_for("predict", batch).predict(Batch(batch.x)) for batch in batches.once(data, steps)]
        if verbose:
            say(f"Predicted {len(parts)} batches.")
        return self._sync.state.source.structured([_joined(output) for output in zip(*parts, strict=True)])

    def gradients(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Data]:
        """Of the loss on one batch, by the name of each weight that is trained. Nothing changes."""
        self._sync.current()
        batch = batches.as_batch(x, y, sample_weight)
        return self._sync.ready_for("train", batch).gradients(batch)

    def weights(self) -> dict[str, Data]:
        return self._sync.current().weights()

    def set_weights(self, weights: Mapping[str, Data]) -> None:
        self._change_weights(lambda state: state.set_weights(weights))

    def write_back(self) -> None:
        """Put the weights and the optimizer's state into the Keras model, or fill the module. `fit` does so itself."""
        self._sync.write_back()

    def export(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        classes: Sequence[str] | None = None,
        preprocess: str | None = None,
    ) -> onnx.ModelProto:
        """The model for inference, as ONNX. `onnxcl run` finds the other two arguments in its metadata."""
        if path is not None and needs_conversion(path):
            raise InputError(f"Cannot write ONNX to '{path}'. Name an .onnx file.")
        if preprocess is not None and preprocess != UNKNOWN:
            Preprocessing.parse(preprocess)
        if self._sync.state.source.keras_model is not None:
            self.write_back()  # it is exported from its own variables
        model = self._sync.current().export()
        onnx.helper.set_model_props(model, self._origin.inherited(model) | entries(classes, preprocess))
        if path is not None:
            write_file(Path(path), model.SerializeToString(), make_folder=True)
        return model

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        if (file := locate(path)).suffix != ".safetensors" and file.is_file() and file.stat().st_size:
            Checkpoint.read(file, "It would be overwritten: name a .safetensors file or a folder.")
        Checkpoint.of(self._sync.current(), [self._fingerprint()]).write(file)

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        file, state = locate(path), self._sync.current()
        stored = Checkpoint.read(file, "Name a file that fit or save_checkpoint wrote.")
        stored = stored.fitted(state, file, "Set the Trainer up as it was when that was saved.")
        self._change_weights(stored.restore)
        self.write_back()

    def _change_weights(self, change: Callable[[TrainingState], None]) -> None:
        sync, before = self._sync, self.weights()
        change(sync.state)
        sync.is_ahead = True
        sync.fingerprint = fingerprints.with_changes(sync.fingerprint, before, sync.state.weights())

    def _fingerprint(self) -> str:
        model = self._sync.current().source.keras_model
        given = self._sync.fingerprint
        return given if model is None else fingerprints.with_keras_layers(given, model)


def _is_torch_module(model: Any) -> bool:
    """Whoever has one has imported torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _patterns(name: str, given: str | Iterable[str] | None) -> list[str]:
    if given is None:
        return []
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f'{name} takes patterns of names, such as ["encoder.*"], not {given!r}.')
    return patterns


def _validating_epochs(frequency: int | Collection[int]) -> Callable[[int], bool]:
    if isinstance(frequency, Collection):
        for epoch in frequency:
            batches.check_count("Each of validation_freq", epoch)
        return lambda epoch: epoch + 1 in frequency
    batches.check_count("validation_freq", frequency)
    return lambda epoch: (epoch + 1) % frequency == 0


def _joined(parts: Sequence[Data]) -> Data:
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError("The batches' predictions differ in shape, so they cannot be joined. Predict each by itself.")
    return np.concatenate([np.atleast_1d(part) for part in parts])
