"""Handling a model without serialising its weights, since protobuf cannot write more than 2 GB."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxcl.storage.container import Container

_LARGE = 1024  # elements: shape inference reads the contents of smaller tensors


def graphs_of(attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    return [graph for item in attributes for graph in (*[item.g] * item.HasField("g"), *item.graphs)]


def graphs_in(model: onnx.ModelProto) -> Iterator[tuple[onnx.GraphProto | onnx.FunctionProto, int]]:
    """The graph, the functions and all of their subgraphs, each with its depth."""
    return _nested([model.graph, *model.functions])


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that a runtime might read, whatever its attribute says of its own type."""
    return _tensors([model.graph, *model.functions])


def _attributes(owner: Any) -> list[onnx.AttributeProto]:
    nodes = [owner] if isinstance(owner, onnx.NodeProto) else owner.node
    return [*(item for node in nodes for item in node.attribute), *getattr(owner, "attribute_proto", ())]


def _nested(owners: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    found = [(owner, 0) for owner in owners]
    for owner, depth in found:
        yield owner, depth
        found += [(graph, depth + 1) for graph in graphs_of(_attributes(owner))]


def _tensors(owners: Iterable[Any]) -> Iterator[onnx.TensorProto]:
    for owner, _ in _nested(owners):
        yield from getattr(owner, "initializer", ())
        sparse = list(getattr(owner, "sparse_initializer", ()))
        for item in _attributes(owner):
            yield from (*[item.t] * item.HasField("t"), *item.tensors)
            sparse += (*[item.sparse_tensor] * item.HasField("sparse_tensor"), *item.sparse_tensors)
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def outline(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, onnx.TensorProto]]:
    """A copy in which each large tensor is said to lie elsewhere, and those tensors by that location."""
    large: dict[str, onnx.TensorProto] = {}

    def copy(source: Any, target: Any) -> None:
        if isinstance(source, onnx.TensorProto) and _is_large(source):
            target.MergeFrom(onnx.TensorProto(name=source.name, data_type=source.data_type, dims=source.dims))
            target.data_location = onnx.TensorProto.EXTERNAL
            large[target.external_data.add(key="location", value=f"#{len(large)}").value] = source
        elif isinstance(source, onnx.NodeProto) and not any(map(_is_large, _tensors([source]))):
            target.CopyFrom(source)
        elif isinstance(source, onnx.ModelProto | onnx.GraphProto | onnx.NodeProto | onnx.AttributeProto):
            target.SetInParent()
            for field, value in source.ListFields():
                if isinstance(value, bytes) and field.type == field.TYPE_STRING:  # a remark that is no UTF-8
                    setattr(target, field.name, value.decode(errors="replace"))
                elif isinstance(value, str | bytes | int | float):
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
    try:
        return _joined(container)
    except DecodeError:
        raise container.damaged() from None


def _joined(container: Container) -> onnx.ModelProto:
    model: onnx.ModelProto = onnx.ModelProto.FromString(container.read("model").tobytes())
    for tensor in tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = tensor.external_data.pop() if tensor.external_data else onnx.StringStringEntryProto()
            tensor.ClearField("data_location")
            if place.key == "raw_data":
                tensor.raw_data = container.read(place.value).tobytes()
            else:
                tensor.ParseFromString(container.read(place.value).tobytes())
    return model
