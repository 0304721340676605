"""Run ONNX, Keras and TensorFlow models on any OpenCL device."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxcl.errors import (
    ConversionError,
    DeviceError,
    Error,
    FallbackWarning,
    InputError,
    ModelError,
    TrainingError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from onnxcl import backend
    from onnxcl.bridges.onnxruntime.patch import patch_onnxruntime
    from onnxcl.bridges.ray.predictor import RayPredictor
    from onnxcl.bridges.ray.trainer import RayTrainer
    from onnxcl.bridges.tensorflow.entry import keras_layer, tf_function
    from onnxcl.converters import convert
    from onnxcl.inference.session import InferenceSession
    from onnxcl.runtime.array import Array, to_device
    from onnxcl.runtime.opencl.device import Device, devices
    from onnxcl.tools.check.cross_check import check
    from onnxcl.training.datasets.loading import load_dataset
    from onnxcl.training.fit.callbacks import Callback, EarlyStopping, ModelCheckpoint, ReduceLROnPlateau
    from onnxcl.training.fit.history import History
    from onnxcl.training.optimizers import SGD, Adam, AdamW, RMSprop
    from onnxcl.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Array",
    "Callback",
    "ConversionError",
    "Device",
    "DeviceError",
    "EarlyStopping",
    "Error",
    "FallbackWarning",
    "History",
    "InferenceSession",
    "InputError",
    "ModelCheckpoint",
    "ModelError",
    "RMSprop",
    "RayPredictor",
    "RayTrainer",
    "ReduceLROnPlateau",
    "Trainer",
    "TrainingError",
    "UnsupportedError",
    "backend",
    "check",
    "convert",
    "devices",
    "keras_layer",
    "load_dataset",
    "patch_onnxruntime",
    "tf_function",
    "to_device",
]

# Loaded on first use, so that converting a model opens no driver and listing devices imports no ONNX.
_HOMES = {
    "Adam": "training.optimizers",
    "AdamW": "training.optimizers",
    "Array": "runtime.array",
    "Callback": "training.fit.callbacks",
    "Device": "runtime.opencl.device",
    "EarlyStopping": "training.fit.callbacks",
    "History": "training.fit.history",
    "InferenceSession": "inference.session",
    "ModelCheckpoint": "training.fit.callbacks",
    "RMSprop": "training.optimizers",
    "RayPredictor": "bridges.ray.predictor",
    "RayTrainer": "bridges.ray.trainer",
    "ReduceLROnPlateau": "training.fit.callbacks",
    "SGD": "training.optimizers",
    "Trainer": "training.trainer",
    "check": "tools.check.cross_check",
    "convert": "converters",
    "devices": "runtime.opencl.device",
    "load_dataset": "training.datasets.loading",
    "keras_layer": "bridges.tensorflow.entry",
    "patch_onnxruntime": "bridges.onnxruntime.patch",
    "tf_function": "bridges.tensorflow.entry",
    "to_device": "runtime.array",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "models"):
        return importlib.import_module(f"onnxcl.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxcl' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"onnxcl.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
