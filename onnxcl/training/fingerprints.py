"""Telling a model from another of the same shapes, so that `fit` resumes no checkpoint but its own.

Checkpoints keep these fingerprints, so a change to how they are made needs a new version of that format.
"""

import hashlib
import inspect
import json
import warnings
import zlib
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np
import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.importer.model import weights_of

_INCIDENTAL = ("name", "seed", "trainable", "shared_object_id")  # of a Keras config


def of_onnx(proto: onnx.ModelProto, loss: Any) -> str:
    """Covers what the outputs are computed from, but not names, metadata or node order, which vary by export."""
    known = {tensor.name: _of_array(weights_of(tensor)) for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        settings = sorted(zlib.crc32(attribute.SerializeToString()) for attribute in node.attribute)
        digest = _digest(node.op_type, settings, [known.get(name, name) for name in node.input])
        known |= {name: f"{digest} {number}" for number, name in enumerate(node.output) if name}
    return _digest([known.get(value.name) for value in proto.graph.output], loss)


def of_keras_weights(model: Any, is_from_file: bool) -> str:
    """Covers only the weights that were loaded, since a program draws the others anew in each run."""
    layers = [] if is_from_file else model._flatten_layers()
    own = ((layer, x) for layer in layers for x in (*layer._trainable_variables, *layer._non_trainable_variables))
    drawn = {id(weight) for layer, weight in own if _may_be_drawn(layer, weight)}
    return _digest(sorted(_of_array(x.numpy()) for x in model.weights if id(x) not in drawn))


def of_module(module: Any, weights: Mapping[str, Data], loss: Any) -> str:
    """Of a PyTorch module: its layers' classes and plain numbers, its weights, and its loss."""

    def layers(root: Any) -> list[Any]:
        return [
            (type(part).__name__, {key: x for key, x in vars(part).items() if type(x) in (int, float)})
            for part in root.modules()
        ]

    described = layers(loss) if hasattr(loss, "modules") else _described(loss)
    return _digest(layers(module), [_of_array(x) for x in weights.values()], described)


def with_keras_layers(fingerprint: str, model: Any) -> str:
    compiled = getattr(model, "_compile_loss", None)
    loss = getattr(model, "loss", None), getattr(compiled, "_user_loss_weights", None)
    with warnings.catch_warnings(action="ignore"):  # that a lambda cannot be saved safely
        return _digest(fingerprint, _described(model), _described(loss))


def with_changes(fingerprint: str, before: Mapping[str, Data], after: Mapping[str, Data]) -> str:
    """Adds the weights that the user has set since. Integer ones are left out: they are the states of generators."""
    changed = [x for name, x in after.items() if x.dtype.kind == "f" and not np.array_equal(x, before[name])]
    return _digest(fingerprint, sorted(map(_of_array, changed))) if changed else fingerprint


def _may_be_drawn(layer: Any, weight: Any) -> bool:
    """Keras's initializers fix their seed when they are made, so a second call gives the same, up to a factor."""
    initializer: Any = getattr(layer, f"{weight.name.removesuffix('_kernel')}_initializer", None)
    if not _is_of_keras(initializer):
        return type(layer).__name__ != "Normalization"  # which is adapted
    if not hasattr(initializer, "seed"):
        return False
    if not isinstance(initializer.seed, int) or (weight.name == "bias" and getattr(layer, "unit_forget_bias", False)):
        return True
    again, values = initializer(weight.shape, dtype=weight.dtype).numpy(), weight.numpy()
    return np.array_equal(again > 0, values > 0) and np.allclose(again * values.max(), values * again.max(), 1e-4, 1e-7)


def _described(x: Any) -> Any:
    """A layer, a loss or a part of their settings as JSON, without what changes from one process to the next."""
    if isinstance(x, Mapping):
        # Layers and lambdas are described from the objects: their saved forms hold names and line numbers.
        if x.get("class_name") == "__lambda__" or ("class_name" in x and "trainable" in x.get("config", ())):
            return None
        return {str(key): _described(item) for key, item in x.items() if key not in _INCIDENTAL}
    if isinstance(x, list | tuple):
        return list(map(_described, x))
    if isinstance(x, np.ndarray | np.generic):
        return _of_array(np.asarray(x))
    if isinstance(x, CodeType):
        return x.co_code.hex(), x.co_names, _described([item for item in x.co_consts if not isinstance(item, str)])
    if inspect.isfunction(x) and not _is_of_keras(x):
        x = inspect.unwrap(x)
        captured = inspect.getclosurevars(x).nonlocals.values()
        return _described([x.__code__, x.__defaults__, [item for item in captured if isinstance(item, int | float)]])
    if hasattr(x, "_nodes_by_depth"):
        return list(_wiring(x))
    if inspect.isclass(x) or not hasattr(x, "get_config"):
        return x
    try:
        config = x.get_config()
    except (NotImplementedError, TypeError):
        config = None
    members = [*(getattr(type(x), name, None) for name in ("call", "compute_loss", "train_step")), *vars(x).values()]
    functions = [item for item in members if inspect.isfunction(item) and not _is_of_keras(item)]
    inner = list(x._flatten_layers(include_self=False, recursive=False)) if hasattr(x, "_flatten_layers") else []
    return type(x).__name__, _described([config, functions, inner])


def _wiring(model: Any) -> Iterator[Any]:
    """Each call in a functional model, with numbers for the tensors that it reads."""
    import keras

    nodes = [node for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for node in level]
    numbers = {id(x): f"tensor {n}" for n, x in enumerate(x for node in nodes for x in node.outputs)}
    for node in nodes:
        arguments = keras.tree.flatten([node.arguments.args, node.arguments.kwargs])
        yield _described([node.operation, [numbers.get(id(x), x) for x in arguments]])
    yield [numbers.get(id(x)) for x in (*model.inputs, *model.outputs)]


def _is_of_keras(x: Any) -> bool:
    return str(getattr(x, "__module__", "")).startswith(("keras.", "tensorflow."))


def _of_array(values: Data) -> str:
    content = np.ascontiguousarray(values.astype(str) if values.dtype == object else values)
    return f"{values.shape} {zlib.crc32(content.reshape(-1).view(np.uint8).data)}"


def _digest(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=lambda x: getattr(x, "__name__", type(x).__name__))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
