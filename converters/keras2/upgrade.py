"""A model of Keras 2 as one of Keras 3, which is what onnxcl trains."""

import inspect
import warnings
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from tf_keras.src.engine.keras_tensor import KerasTensor
from tf_keras.src.layers.merging.base_merge import _Merge
from tf_keras.src.saving.legacy.saved_model.utils import keras_option_scope

from onnxcl.converters.keras.saved import Config, Unloadable
from onnxcl.converters.keras2.activations import keras2_hard_sigmoid
from onnxcl.converters.keras2.layers import Keras3Layer, call_keras3
from onnxcl.converters.keras2.masked_layers import SEQUENCE_LAYERS, Keras2Merge
from onnxcl.converters.keras2.masks import agree, has_masks, padded_inputs, results_of

# Settings that Keras 3 has dropped from some layers: those without effect, and those with a neutral value.
_WITHOUT_EFFECT = (
    *("kernel_initializer", "kernel_regularizer", "kernel_constraint", "rng_type", "implementation"),
    *("query_shape", "key_shape", "value_shape", "input_length", "batch_input_shape"),
)
_NEUTRAL = {"noise_shape": None, "groups": 1, "time_major": False, "softmax_robust_masking": False, "sparse": False}
_RESIZING_AT_RANDOM = ("RandomHeight", "RandomWidth")


def upgraded(model: Any) -> Any:
    """Of Keras 3's own layers wherever those serve, so that Keras alone can load it once it is saved."""
    if not has_masks(model):
        return _with_weights(model, keeps_masks=False)
    try:
        expected = results_of(model, inputs := padded_inputs(model))
    except (tf.errors.OpError, ValueError):  # it needs inputs of certain sizes or values
        return _with_weights(model, keeps_masks=True)
    for keeps_masks in (False, True):
        with warnings.catch_warnings(action="ignore"):  # of masks that a discarded copy drops
            copy = _with_weights(model, keeps_masks)
            if agree(results_of(copy, inputs), expected):
                return copy
    raise Unloadable(
        "Keras 3, with which onnxcl trains, would mask its padded sequences otherwise than Keras 2 did.\n"
        "Convert the model to ONNX, and train that."
    )


def _with_weights(model: Any, keeps_masks: bool) -> Any:
    copies: dict[Any, Any] = {}
    with keras_option_scope(save_traces=False, in_tf_saved_model_scope=True):  # for settings that name no module
        if keeps_masks:
            _copy_masked_layers(model, copies)
        result = _copy(model, copies)
    for old, new in copies.items():
        holds_model = any(isinstance(layer, tf_keras.Model) for layer in old._flatten_layers())
        if new.weights and not holds_model and not isinstance(old, Keras3Layer):
            new.set_weights(old.get_weights())
            if hasattr(new, "finalize_state"):
                new.finalize_state()
    return result


def _copy_masked_layers(model: Any, copies: dict[Any, Any]) -> None:
    """Inner layers come first, since a wrapper takes their copies."""
    for old in (layer for layer in reversed(list(model._flatten_layers())) if layer.inbound_nodes):
        if isinstance(old, _Merge):
            copies[old] = Keras2Merge(_layer(old, copies), name=_valid(old.name))
        elif type(old).__name__ in SEQUENCE_LAYERS:
            copies[old] = _layer(old, copies, SEQUENCE_LAYERS[type(old).__name__])


def _copy(old: Any, copies: dict[Any, Any]) -> Any:
    if old not in copies:
        if isinstance(old, tf_keras.Sequential):
            layers = [_copy(x, copies) for x in old.layers if not isinstance(x, tf_keras.layers.InputLayer)]
            copies[old] = keras.Sequential([*map(_input, old.inputs or []), *layers], name=_valid(old.name))
        elif getattr(old, "_is_graph_network", False):
            copies[old] = _functional(old, copies)
        else:
            copies[old] = _layer(old, copies)
    return copies[old]


def _input(tensor: Any) -> Any:
    name = _valid(tensor._keras_history.layer.name)
    return keras.Input(batch_shape=tensor.shape.as_list(), dtype=tensor.dtype.name, name=name)


