"""Reading Keras 2's HDF5 files with Keras 3, whose own reader refuses many of them and misreads a few.

Keras 3 still builds each layer and loads the weights. This mends the layers' settings, and wires the model.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.utils.python_utils import func_load

from onnxcl.errors import ConversionError

Config = dict[str, Any]

# Settings that Keras 3 has dropped from some layers: those without effect on inference, and those with a neutral value.
_WITHOUT_EFFECT = (
    *("kernel_initializer", "kernel_regularizer", "kernel_constraint", "rng_type", "implementation"),
    *("query_shape", "key_shape", "value_shape", "input_length", "batch_input_shape"),
)
_NEUTRAL = {"groups": 1, "time_major": False, "softmax_robust_masking": False, "sparse": False}
_ONLY_FOR_TRAINING = ("RandomHeight", "RandomWidth", "AlphaDropout", *(f"SpatialDropout{n}D" for n in (1, 2, 3)))

# A TFOpLambda may name any of TensorFlow's functions, and some of those write files or load libraries.
_PURE_MODULES = ("math", "nn", "linalg", "image", "signal", "bitwise", "__operators__")
_PURE_FUNCTIONS = """
    batch_to_space broadcast_to cast clip_by_norm clip_by_value concat convert_to_tensor einsum expand_dims fill gather
    gather_nd identity norm one_hot ones ones_like pad range realdiv repeat reshape reverse roll shape size slice
    space_to_batch space_to_batch_nd split squeeze stack stop_gradient strided_slice tensordot tile transpose unstack
    where zeros zeros_like
