"""A Keras layer whose work is done on a device."""

from collections.abc import Mapping
from typing import Any, Self

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from onnxcl.bridges.tensorflow.function import DeviceFunction
from onnxcl.errors import InputError, UnsupportedError
from onnxcl.runtime.opencl.device import Device


class DeviceLayer(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, layer: Any, options: Mapping[str, Any], **keywords: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise InputError(f"keras_layer takes a Keras layer or model, not {type(layer).__name__}.")
        super().__init__(**{"name": layer.name, **keywords})  # compile() finds a loss by its output's name
        self.layer, self._options = layer, dict(options)
        self._trainable = layer.trainable  # the setter would unfreeze the layers inside
        self.autocast = self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.supports_masking = True
        self.supports_jit = False  # XLA cannot call Python
        self._run = DeviceFunction(self._inner_call, dict(options))

    def build(self, *shapes: Any, **named: Any) -> None:
        """The layer inside builds itself when it is first called or traced."""

    def compute_output_spec(self, inputs: Any, *others: Any, training: Any = None, **keywords: Any) -> Any:
        return self.layer(inputs, *others, **_with_training(keywords, training))

    def call(self, inputs: Any, *others: Any, training: Any = None, **keywords: Any) -> Any:
        if in_symbolic_scope():  # Keras only wants the shapes
            return self.compute_output_spec(inputs, *others, training=training, **keywords)
        if in_stateless_scope():
            raise UnsupportedError("A layer on the device cannot be called statelessly. Call its .layer instead.")
        arguments = keras.tree.map_structure(_as_tensor, ((inputs, *others), _with_training(keywords, training)))
        trainable = tuple(x.trainable for x in (*self.layer._flatten_layers(), *self.layer.variables))
        outputs, masks, logits, losses = self._run(arguments, _masks(arguments), trainable)
        _set_masks(outputs, masks)
        for leaf, found in zip(keras.tree.flatten(outputs), logits, strict=True):
            if found is not None:
                leaf._keras_logits = found
        for loss in losses:
            self.add_loss(loss)
        return outputs

    def _set_mask_metadata(self, inputs: Any, outputs: Any, previous_mask: Any) -> None:
        """The layer inside has decided already."""

    def _inner_call(self, arguments: Any, masks: list[Any], trainable: tuple[bool, ...]) -> Any:
        """Passes on the masks, logits and losses that Keras keeps beside tensors. A change of `trainable` retraces."""
        _set_masks(arguments, masks)
        earlier = [(layer, list(layer._losses)) for layer in self.layer._flatten_layers()]
        positional, keywords = arguments
        outputs = self.layer(*positional, **keywords)
        losses = []
        for layer, own in earlier:
            losses += layer._losses[len(own) :]
            layer._losses[:] = own
        logits = [getattr(leaf, "_keras_logits", None) for leaf in keras.tree.flatten(outputs)]
        return outputs, _masks(outputs), logits, losses

    def get_config(self) -> dict[str, Any]:
        options = {name: value.name if isinstance(value, Device) else value for name, value in self._options.items()}
        return {"name": self.name, "layer": keras.saving.serialize_keras_object(self.layer), "options": options}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["layer"]), config["options"], name=config["name"])


keras.saving.register_keras_serializable("onnxcl", "keras_layer")(DeviceLayer)


def _with_training(keywords: dict[str, Any], training: Any) -> dict[str, Any]:
    return keywords if training is None else {**keywords, "training": training}


def _as_tensor(value: Any) -> Any:
    is_array = hasattr(value, "__array__") and not keras.ops.is_tensor(value)
    return keras.ops.convert_to_tensor(value) if is_array else value


def _masks(nest: Any) -> list[Any]:
    return [get_keras_mask(leaf) if keras.ops.is_tensor(leaf) else None for leaf in keras.tree.flatten(nest)]


def _set_masks(nest: Any, masks: list[Any]) -> None:
    for leaf, mask in zip(keras.tree.flatten(nest), masks, strict=True):
        if mask is not None:
            set_keras_mask(leaf, mask)
