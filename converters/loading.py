"""Reading saved models into TensorFlow."""

import contextlib
import json
import os
import re
import runpy
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import keras
import tensorflow as tf
from keras.src.legacy.saving import saving_utils, serialization
from keras.src.saving.serialization_lib import SafeModeScope

from onnxcl.converters.failures import explained, gist
from onnxcl.converters.formats import SavedSource
from onnxcl.converters.graph_files import read_graph
from onnxcl.converters.keras2 import keras2_objects
from onnxcl.converters.settings import Settings
from onnxcl.errors import ConversionError


def load(source: SavedSource, settings: Settings) -> Any:
    """A Keras model, a frozen graph, or the object that holds a SavedModel's signatures and variables."""
    if source.format == "frozen":
        return read_graph(source.path, settings.inputs, settings.outputs)
    if source.format == "saved_model":
        with explained(f"Cannot load the SavedModel '{source.path}'", "Export it again with model.export()."):
            return tf.saved_model.load(str(source.path))
    custom = _custom_objects(settings.custom_objects)
    try:
        if source.format == "keras":
            _refuse_changed_meaning(source.path)
        elif _is_from_keras2(source.path):
            custom = keras2_objects(custom, settings.safe_mode)
        with _named_for_keras(source) as path, _mended_hdf5_reader(settings.safe_mode):
            return keras.saving.load_model(path, custom_objects=custom, compile=False, safe_mode=settings.safe_mode)
    except ConversionError:
        raise
    except Exception as error:
        raise ConversionError(f"Cannot load '{source.path}': {_cause_and_fix(error)}") from error


@contextlib.contextmanager
def _mended_hdf5_reader(safe_mode: bool) -> Iterator[None]:
    """Keras 3.10's ignores safe mode, and fails on a slice with an ellipsis in a replacement that changes nothing."""
    with SafeModeScope(safe_mode), contextlib.ExitStack() as undo:
        for module in (saving_utils, serialization):
            undo.enter_context(mock.patch.object(module, "_find_replace_nested_dict", lambda x, *_: x, create=True))
        yield


def _custom_objects(given: Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any]:
    if not isinstance(given, str | os.PathLike):
        with explained("custom_objects must be a dict, or the path of a Python file"):
            return dict(given or {})
    with explained(f"Cannot run '{given}'"):
        names = runpy.run_path(os.fspath(given), run_name="custom_objects")
    # What the file imports from Keras, such as Model, must not take the place of Keras's own way to load it.
    return {
        name: value
        for name, value in names.items()
        if callable(value) and not str(getattr(value, "__module__", "")).startswith("keras.")
    }


def _is_from_keras2(path: Path) -> bool:
    with h5py.File(path, "r") as file:
        version = file.attrs.get("keras_version", "3")
    return (version.decode() if isinstance(version, bytes) else str(version)).startswith("2.")


def _refuse_changed_meaning(path: Path) -> None:
    """Keras 3 would load such a file without a word, and compute something else."""
    with zipfile.ZipFile(path) as archive:
        is_old = str(json.loads(archive.read("metadata.json")).get("keras_version")).startswith("2.")
        if is_old and b'"hard_sigmoid"' in archive.read("config.json"):
            raise ConversionError(
                f"'{path}' is from Keras 2 and uses hard_sigmoid, whose slope Keras 3 has changed.\n"
                "Save it from Keras 2 as .h5 or as a SavedModel."
            )


def _cause_and_fix(error: Exception) -> str:
    text = str(error)
    if "safe_mode" in text or "enable_unsafe_deserialization" in text:
        return (
            "it holds Python code (a Lambda layer, say), which Keras's safe mode refuses to run.\n"
            "If you trust the file, pass safe_mode=False (--unsafe)."
        )
    if "No model config" in text:
        return "it holds no model, perhaps only weights. Save the whole model with model.save()."
    if unknown := re.search(r"(?:Could not locate \w+|Unknown \w+:) '([^']+)'", text):
        return (
            f"it uses '{unknown[1]}', which is not part of Keras.\n"
            "Pass it in custom_objects=, or name the Python file that defines it with --custom-objects."
        )
    # Keras repeats a layer's whole configuration before it comes to the cause.
    cause = text.rpartition("Exception encountered: ")[2]
    return f"{gist(ValueError(cause) if cause else error)}\nSave it again with model.save(), or as a SavedModel."


@contextlib.contextmanager
def _named_for_keras(source: SavedSource) -> Iterator[Path]:
    """Keras picks its reader by the exact suffix, so a file named otherwise is read through a copy."""
    suffix = f".{source.format}"
    if source.path.suffix == suffix:
        yield source.path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copyfile(source.path, Path(folder) / f"model{suffix}")