""".split()  # noqa: SIM905


def keras2_objects(custom: Mapping[str, Any], safe_mode: bool) -> dict[str, Any]:
    """The `custom_objects` with which Keras 3 leaves the building of models to this module."""
    reader = _Reader(custom, safe_mode)
    builders = {"Model": reader.functional, "Functional": reader.functional, "Sequential": reader.sequential}
    return {name: type(name, (), {"from_config": staticmethod(build)}) for name, build in builders.items()} | dict(
        custom
    )


def _hard_sigmoid(x: Any) -> Any:
    """Keras 3 has a function of this name whose slope is a sixth."""
    return tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0)


class _Reader:
    def __init__(self, custom: Mapping[str, Any], safe_mode: bool) -> None:
        self._custom, self._safe_mode = custom, safe_mode

    def sequential(self, config: Config) -> Any:
        entries = config["layers"]
        layers = [self._layer(entry) for entry in entries]
        if entries[0]["class_name"] != "InputLayer":
            first = entries[0]["config"]
            if shape := first.get("batch_input_shape") or config.get("build_input_shape"):
                layers.insert(0, keras.Input(batch_shape=shape, name=f"{first['name']}_input"))
        return keras.Sequential(layers, name=config.get("name"))

    def functional(self, config: Config) -> Any:
        layers = {entry["name"]: self._layer(entry) for entry in config["layers"]}
        # A nested model's calls are counted from 1 in some files and from 0 in others, but its first is always used.
        first: dict[str, int] = {}
        for name, call, *_ in _references(
            [[entry["inbound_nodes"] for entry in config["layers"]], config["output_layers"]]
        ):
            first[name] = min(call, first.get(name, call))
        results = {(name, 0): [x.output] for name, x in layers.items() if isinstance(x, keras.layers.InputLayer)}

        def resolve(item: Any) -> Any:
            if _is_reference(item):
                return item[2] if item[1] < 0 else results[item[0], item[1]][item[2]]  # a constant has the call -1
            if isinstance(item, dict):
                return {key: resolve(value) for key, value in item.items()}
            return type(item)(map(resolve, item)) if isinstance(item, list | tuple) else item

        waiting = [
            (entry["name"], first.get(entry["name"], 0) + number, node)
            for entry in config["layers"]
            for number, node in enumerate(entry["inbound_nodes"])
        ]
        while waiting:
            before = len(waiting)
            for name, call, node in list(waiting):
                if all(x[1] < 0 or (x[0], x[1]) in results for x in _references(node)):
                    keywords: Config = next(iter(next(_references(node))[3:]), {})
                    results[name, call] = keras.tree.flatten(_call(layers[name], resolve(node), resolve(keywords)))
                    waiting.remove((name, call, node))
            if len(waiting) == before:
                raise ValueError(f"the inputs of the layer '{waiting[0][0]}' are missing")
        inputs, outputs = (_sole(resolve(config[side])) for side in ("input_layers", "output_layers"))
        return keras.Model(inputs, outputs, name=config.get("name"))

    def _layer(self, entry: Config) -> Any:
        kind, config = entry["class_name"], entry["config"]
        if kind in self._custom:
            config = {key: value for key, value in config.items() if key != "batch_input_shape"}
            return keras.layers.deserialize({"class_name": kind, "config": config}, dict(self._custom))
        match kind:
            case "Model" | "Functional":
                return self.functional(config)
            case "Sequential":
                return self.sequential(config)
            case "InputLayer":
                shape = config["batch_input_shape"]
                return keras.layers.InputLayer(batch_shape=shape, dtype=config["dtype"], name=config["name"])
            case "TFOpLambda" | "SlicingOpLambda":
                return _Operation(self._tensorflow_function(config["function"]), name=_valid(config["name"]))
            case "Lambda":
                function = self._python_function(config)
                return keras.layers.Lambda(function, arguments=config.get("arguments"), name=_valid(config["name"]))
            case "ThresholdedReLU":
                return keras.layers.ReLU(threshold=config["theta"], name=_valid(config["name"]))
            case _ if kind in _ONLY_FOR_TRAINING:
                return keras.layers.Identity(name=_valid(config["name"]))
        built_in: Any = getattr(keras.layers, kind, None)
        if built_in is None:
            return keras.layers.deserialize(entry, dict(self._custom))  # a registered layer, or Keras's own error
        config = self._mended(built_in, config)
        inner = [key for key in ("layer", "backward_layer", "cell", "cells") if config.get(key)]
        for key in inner:
            config[key] = [*map(self._layer, config[key])] if key == "cells" else self._layer(config[key])
        return built_in(**config) if inner else built_in.from_config(config)

    def _mended(self, layer: type, config: Config) -> Config:
        accepted = inspect.signature(layer.__init__).parameters  # type: ignore[misc]
        mended = {
            key: _hard_sigmoid if key.endswith("activation") and value == "hard_sigmoid" else value
            for key, value in config.items()
            if key in accepted or not (key in _WITHOUT_EFFECT or (key, value) in _NEUTRAL.items())
        }
        if isinstance(axis := mended.get("axis"), list) and len(axis) == 1:
            mended["axis"] = axis[0]
        return mended | {"name": _valid(config["name"])} if "name" in config else mended

    def _tensorflow_function(self, name: str) -> Any:
        module, _, function = name.removeprefix("compat.v1.").rpartition(".")
        if self._safe_mode and not (module in _PURE_MODULES if module else function in _PURE_FUNCTIONS):
            raise ConversionError(
                f"The model calls tf.{name}, which safe mode does not allow.\n"
                "If you trust the file, pass safe_mode=False (--unsafe)."
            )
        return _sliced if name == "__operators__.getitem" else functools.reduce(getattr, name.split("."), tf)

    def _python_function(self, config: Config) -> Any:
        if config["function_type"] == "function":
            if config["function"] not in self._custom:
                raise ValueError(f"Unknown function: '{config['function']}'")
            return self._custom[config["function"]]
        if self._safe_mode:
            raise ValueError("a Lambda layer needs safe_mode=False")
        # The file holds the code without the names that it uses, so those that are customary are supplied.
        names = {"tf": tf, "np": np, "keras": keras, "K": tf.keras.backend, **self._custom}
        return func_load(tuple(config["function"]), globs=names)


class _Operation(keras.Layer):  # type: ignore[misc]
    """One of TensorFlow's functions that was called on Keras's tensors. Its other arguments are no layer's inputs."""

    def __init__(self, function: Any, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self._function = function

    def bind(self, first: Any, keywords: Config) -> Any:
        leaves = tf.nest.flatten((first, keywords))

        def apply(tensors: list[Any]) -> Any:
            given = iter(tensors)
            values = [next(given) if isinstance(leaf, keras.KerasTensor) else leaf for leaf in leaves]
            argument, others = tf.nest.pack_sequence_as((first, keywords), values)
            return self._function(argument, **others)

        self._apply = apply
        return self([leaf for leaf in leaves if isinstance(leaf, keras.KerasTensor)])

    def call(self, tensors: list[Any]) -> Any:
        return self._apply(tensors)


def _sliced(tensor: Any, slice_spec: Any, **_: Any) -> Any:
    def index(item: Any) -> Any:
        return slice(item["start"], item["stop"], item["step"]) if isinstance(item, dict) else item

    return tensor[tuple(map(index, slice_spec)) if isinstance(slice_spec, list | tuple) else index(slice_spec)]


def _call(layer: Any, inputs: Any, keywords: Config) -> Any:
    if isinstance(layer, _Operation):
        return layer.bind(inputs, keywords)
    inputs = _sole(inputs)
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and isinstance(inputs, list):
        return layer(inputs[0], **{**keywords, "initial_state": inputs[1:]})
    return layer(inputs, **keywords)


def _is_reference(item: Any) -> bool:
    """[layer, call, output], perhaps with the keywords of the call that takes it."""
    return isinstance(item, list) and len(item) in (3, 4) and isinstance(item[0], str) and isinstance(item[1], int)


def _references(item: Any) -> Iterator[list[Any]]:
    if _is_reference(item):
        yield item
    if isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _references(part)


def _sole(values: Any) -> Any:
    return values[0] if isinstance(values, list) and len(values) == 1 else values


def _valid(name: str) -> str:
    """Keras 3 forbids the slashes of names such as "conv1/bn"."""
    return name.replace("/", "_")
