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
    UnsupportedError,
)

if TYPE_CHECKING:
    from onnxcl import backend
    from onnxcl.converters import convert
    from onnxcl.inference.check import check
    from onnxcl.inference.patch import patch_onnxruntime
    from onnxcl.inference.session import InferenceSession
    from onnxcl.runtime.array import Array, to_device
    from onnxcl.runtime.device import Device, devices

__version__ = "0.1.0"
__all__ = [
    "Array",
    "ConversionError",
    "Device",
    "DeviceError",
    "Error",
    "FallbackWarning",
    "InferenceSession",
    "InputError",
    "ModelError",
    "UnsupportedError",
    "backend",
    "check",
    "convert",
    "devices",
    "patch_onnxruntime",
    "to_device",
]

# Loaded on first use, so that converting a model opens no driver and listing devices imports no ONNX.
_HOMES = {
    "Array": "runtime.array",
    "Device": "runtime.device",
    "InferenceSession": "inference.session",
    "check": "inference.check",
    "convert": "converters",
    "devices": "runtime.device",
    "patch_onnxruntime": "inference.patch",
    "to_device": "runtime.array",
}


def __getattr__(name: str) -> Any:
    if name == "backend":
        return importlib.import_module("onnxcl.backend")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxcl' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"onnxcl.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
