"""Reading Keras 3's .h5 files, which its own reader treats as Keras 2's, and so refuses or misreads.

That reader hands an entry that names its module to the one for .keras files, which gets these right.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras.src.legacy.saving import legacy_h5_format, saving_options, saving_utils

from onnxcl.converters.keras.saved import Config, KerasFile, entries


def load_keras3_hdf5(file: KerasFile, custom: Mapping[str, Any]) -> Any:
    operations = {kind.__name__: kind.__module__ for kind in _operations(keras.Operation)}
    for model in (entry for entry in entries(file.config) if "layers" in entry["config"]):
        # Keras would hand this down to every layer, and the order of the weights depends on which are frozen.
        if model is file.config or model["config"].get("trainable"):
            model["config"].pop("trainable", None)
        if model["class_name"] in ("Functional", "Sequential") or "input_layers" in model["config"]:
            for entry in model["config"]["layers"]:
                _name_module(entry, operations, custom)
    with saving_options.keras_option_scope(use_legacy_config=True):
        model = saving_utils.model_from_config(file.config, dict(custom))
    legacy_h5_format.load_weights_from_hdf5_group(file.weights, model)
    return model


def _name_module(entry: Config, operations: Mapping[str, str], custom: Mapping[str, Any]) -> None:
    """For operations, such as `x / 2`, which it does not know, and for a list of axes, which it drops."""
    kind, config = entry["class_name"], entry["config"]
    if "module" in entry:
        return
    # Add, Reshape and others are the names of both a layer and an operation.
    is_layer = hasattr(keras.layers, kind) and ("trainable" in config or kind not in operations)
    if keras.saving.get_registered_object(kind, dict(custom)) is not None:
        if "axis" in config:
            entry.update(module=None, registered_name=kind)
    elif is_layer and "axis" in config:
        entry.update(module="keras.layers", registered_name=None)
    elif not is_layer and kind in operations:
        entry.update(module=operations[kind], registered_name=kind)


def _operations(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        if kind.__module__.startswith("keras.") and not issubclass(kind, keras.Layer | keras.Function):
            yield kind
            yield from _operations(kind)
