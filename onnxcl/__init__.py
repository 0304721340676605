"""Run ONNX, Keras and TensorFlow models on any OpenCL device."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
# The public names, by module. Each is loaded on first use, so that converting a model opens no driver and listing
# devices imports no ONNX.
_PUBLIC = {
    "bridges.onnxruntime.patch": "patch_onnxruntime",
    "bridges.ray.predictor": "RayPredictor",
    "bridges.ray.trainer": "RayTrainer",
    "bridges.tensorflow.entry": "keras_layer tf_function",
    "converters": "convert",
    "errors": "ConversionError DeviceError Error FallbackWarning InputError ModelError TrainingError UnsupportedError",
    "generation.generator": "Generator",
    "inference.session": "InferenceSession",
    "runtime.array": "Array to_device",
    "runtime.opencl.device": "Device devices",
    "tools.check.cross_check": "check",
    "training.datasets.loading": "load_dataset",
    "training.fit.callbacks": "Callback EarlyStopping ModelCheckpoint ReduceLROnPlateau",
    "training.fit.history": "History",
    "training.optimizers": "Adam AdamW RMSprop SGD",
    "training.trainer": "Trainer",
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}

if TYPE_CHECKING:
    from onnxcl import backend as backend
    from onnxcl.bridges.onnxruntime.patch import patch_onnxruntime as patch_onnxruntime
    from onnxcl.bridges.ray.predictor import RayPredictor as RayPredictor
    from onnxcl.bridges.ray.trainer import RayTrainer as RayTrainer
    from onnxcl.bridges.tensorflow.entry import keras_layer as keras_layer
    from onnxcl.bridges.tensorflow.entry import tf_function as tf_function
    from onnxcl.converters import convert as convert
    from onnxcl.errors import ConversionError as ConversionError
    from onnxcl.errors import DeviceError as DeviceError
    from onnxcl.errors import Error as Error
    from onnxcl.errors import FallbackWarning as FallbackWarning
    from onnxcl.errors import InputError as InputError
    from onnxcl.errors import ModelError as ModelError
    from onnxcl.errors import TrainingError as TrainingError
    from onnxcl.errors import UnsupportedError as UnsupportedError
    from onnxcl.generation.generator import Generator as Generator
    from onnxcl.inference.session import InferenceSession as InferenceSession
    from onnxcl.runtime.array import Array as Array
    from onnxcl.runtime.array import to_device as to_device
    from onnxcl.runtime.opencl.device import Device as Device
    from onnxcl.runtime.opencl.device import devices as devices
    from onnxcl.tools.check.cross_check import check as check
    from onnxcl.training.datasets.loading import load_dataset as load_dataset
    from onnxcl.training.fit.callbacks import Callback as Callback
    from onnxcl.training.fit.callbacks import EarlyStopping as EarlyStopping
    from onnxcl.training.fit.callbacks import ModelCheckpoint as ModelCheckpoint
    from onnxcl.training.fit.callbacks import ReduceLROnPlateau as ReduceLROnPlateau
    from onnxcl.training.fit.history import History as History
    from onnxcl.training.optimizers import SGD as SGD
    from onnxcl.training.optimizers import Adam as Adam
    from onnxcl.training.optimizers import AdamW as AdamW
    from onnxcl.training.optimizers import RMSprop as RMSprop
    from onnxcl.training.trainer import Trainer as Trainer
else:
    __all__ = sorted([*_HOMES, "backend"])


def __getattr__(name: str) -> Any:
    if name in ("backend", "models"):
        return importlib.import_module(f"onnxcl.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxcl' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"onnxcl.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, "backend", "__version__"]
