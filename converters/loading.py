"""Reading saved models into TensorFlow."""

import contextlib
import os
import re
import runpy
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.saving.serialization_lib import SafeModeScope

from onnxcl.converters.failures import explained, gist
from onnxcl.converters.formats import SavedSource
from onnxcl.converters.graphs.frozen_files import read_graph
from onnxcl.converters.keras.hdf5 import load_keras3_hdf5
from onnxcl.converters.keras.saved import Unloadable, opened, unsafe
from onnxcl.converters.keras2.activations import keras2_hard_sigmoid
from onnxcl.converters.keras2.masked_layers import CUSTOM_OBJECTS
from onnxcl.converters.settings import Settings
from onnxcl.converters.startup import import_tf_keras
from onnxcl.errors import ConversionError

# What a Keras 2 model may hold once it has been trained, and saved by Keras 3.
_LEFT_BY_TRAINING = CUSTOM_OBJECTS | {keras2_hard_sigmoid.__name__: keras2_hard_sigmoid}


def load(source: SavedSource, settings: Settings) -> Any:
    """A model of Keras 2 or 3, a frozen graph, or the object that holds a SavedModel's signatures and variables."""
    if source.format == "frozen":
        return read_graph(source.path, settings.inputs, settings.outputs)
    if source.format == "saved_model":
        with explained(f"Cannot load the SavedModel '{source.path}'", "Export it again with model.export()."):
            return tf.saved_model.load(str(source.path))
    given = _custom_objects(settings.custom_objects)
    custom = _LEFT_BY_TRAINING | given
    with _explained_load(source.path, bool(given)), SafeModeScope(settings.safe_mode), opened(source) as file:
        if file.is_from_keras2:
            tf_keras = import_tf_keras()
            from onnxcl.converters.keras2.loading import load_keras2

            registered = {**tf_keras.saving.get_custom_objects(), **keras.saving.get_custom_objects()}
            in_scope = get_global_attribute("custom_objects_scope_dict") or {}
            return load_keras2(file, {**registered, **in_scope, **custom}, settings.safe_mode)
        if not file.is_archive:
            return load_keras3_hdf5(file, custom)
        with _named_for_keras(source.path) as path:
            return keras.saving.load_model(path, custom_objects=custom, compile=False, safe_mode=settings.safe_mode)


def load_as_keras3(source: SavedSource, settings: Settings) -> Any:
    """The model of a Keras file of any age."""
    model = load(source, settings)
    if isinstance(model, keras.Layer):
        return model
    from onnxcl.converters.keras2.upgrade import upgraded

    with _explained_load(source.path, runs_users_code=False):
        return upgraded(model)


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
        if callable(value) and not str(getattr(value, "__module__", "")).startswith(("keras.", "tf_keras."))
    }


@contextlib.contextmanager
def _explained_load(path: Path, runs_users_code: bool) -> Iterator[None]:
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        raise ConversionError(f"Cannot load '{path}': {_cause_and_fix(error, runs_users_code)}") from error


def _cause_and_fix(error: BaseException, runs_users_code: bool) -> str:
    text = str(error)
    if isinstance(error, Unloadable):
        return text
    if "safe_mode" in text or "enable_unsafe_deserialization" in text:
        return str(unsafe("it holds Python code (a Lambda layer, say)"))
    if unknown := re.search(r"(?:Could not locate \w+|Unknown [\w ]+:?) '([^']+)'", text):
        return (
            f"it uses '{unknown[1]}', which is not part of Keras.\n"
            "Pass it in custom_objects=, or name the Python file that defines it with --custom-objects."
        )
    # Keras wraps the cause in a layer's whole configuration.
    while "deserializ" in str(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    if setting := re.search(r"(?:argument not understood:',|unexpected keyword argument) '(\w+)'", text):
        cause = f"a layer has the setting '{setting[1]}', which its class does not take."
    elif runs_users_code or isinstance(error, ValueError | NameError):
        cause = gist(error)
    else:  # Python's own words, from deep inside Keras, would tell nothing
        cause = "it is damaged or incomplete."
    return f"{cause}\nSave it again with model.save(), or as a SavedModel."


@contextlib.contextmanager
def _named_for_keras(archive: Path) -> Iterator[Path]:
    """Keras picks its reader by the exact suffix, so an archive named otherwise is read through a copy."""
    if archive.suffix == ".keras":
        yield archive
        return
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copyfile(archive, Path(folder) / "model.keras")
