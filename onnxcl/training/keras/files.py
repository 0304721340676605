"""A Keras model that comes as a file, whose user has no chance to call `compile` or to freeze its layers."""

import fnmatch
import json
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxcl.converters.formats import identify
from onnxcl.converters.keras.archive import copy_with_metadata
from onnxcl.converters.settings import current_settings
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.errors import ConversionError, InputError
from onnxcl.storage.writing import writing

_LOSSES = {"squared_error": "mean_squared_error", "absolute_error": "mean_absolute_error"}


def open_model(path: Path, loss: Any, metrics: Any) -> Any:
    """Load a model, with its optimizer's state if that was saved. `loss` and `metrics` replace the saved ones."""
    saved = identify(path)
    if saved.format not in ("keras", "h5"):
        raise InputError(f"'{path}' holds no training step. Give a .keras or .h5 file, or convert it to ONNX first.")
    with quiet_tensorflow():
        from onnxcl.converters.loading import load_as_keras3

        model = load_as_keras3(saved, current_settings())
        compile_as_saved = _compile_as_archived if saved.format == "keras" else _compile_as_in_hdf5
        try:
            compile_as_saved(model, path)
        except Exception as error:
            if loss is None:
                raise ConversionError(
                    f"Keras cannot restore how '{path}' was compiled. Name a loss, as in --loss cross_entropy."
                ) from error
        if loss is None and not model.compiled:
            raise InputError(f"'{path}' was saved without a loss. Name one, as in --loss cross_entropy.")
        if loss is not None or metrics is not None:
            _compile(model, loss, metrics)
    return model


def save_model(model: Any, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Keras writes in place, so a kill or a full disk would cost the file that was there."""
    with writing(path, make_folder=True) as file, tempfile.TemporaryDirectory() as folder:
        model.save(whole := Path(folder, path.name))
        copy_with_metadata(whole, file, metadata or {})


def freeze(model: Any, patterns: Sequence[str]) -> None:
    """A pattern matches the names of layers, at any depth, or the paths of weights."""
    for pattern in patterns:
        layers = model._flatten_layers(include_self=False)
        named = [*((layer.name, layer) for layer in layers), *((weight.path, weight) for weight in model.weights)]
        found = [item for name, item in named if fnmatch.fnmatchcase(name, pattern)]
        if not found:
            listed = ", ".join([layer.name for layer in model.layers if layer.weights][:6])
            raise InputError(f"{pattern!r} matches no layer or weight to freeze. The layers begin with {listed}.")
        for item in found:
            item.trainable = False


def _compile_as_archived(model: Any, path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read("config.json")).get("compile_config")
        is_old = str(json.loads(archive.read("metadata.json")).get("keras_version")).startswith("2.")
    if config:
        model.compile_from_config(config)
        if path.suffix == ".keras" and not is_old:  # Keras reads it under no other name, and misreads an old one
            model.load_weights(path)  # now with the optimizer's


def _compile_as_in_hdf5(model: Any, path: Path) -> None:
    """The optimizer starts afresh, as it does in Keras 3."""
    import h5py
    import keras
    from keras.src.legacy.saving.saving_utils import compile_args_from_training_config

    with h5py.File(path, "r") as file:
        config = file.attrs.get("training_config")
    if config is not None:
        # Keras writes these short names, and then does not know them.
        short = {name: keras.losses.get(name) for name in ("mse", "mae", "mape", "msle")}
        model.compile(**compile_args_from_training_config(json.loads(config), short))


def _compile(model: Any, loss: Any, metrics: Any) -> None:
    import keras

    try:
        if loss == "cross_entropy":
            loss, metrics = _cross_entropy(model, metrics)
        elif isinstance(loss, str):
            loss = _LOSSES.get(loss, loss)
            keras.losses.get(loss)
            metrics = ["accuracy"] if metrics is None and "categorical" in loss else metrics
        model.compile(getattr(model, "optimizer", None) or "adam", loss or model.loss, metrics=metrics)
    except ValueError as error:
        raise InputError(
            f"Keras cannot compile the model with the loss {loss!r} and the metrics {metrics!r}. "
            "Name cross_entropy, or a loss of Keras's such as mean_squared_error."
        ) from error


def _cross_entropy(model: Any, metrics: Any) -> tuple[Any, Any]:
    """The loss and the metrics that suit the model's output, for labels that are class numbers."""
    import keras

    blank = [np.zeros([1, *(size or 64 for size in x.shape[1:])], x.dtype) for x in model.inputs]
    output = keras.tree.flatten(model(blank[0] if len(blank) == 1 else blank))[0]
    scores = np.asarray(output)
    from_logits = not hasattr(output, "_keras_logits")  # which softmax and sigmoid leave on their results
    if scores.shape[-1] == 1:
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=1e-30 if from_logits else 0.5)
        return keras.losses.BinaryCrossentropy(from_logits), metrics or [accuracy]
    from_logits = from_logits and not (scores.min() >= 0 and np.allclose(scores.sum(-1), 1))
    return keras.losses.SparseCategoricalCrossentropy(from_logits), metrics or ["accuracy"]
