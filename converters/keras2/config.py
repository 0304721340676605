"""The description of a model, from any release of Keras 2, as tf_keras reads it rightly. Safe mode is kept here."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.core.framework import types_pb2
from tensorflow.python.framework import op_def_registry
from tensorflow.python.util.tf_export import get_symbol_from_name
from tf_keras.src.utils.generic_utils import func_load

from onnxcl.converters.keras.saved import DAMAGED, Config, Unloadable, entries, unsafe
from onnxcl.converters.keras2.activations import keras2_hard_sigmoid
from onnxcl.converters.keras2.layers import Keras3Layer, LegacyUpSampling2D

_MODELS = ("Model", "Functional", "Sequential")
_WRAPPERS = ("Bidirectional", "RNN", "TimeDistributed")
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}

# A file may name any of TensorFlow's functions, and some write files or run Python. Those that only compute are known
# by their public namespace, or else by the module that defines them.
_PURE_NAME = re.compile(r"(compat\.v1\.)?((math|nn|linalg|image|signal|bitwise|__operators__)\.\w+|convert_to_tensor)")
_PURE_MODULE = re.compile(
    r"tensorflow\.python\.ops\.(gen_)?"
    r"(array|bitwise|clip|image|linalg|manip|math|nn|random|sort|special_math|spectral)_ops(_stack)?"
)
_READS_A_FILE = ("raw_ops.ImmutableConst",)
# These call a method that the file names, or read a vocabulary from a path.
_UNSAFE_LAYERS = ("ClassMethod", "InstanceMethod", "InstanceProperty", "DenseFeatures", "SequenceFeatures")
_LOOKUPS = ("IndexLookup", "IntegerLookup", "StringLookup", "TextVectorization", "FeatureSpace")


class Mender:
    def __init__(self, custom: Mapping[str, Any], version: str, safe_mode: bool) -> None:
        self._custom = {name: value for name, value in custom.items() if name not in (*_MODELS, "InputLayer")}
        self._is_standalone = bool(re.fullmatch(r"2\.[0-3]\.\d+", version))  # tf.keras added "-tf"
        self._safe_mode = safe_mode

    def keras2_objects(self) -> dict[str, Any]:
        return {name: value for name, value in self._custom.items() if not _is_keras3_layer(value)}

    def mended(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self.mended(part) for part in item]
        if not isinstance(item, dict):
            return item
        match item:
            case {"class_name": "__ellipsis__"}:
                return Ellipsis
            case {"class_name": "__tuple__" | "TensorShape", "items": parts}:
                return parts and tuple(self.mended(parts))
            case {"class_name": "__tensor__" | "__numpy__", "config": {"value": value, "dtype": dtype}}:
                return _constant(value, dtype)
            case {"type": "ndarray", "value": value}:
                return _constant(value) if isinstance(value, list) else _constant(value).item()
            case {"class_name": "function", "config": str(name)}:
                return self._known_as(item) or name
            case {"class_name": str(), "config": dict() | list()}:
                return self._entry(item)
            case {"class_name": dict()}:  # mending could make a name of it, which safe mode has not seen
                raise Unloadable(DAMAGED)
        return {key: self.mended(value) for key, value in item.items()}

    def _known_as(self, entry: Config) -> str | None:
        """The name under which the user has given the entry's class or function."""
        names = (entry.get("registered_name"), entry["class_name"])
        return next((name for name in names if name in self._custom), None)

    def _entry(self, entry: Config) -> Config:
        rest = {key: value for key, value in entry.items() if key != "config"}
        if self._needs_keras3(entry):
            return self._for_keras3(entry, self.mended(rest))
        kind, config = entry["class_name"], self.mended(entry["config"])
        if isinstance(config, list):  # a Sequential, up to Keras 2.2.2
            config = {"layers": config}
        for key, value in config.items():
            if key.endswith("activation") and isinstance(value, str):
                config[key] = self._activation(value)
        if "input_layers" in config:
            _count_calls_from_zero(config)
        if own := self._known_as(entry):
            kind = own
        else:
            kind, config = self._built_in(kind, config, entry)
        return {**self.mended(rest), "class_name": kind, "config": config}

    def _built_in(self, kind: str, config: Config, entry: Config) -> tuple[str, Config]:
        match kind:
            case "Sequential":
                shape = entry.get("build_config", {}).get("input_shape")
                return kind, {"name": None, "build_input_shape": shape} | config
            case "GRU" | "GRUCell":
                return kind, {"reset_after": False} | config  # before Keras 2.1.5 there was no other
            case "CuDNNLSTM" | "CuDNNGRU":  # which only a GPU runs. tf_keras converts their weights
                gates = {"reset_after": True} if kind == "CuDNNGRU" else {}
                return kind.removeprefix("CuDNN"), config | gates | {"recurrent_activation": "sigmoid"}
            case "UpSampling2D" if self._is_standalone and config.get("interpolation") == "bilinear":
                return LegacyUpSampling2D.__name__, config
            case "Merge" if config["mode"] == "concat":
                return "Concatenate", {"name": config["name"], "axis": config["concat_axis"]}
            case "Merge" if config["mode"] == "dot":
                return "Dot", {"name": config["name"], "axes": config["dot_axes"]}
            case "Merge" if config["mode"] in tuple(_MERGES):
                return _MERGES[config["mode"]], {"name": config["name"]}
            case "Lambda":
                return kind, self._lambda(config)
            case "TFOpLambda" | "SlicingOpLambda":
                self._allow(config["function"])
            case "TensorFlowOpLayer":
                self._allow(f"raw_ops.{config['node_def']['op']}")
                name = str(entry.get("name", config["name"])).removeprefix("tf_op_layer_")
                return kind, config | {"name": name, "constants": _typed_constants(config)}
            case _ if kind in _UNSAFE_LAYERS and self._safe_mode:
                raise unsafe(f"it holds a {kind} layer")
            case _ if kind in _LOOKUPS:
                raise Unloadable(
                    f"its {kind} layer reads a lookup table, which onnxcl cannot export.\n"
                    "Do the lookup before the model, and pass its result as an input."
                )
        return kind, config

    def _activation(self, name: str) -> Any:
        """A function of tf.nn is saved under its bare name, which Keras 3 knows and tf_keras does not."""
        if name in self._custom or hasattr(tf_keras.activations, name):
            return self._custom.get(name, name)
        return getattr(keras.activations, name.removesuffix("_v2"), name)

    def _allow(self, name: str) -> None:
        function = get_symbol_from_name(name)
        if function is None:
            raise Unloadable(f"it calls tf.{name}, which this TensorFlow lacks. Save the model as a SavedModel.")
        is_pure = _PURE_NAME.fullmatch(name) or _PURE_MODULE.fullmatch(function.__module__)
        if self._safe_mode and (not is_pure or name.endswith(_READS_A_FILE)):
            raise unsafe(f"it calls tf.{name}")

    def _lambda(self, config: Config) -> Config:
        settled = config | {"output_shape": None, "output_shape_type": "raw"}  # tracing shows the shape
        for key in ("function", "mask"):
            if key in config:
                settled |= {key: self._function(config, key), f"{key}_type": "raw"}
        return {key: value for key, value in settled.items() if not key.endswith("module")}

    def _function(self, config: Config, key: str) -> Any:
        stored, form = config[key], config.get(f"{key}_type", "raw")
        if (substitute := f"{config['name']}_{key}") in self._custom:
            return self._custom[substitute]
        if form == "function":
            if stored not in self._custom:
                raise ValueError(f"Unknown function: '{stored}'")
            return self._custom[stored]
        if form == "raw":
            return stored
        if self._safe_mode:
            raise unsafe(f"it holds Python code, in the Lambda layer '{config['name']}'")
        # The file holds the code without the names that it uses, so those that are customary are supplied.
        names = {"tf": tf, "np": np, "keras": tf_keras, "K": tf_keras.backend, "backend": tf_keras.backend}
        try:
            return func_load(tuple(stored), globs=names | self._custom)
        except (EOFError, ValueError, TypeError, SystemError) as error:
            raise Unloadable(
                f"the code of its Lambda layer '{config['name']}' was compiled by another version of Python.\n"
                f"Write the function again, and pass it as '{substitute}' in custom_objects= (--custom-objects)."
            ) from error

    def _needs_keras3(self, entry: Config) -> bool:
        """A wrapper uses more of its layer than a call, so it must come from the same Keras."""
        held = entries(entry) if entry["class_name"] in _WRAPPERS else [entry]
        holds_model = entry["class_name"] in _WRAPPERS and any(x["class_name"] in _MODELS for x in entries(entry))
        return not holds_model and any(_is_keras3_layer(self._custom.get(self._known_as(x) or "")) for x in held)

    def _for_keras3(self, entry: Config, rest: Config) -> Config:
        for inner in (inner for inner in entries(entry) if isinstance(inner["config"], dict)):
            if name := self._known_as(inner):
                inner.update(module=None, registered_name=name)
            elif hasattr(keras.layers, inner["class_name"]):
                inner.update(module="keras.layers", registered_name=None)
            for key, value in list(inner["config"].items()):
                if key.endswith("activation") and value == "hard_sigmoid":
                    inner["config"][key] = keras2_hard_sigmoid
                elif key == "time_major" and not value:
                    del inner["config"][key]
        settings = {
            "make": partial(keras.layers.deserialize, entry | {"compile_config": None}, self._custom),
            "saved_as": entry["class_name"],
            "name": entry["config"].get("name"),
        }
        if shape := entry["config"].pop("batch_input_shape", None):
            settings["batch_input_shape"] = shape
        return rest | {"class_name": Keras3Layer.__name__, "config": settings}


