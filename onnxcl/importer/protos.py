"""Handling a model without serialising its weights, since protobuf cannot write more than 2 GB."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxcl.storage.container import Container

_LARGE = 1024  # elements: shape inference reads the contents of smaller tensors


def graphs_of(attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    return [graph for item in attributes for graph in ([item.g, *item.graphs] if item.HasField("g") else item.graphs)]


def graphs_in(model: onnx.ModelProto) -> Iterator[tuple[onnx.GraphProto | onnx.FunctionProto, int]]:
    """The graph, the functions and all of their subgraphs, each with its depth."""
    return _nested([model.graph, *model.functions])


def nodes_in(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for graph, _ in graphs_in(model) for node in graph.node)


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def tensors_in(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor that a runtime might read, whatever its attribute says of its own type."""
    return _tensors([model.graph, *model.functions])


def _attributes(owner: Any) -> list[onnx.AttributeProto]:
    nodes = [owner] if isinstance(owner, onnx.NodeProto) else owner.node
    # A slice is far quicker than protobuf's own iteration.
    return [item for node in nodes[:] for item in node.attribute[:]] + list(getattr(owner, "attribute_proto", ()))


def _nested(owners: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    found = [(owner, 0) for owner in owners]
    for owner, depth in found:  # breadth first: the list grows meanwhile
        yield owner, depth
        found += [(graph, depth + 1) for graph in graphs_of(_attributes(owner))]


def _tensors(owners: Iterable[Any]) -> Iterator[onnx.TensorProto]:
    found = list(owners)
    for owner in found:  # the list grows meanwhile
        yield from getattr(owner, "initializer", ())
        sparse = list(getattr(owner, "sparse_initializer", ()))
        for item in _attributes(owner):
            for field, value in item.ListFields():
                if field.message_type is not None:
                    values = [value] if hasattr(value, "ListFields") else value
                    yield from (x for x in values if isinstance(x, onnx.TensorProto))
                    sparse += (x for x in values if isinstance(x, onnx.SparseTensorProto))
                    found += (x for x in values if isinstance(x, onnx.GraphProto))
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def outline(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, onnx.TensorProto]]:
    """A copy of the model with each large tensor marked as external data, and those tensors by their location."""
    large: dict[str, onnx.TensorProto] = {}

    def copy(source: Any, target: Any) -> None:
        if isinstance(source, onnx.TensorProto) and is_large(source):
            target.MergeFrom(onnx.TensorProto(name=source.name, data_type=source.data_type, dims=source.dims))
            target.data_location = onnx.TensorProto.EXTERNAL
            location = f"#{len(large)}"
            target.external_data.add(key="location", value=location)
            large[location] = source
        elif isinstance(source, onnx.NodeProto) and not any(map(is_large, _tensors([source]))):
            target.CopyFrom(source)
        elif isinstance(source, onnx.ModelProto | onnx.GraphProto | onnx.NodeProto | onnx.AttributeProto):
            target.SetInParent()
            for field, value in source.ListFields():
                if isinstance(value, bytes) and field.type == field.TYPE_STRING:  # a doc string that is not UTF-8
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


def is_large(tensor: onnx.TensorProto) -> bool:
    return bool(math.prod(tensor.dims) > _LARGE)


def model_blocks(
    model: onnx.ModelProto, load: Callable[[onnx.TensorProto], bytes] | None = None
) -> Iterator[tuple[str, bytes]]:
    """A model as a container's blocks: its outline, and each large tensor's raw data, or else the whole tensor.

    `load` reads a large tensor's external data.
    """
    light, large = outline(model)
    for tensor in tensors_in(light):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = tensor.external_data[0]
            whole = large[place.value]
            if load is not None and whole.data_location == onnx.TensorProto.EXTERNAL:
                place.key = "raw_data"
                yield place.value, load(whole)
            elif whole.HasField("raw_data"):
                place.key = "raw_data"
                yield place.value, whole.raw_data
            else:
                yield place.value, whole.SerializeToString()
    yield "model", light.SerializeToString()


def model_from(container: Container, *, leaves_weights: bool = False) -> onnx.ModelProto:
    """The inverse of `model_blocks`. If it `leaves_weights`, `stored_block` gives those of the main graph."""
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(container.read("model").tobytes())
        left = [x for x in model.graph.initializer if stored_block(x)] if leaves_weights else []
        places = set(map(stored_block, left))
        for tensor in tensors_in(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL and stored_block(tensor) not in places:
                fill(tensor, container)
    except DecodeError:
        raise container.damaged() from None
    return model


def stored_block(tensor: onnx.TensorProto) -> str | None:
    """The name of the block that holds the raw data of a tensor in a container's outline."""
    is_left = tensor.data_location == onnx.TensorProto.EXTERNAL
    return next((x.value for x in tensor.external_data if x.key == "raw_data" and is_left), None)


def fill(tensor: onnx.TensorProto, container: Container) -> None:
    place = tensor.external_data.pop() if tensor.external_data else onnx.StringStringEntryProto()
    tensor.ClearField("data_location")
    if place.key == "raw_data":
        tensor.raw_data = container.read(place.value).tobytes()
    else:
        tensor.ParseFromString(container.read(place.value).tobytes())
