"""The two ways in from TensorFlow. Nothing here imports it until one of them is used."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.errors import InputError

_OPTIONS = ("device", "precision", "fallback", "threads")


def tf_function(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """As `tf.function`, but the function runs on an OpenCL device, and so do its gradients.

    `options` are those of a session: `device`, `precision`, `fallback` and `threads`.
    """
    _check(options)
    if function is None:
        return functools.partial(tf_function, **options)
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"tf_function takes a function, not {type(function).__name__}. Give options by keyword.")
    with quiet_tensorflow():
        from onnxcl.bridges.tensorflow.function import DeviceFunction
    return DeviceFunction(function, options)


class keras_layer:
    """A Keras layer that runs `layer`, a layer or a whole model, on an OpenCL device. They share their weights.

    It is a class so that `load_model` can take it among its custom objects.
    """

    def __new__(cls, layer: Any, /, **options: Any) -> Any:
        _check(options)
        return _layer_class()(layer, options)

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> Any:
        return _layer_class().from_config(config)


def _layer_class() -> Any:
    with quiet_tensorflow():
        from onnxcl.bridges.tensorflow.layer import DeviceLayer
    return DeviceLayer


def _check(options: Mapping[str, Any]) -> None:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputError(f"There is no option {unknown[0]!r}. The options are {', '.join(_OPTIONS)}.")