def _constant(value: Any, dtype: str | None = None) -> Any:
    """An array of objects could hold a layer that safe mode has not seen."""
    array = np.array(value, dtype)
    if array.dtype.hasobject:
        raise Unloadable(DAMAGED)
    return array


def _is_keras3_layer(item: Any) -> bool:
    return isinstance(item, type) and issubclass(item, keras.Layer)


def _typed_constants(config: Config) -> dict[str, Any]:
    """The file has them as plain numbers, which tf_keras would take for float32 or int32."""
    attributes = config["node_def"].get("attr", {})
    types = []
    for argument in op_def_registry.get(config["node_def"]["op"]).input_arg:
        named = attributes.get(argument.type_attr, {}).get("type")
        number = getattr(types_pb2, named) if named else argument.type
        types += [number] * int(attributes.get(argument.number_attr, {}).get("i", 1))
    constants = config.get("constants") or {}
    return {
        index: np.array(value, tf.as_dtype(types[int(index)]).as_numpy_dtype) if types[int(index)] else value
        for index, value in constants.items()
    }


def _count_calls_from_zero(config: Config) -> None:
    """Some releases count a nested model's calls from 1. tf_keras waits for ever for a call that never comes."""
    calls = {entry["name"]: entry["inbound_nodes"] for entry in config["layers"]}
    references = list(_references([*calls.values(), config["output_layers"]], calls))
    last: dict[str, int] = {}
    for name, call, *_ in references:
        last[name] = max(call, last.get(name, 0))
    for reference in references:
        reference[1] -= max(0, last[reference[0]] + 1 - max(1, len(calls[reference[0]])))

    made = {name: 0 if nodes else 1 for name, nodes in calls.items()}  # an input is there without a call
    while waiting := [name for name, nodes in calls.items() if made[name] < len(nodes)]:
        before = sum(made.values())
        for name in waiting:
            if all(0 <= call < made[source] for source, call, *_ in _references(calls[name][made[name]], calls)):
                made[name] += 1
        if sum(made.values()) == before:
            raise Unloadable(f"it is damaged: the inputs of the layer '{waiting[0]}' are missing. Save it again.")


def _references(item: Any, layers: Mapping[str, Any]) -> Iterator[list[Any]]:
    """Each [layer, call, output], perhaps with the keywords of the call that takes it."""
    match item:
        case [str(name), int(), int(), *_] if name in layers:
            yield item
    if isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _references(part, layers)
