"""Handling a model without serialising its weights, since protobuf cannot write more than 2 GB."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx.inliner

from onnxcl.plan.container import Container

_LARGE = 1024  # elements: shape inference reads the contents of smaller tensors


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers and attributes, however deeply nested."""
    yield from _graph_tensors(model.graph)
    for function in model.functions:
        yield from _node_tensors(function.node)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graph_tensors(graph)


def outline(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, onnx.TensorProto]]:
    """A copy in which each large tensor is said to lie elsewhere, and those tensors by that location."""
    large: dict[str, onnx.TensorProto] = {}

    def copy(source: Any, target: Any) -> None:
        if isinstance(source, onnx.TensorProto) and _is_large(source):
            target.MergeFrom(onnx.TensorProto(name=source.name, data_type=source.data_type, dims=source.dims))
            target.data_location = onnx.TensorProto.EXTERNAL
            large[target.external_data.add(key="location", value=f"#{len(large)}").value] = source
        elif isinstance(source, onnx.NodeProto) and not any(map(_is_large, _node_tensors([source]))):
            target.CopyFrom(source)
        elif isinstance(source, onnx.ModelProto | onnx.GraphProto | onnx.NodeProto | onnx.AttributeProto):
            target.SetInParent()
            for field, value in source.ListFields():
                if isinstance(value, str | bytes | int | float):
                    setattr(target, field.name, value)
                elif field.message_type is None:
                    getattr(target, field.name).extend(value)
                elif hasattr(value, "ListFields"):
                    copy(value, getattr(target, field.name))
                else:
                    for item in value:
                        copy(item, getattr(target, field.name).add())
        else:
            target.CopyFrom(source)

    result = onnx.ModelProto()
    copy(model, result)
    return result, large


def _is_large(tensor: onnx.TensorProto) -> bool:
    return bool(math.prod(tensor.dims) > _LARGE)


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    light, large = outline(model)
    result = onnx.inliner.inline_local_functions(light)
    for tensor in tensors_in(result):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            name = tensor.name
            tensor.CopyFrom(large[tensor.external_data[0].value])
            tensor.name = name
    return result


def model_blocks(model: onnx.ModelProto) -> Iterator[tuple[str, bytes]]:
    """A model as a container's blocks: its outline, and each large tensor's raw data, or else the whole tensor."""
    light, large = outline(model)
    for tensor in tensors_in(light):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = tensor.external_data[0]
            if (whole := large[place.value]).HasField("raw_data"):
                place.key = "raw_data"
            yield place.value, whole.raw_data if place.key == "raw_data" else whole.SerializeToString()
    yield "model", light.SerializeToString()


def model_from(container: Container) -> onnx.ModelProto:
    model: onnx.ModelProto = onnx.ModelProto.FromString(container.read("model").tobytes())
    for tensor in tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = tensor.external_data.pop()
            tensor.ClearField("data_location")
            if place.key == "raw_data":
                tensor.raw_data = container.read(place.value).tobytes()
            else:
                tensor.ParseFromString(container.read(place.value).tobytes())
    return model