def _functional(old: Any, copies: dict[Any, Any]) -> Any:
    tensors = {id(tensor): _input(tensor) for tensor in old.inputs}

    def renewed(nest: Any) -> Any:
        return tf.nest.map_structure(lambda x: tensors[id(x)] if isinstance(x, KerasTensor) else x, nest)

    for depth in sorted((depth for depth in old._nodes_by_depth if depth >= 0), reverse=True):  # the others add losses
        for node in (node for node in old._nodes_by_depth[depth] if not node.is_input):
            layer, (inputs, keywords) = _copy(node.layer, copies), renewed((node.call_args[0], node.call_kwargs))
            if isinstance(layer, _Keras2Layer):
                results = layer.bind(inputs, keywords, node.outputs)
            else:
                results = call_keras3(layer, inputs, keywords)
            tensors.update(zip(map(id, tf.nest.flatten(node.outputs)), tf.nest.flatten(results), strict=True))
    return keras.Model(renewed(old.input), renewed(old.output), name=_valid(old.name))


def _layer(old: Any, copies: dict[Any, Any], subclass: Any = None) -> Any:
    kind, name = type(old).__name__, _valid(old.name)
    if isinstance(old, Keras3Layer):
        return old.inner
    if kind == "Lambda":
        return keras.layers.Lambda(old.function, mask=old.mask, arguments=dict(old.arguments), name=name)
    if kind == "ThresholdedReLU":
        return keras.layers.ReLU(threshold=float(old.theta), name=name)
    if kind in _RESIZING_AT_RANDOM:
        return keras.layers.Identity(name=name)
    built_in = getattr(keras.layers, kind, None) if type(old).__module__.startswith("tf_keras.") else None
    if built_in is None and not old.weights:
        return _Keras2Layer(old, name)
    if built_in is None or getattr(old, "time_major", False):
        raise Unloadable(
            f"Keras 3, with which onnxcl trains, has no layer like '{old.name}' ({kind}).\n"
            "Convert the model to ONNX, and train that."
        )
    built_in = subclass or built_in
    config = _settings(old, built_in)
    inner = [key for key in ("layer", "backward_layer", "cell", "cells") if config.get(key)]
    for key in inner:
        held = getattr(old, key)
        config[key] = [_copy(cell, copies) for cell in held] if key == "cells" else _copy(held, copies)
    if not inner:
        return built_in.from_config(config)
    # Bidirectional copies its layer by way of the names of its functions.
    parts = config["layer"]._flatten_layers() if kind == "Bidirectional" else []
    functions = [value for part in parts for key, value in vars(part).items() if key.endswith("activation")]
    with keras.saving.custom_object_scope({function.__name__: function for function in functions}):
        return built_in(**config)


def _settings(old: Any, kind: type) -> Config:
    accepted = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    config = {
        key: value
        for key, value in old.get_config().items()
        if key in accepted or not (key in _WITHOUT_EFFECT or (key, value) in _NEUTRAL.items())
    }
    if not old.weights:
        config.pop("trainable", None)  # which some of these layers do not take
    for key in (key for key in config if key.endswith("activation")):
        function = getattr(old, key)
        if function is tf_keras.activations.hard_sigmoid:
            config[key] = keras2_hard_sigmoid
        elif not function.__module__.startswith("tf_keras."):
            config[key] = function
    if isinstance(axis := config.get("axis"), list):
        config["axis"] = axis[0] if len(axis) == 1 else list(axis)
    return config | {"name": _valid(old.name)}


class _Keras2Layer(keras.Layer):  # type: ignore[misc]
    """One without weights that Keras 3 lacks: mostly a function of TensorFlow's that was called on Keras's tensors."""

    def __init__(self, layer: Any, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self._apply: Any = lambda inputs: layer(inputs)
        self._call_old: Any = lambda inputs, keywords: layer(inputs, **keywords)

    def bind(self, inputs: Any, keywords: Config, results: Any) -> Any:
        """Keras 3 takes only tensors as a layer's inputs, so the other arguments are kept here."""
        leaves = tf.nest.flatten((inputs, keywords))

        def apply(tensors: list[Any]) -> Any:
            given = iter(tensors)
            values = [next(given) if isinstance(leaf, keras.KerasTensor) else leaf for leaf in leaves]
            return self._call_old(*tf.nest.pack_sequence_as((inputs, keywords), values))

        self._apply = apply
        # Keras 2 knows more of their shapes, since it follows the values of tf.shape from layer to layer.
        self.compute_output_spec = lambda *_: tf.nest.map_structure(
            lambda x: keras.KerasTensor(x.shape, x.dtype.name), results
        )
        return self([leaf for leaf in leaves if isinstance(leaf, keras.KerasTensor)])

    def call(self, tensors: Any) -> Any:
        return self._apply(tensors)


def _valid(name: str) -> str:
    """Keras 3 forbids the slashes of names such as "conv1/bn"."""
    return name.replace("/", "_")
