"""Reading saved models into TensorFlow."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from onnxcl.converters.failures import explained, gist
from onnxcl.converters.formats import SavedSource
from onnxcl.errors import ConversionError

_LOAD_IT_YOURSELF = "load it yourself with keras.saving.load_model(…, {}) and pass the model to onnxcl.convert."


def load(source: SavedSource) -> Any:
    """A Keras model, or the object that holds a SavedModel's signatures and variables."""
    if source.format == "saved_model":
        with explained(f"Cannot load the SavedModel '{source.path}'", "Export it again with model.export()."):
            return tf.saved_model.load(str(source.path))
    try:
        with _named_for_keras(source) as path:
            mended = _keras2_layers() if source.format == "h5" else None
            return keras.saving.load_model(path, custom_objects=mended, compile=False, safe_mode=True)
    except Exception as error:
        raise ConversionError(f"Cannot load '{source.path}': {_cause_and_fix(error)}") from error


def _cause_and_fix(error: Exception) -> str:
    text = str(error)
    if "safe_mode" in text or "enable_unsafe_deserialization" in text:
        return (
            "it holds Python code (a Lambda layer, say), which Keras's safe mode refuses to run.\n"
            f"If you trust the file, {_LOAD_IT_YOURSELF.format('safe_mode=False')}"
        )
    if "No model config" in text:
        return "it holds no model, perhaps only weights. Save the whole model with model.save()."
    if unknown := re.search(r"(?:Could not locate \w+|Unknown \w+:) '([^']+)'", text):
        return (
            f"it uses '{unknown[1]}', which is not part of Keras.\n"
            f"Import that, {_LOAD_IT_YOURSELF.format('custom_objects=…')}"
        )
    return f"{gist(error)}\nSave it again with model.save()."


@contextlib.contextmanager
def _named_for_keras(source: SavedSource) -> Iterator[Path]:
    """Keras picks its reader by the exact suffix, so a file named otherwise is read through a copy."""
    suffix = f".{source.format}"
    if source.path.suffix == suffix:
        yield source.path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copyfile(source.path, Path(folder) / f"model{suffix}")


def _keras2_layers() -> dict[str, type]:
    """Keras 2 wrote a meaningless `groups: 1` into these layers, which Keras 3 rejects."""

    def without_groups(layer: Any) -> type:
        def from_config(cls: type, config: dict[str, Any]) -> Any:
            return layer.from_config({key: value for key, value in config.items() if (key, value) != ("groups", 1)})

        return type(layer.__name__, (layer,), {"from_config": classmethod(from_config)})

    names = ("DepthwiseConv1D", "DepthwiseConv2D", "Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
    return {name: without_groups(getattr(keras.layers, name)) for name in names}
