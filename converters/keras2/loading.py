"""Reading Keras 2's files with tf_keras, which computes what Keras 2 did where Keras 3 would differ."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any
from unittest import mock

import keras
import numpy as np
import tf_keras
from keras.src.legacy.saving import legacy_h5_format
from tf_keras.src.engine import functional
from tf_keras.src.saving.legacy import hdf5_format, serialization
from tf_keras.src.saving.legacy.saved_model.utils import keras_option_scope
from tf_keras.src.saving.serialization_lib import SafeModeScope
from tf_keras.src.utils.generic_utils import to_snake_case

from onnxcl.converters.keras.saved import KerasFile, Unloadable, text
from onnxcl.converters.keras2.config import Mender
from onnxcl.converters.keras2.layers import Keras3Layer, LegacyUpSampling2D

_MEMBERS = ("layers", "_layer_checkpoint_dependencies")  # a model's layers in an archive; the latter up to Keras 2.13
_CONVOLUTIONS = tuple(
    getattr(tf_keras.layers, name) for name in ("Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "ConvLSTM2D")
)


def load_keras2(file: KerasFile, custom: Mapping[str, Any], safe_mode: bool) -> Any:
    """A tf_keras model, unless the file's model is of a class of the user's that is written for Keras 3."""
    mender = Mender(custom, file.version, safe_mode)
    config = mender.mended(file.config)
    if config["class_name"] == Keras3Layer.__name__:
        model = config["config"]["make"]()
    else:
        with SafeModeScope(safe_mode):  # tf_keras has one of its own
            model = _built(config, mender.keras2_objects())
    try:
        if file.is_archive:
            _restore_archived(model, file.weights)
        else:
            _restore_hdf5(model, file.weights)
    except Exception as error:
        raise Unloadable(
            "its weights are damaged, or do not fit its layers. Copy it again, and check any custom_objects."
        ) from error
    return model


def _built(config: Any, custom: Mapping[str, Any]) -> Any:
    own = {kind.__name__: kind for kind in (Keras3Layer, LegacyUpSampling2D)}
    # The layers are named for the sake of users' classes that hold some.
    built_in = {name: kind for name, kind in vars(tf_keras.layers).items() if isinstance(kind, type)}
    with (
        # In this scope names are looked up among Keras's and the user's alone, and no module is imported.
        keras_option_scope(save_traces=False, in_tf_saved_model_scope=True),
        tf_keras.saving.custom_object_scope({**built_in, **custom, **own}),
        # Each nested model would open a scope of its own, and forget which layers are shared.
        serialization.SharedObjectLoadingScope(),
        mock.patch.object(serialization, "SharedObjectLoadingScope", contextlib.nullcontext),
        mock.patch.object(functional, "_should_skip_first_node", lambda _: False),  # all calls are counted from 0
    ):
        model = tf_keras.layers.deserialize(config, use_legacy_format=True)
    if not model.built and config.get("build_config"):  # a subclassed one
        model.build_from_config(config["build_config"])
    return model


def _restore_hdf5(model: Any, weights: Any) -> None:
    if isinstance(model, keras.Layer):
        legacy_h5_format.load_weights_from_hdf5_group(weights, model)
        return
    hdf5_format.load_weights_from_hdf5_group(weights, model)
    if text(weights.attrs.get("backend")) == "theano":  # whose convolutions mirror their kernels
        for layer in (layer for layer in model._flatten_layers() if isinstance(layer, _CONVOLUTIONS)):
            for kernel in (weight for weight in layer.weights if weight.shape.rank > 2):
                kernel.assign(np.flip(kernel.numpy(), tuple(range(kernel.shape.rank - 2))))


def _restore_archived(model: Any, weights: Any) -> None:
    """Releases differ in how they name an archive's groups, and each reads only its own. This follows the file."""
    tree: dict[str, Any] = {}

    def add(path: str, item: Any) -> None:
        *folders, last = re.split(r"[/\\]", path)  # Windows wrote backslashes
        if last == "vars":
            branch = tree
            for name in folders:
                branch = branch.setdefault(name, {})
            branch[last] = item

    weights.visititems(add)
    restored: set[int] = set()
    _restore(model, tree, restored)
    for layer in (inner for outer in model._flatten_layers() for inner in _unwrapped(outer)._flatten_layers()):
        if id(_unwrapped(layer)) not in restored:
            _unwrapped(layer).load_own_variables({})  # which fails if it has any
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()


def _restore(layer: Any, tree: Mapping[str, Any], restored: set[int]) -> None:
    layer = _unwrapped(layer)
    restored.add(id(layer))
    layer.load_own_variables(tree.get("vars", {}))
    parts = {name: getattr(layer, "layers" if name in _MEMBERS else name, None) for name in tree if name != "vars"}
    for name, part in parts.items():
        if _is_layer(part):
            _restore(part, tree[name], restored)
    # A layer is saved once, so a list lacks those that were saved elsewhere. The others are numbered by class.
    for name in sorted(parts, key=lambda name: name in _MEMBERS):
        if isinstance(members := parts[name], list | tuple | dict):
            groups = sorted(tree[name], key=lambda group: (len(group), group))
            for member in members.values() if isinstance(members, dict) else members:
                if _is_layer(member) and id(_unwrapped(member)) not in restored:
                    kind = to_snake_case(member.saved_as if isinstance(member, Keras3Layer) else type(member).__name__)
                    if group := next((x for x in groups if re.fullmatch(rf"{kind}(_\d+)?", x)), None):
                        groups.remove(group)
                        _restore(member, tree[name][group], restored)


def _is_layer(item: Any) -> bool:
    return isinstance(item, keras.Layer | tf_keras.layers.Layer)


def _unwrapped(layer: Any) -> Any:
    return layer.inner if isinstance(layer, Keras3Layer) else layer
