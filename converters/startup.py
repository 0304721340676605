"""Importing TensorFlow, and keeping its chatter out of the terminal."""

import contextlib
import importlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

from onnxcl.errors import ConversionError

# tf2onnx keeps its state in globals, and standard error belongs to the whole process.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def quiet_tensorflow() -> Iterator[None]:
    """Inside this block TensorFlow, Keras and tf2onnx are imported, and silent."""
    with _one_at_a_time, _native_stderr_muted(), _loggers_muted(), warnings.catch_warnings(action="ignore"):
        _import_libraries()
        yield


def _import_libraries() -> None:
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if "tensorflow" not in sys.modules:
        # Inputs that a model refused during the check make TensorFlow warn much later, as the process ends.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for name in ("tensorflow", "keras", "tf2onnx"):
        _import(name, "Converting", "tensorflow tf2onnx")


def import_tf_keras() -> ModuleType:
    """Keras 2, which lives beside Keras 3. It takes a second, so only its own files import it."""
    return _import("tf_keras", "A file from Keras 2", "tf_keras")


def _import(name: str, purpose: str, packages: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConversionError(
            f"{purpose} needs {name}, which cannot be imported ({error}).\n"
            f"Run `pip install {packages}`, or install onnxcl with its `tf` extra."
        ) from error


@contextlib.contextmanager
def _loggers_muted() -> Iterator[None]:
    # A logger's filters do not see its children's records, so tf2onnx, which has many, is cut off from the root.
    def reject(record: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as undo:
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).addFilter(reject)
            undo.callback(logging.getLogger(name).removeFilter, reject)
        logger, sink = logging.getLogger("tf2onnx"), logging.NullHandler()
        undo.callback(setattr, logger, "propagate", logger.propagate)
        undo.callback(logger.removeHandler, sink)
        logger.propagate = False
        logger.addHandler(sink)
        yield


@contextlib.contextmanager
def _native_stderr_muted() -> Iterator[None]:
    """Drop what C++ writes to descriptor 2: TF_CPP_MIN_LOG_LEVEL misses some of it, and is read only on import.

    Whatever else the process writes there meanwhile is lost too, so callers announce a conversion before it starts.
    """
    try:
        original = os.dup(2)
    except OSError:  # a program without a console has nothing to mute
        yield
        return
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, original)
        undo.callback(os.dup2, original, 2)
        if sys.stderr is not None:
            sys.stderr.flush()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 2)
        os.close(nowhere)
        yield
