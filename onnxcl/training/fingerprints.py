"""Telling a model from another of the same shapes, so that `fit` resumes no checkpoint but its own.

Checkpoints keep these fingerprints, so a change to how they are made needs a new version of that format.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from onnxcl.graph.dtypes import Data
from onnxcl.operators.model import weights_of


def of_onnx(proto: onnx.ModelProto, loss: Any) -> str:
    """Of what the outputs are computed from. Names, notes and the order of nodes may change with each export."""
    known = {tensor.name: _of_array(weights_of(tensor)) for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        settings = sorted(zlib.crc32(attribute.SerializeToString()) for attribute in node.attribute)
        step = _digest(node.op_type, settings, [known.get(name, name) for name in node.input])
        known |= {name: f"{step} {number}" for number, name in enumerate(node.output) if name}
    return _digest([known.get(value.name) for value in proto.graph.output], loss)


def of_keras(model: Any, is_from_file: bool) -> str:
    """A program draws its kernels anew in each run. Biases and gains start as constants, unless they were loaded."""
    weights = [x for x in model.weights if is_from_file or x.name in ("bias", "beta", "gamma")]
    return _digest(list(_layers(model)), [_of_array(x.numpy()) for x in weights], getattr(model, "loss", None))


def _layers(model: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    for layer in model.layers:
        if hasattr(layer, "layers"):
            yield from _layers(layer)
            continue
        try:
            config = layer.get_config()
        except NotImplementedError:
            config = {}
        settings = {key: x for key, x in config.items() if isinstance(x, str | int | float | tuple)}
        yield type(layer).__name__, {key: x for key, x in settings.items() if key not in ("name", "seed", "trainable")}


def _of_array(values: Data) -> str:
    content = np.ascontiguousarray(values.astype(str) if values.dtype == object else values)
    return f"{values.shape} {zlib.crc32(content.reshape(-1).view(np.uint8).data)}"


def _digest(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=lambda x: getattr(x, "__name__", type(x).__name__))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
