"""Ways to write a model that ONNX's checker refuses, although onnxruntime takes them and their meaning is clear."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import onnx

from onnxcl.errors import ModelError
from onnxcl.importer.protos import graphs_in, nodes_in
from onnxcl.operators.registry import array_of


def canonicalize(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, or a copy in which the default domain has no name and no initializer is given twice."""
    if not any(_named_defaults(model)) and not any(_repeats(graph) for graph, _ in graphs_in(model)):
        return model
    copy = deepcopy(model)
    for item in _named_defaults(copy):
        item.domain = ""
    for graph, _ in graphs_in(copy):
        for place in reversed(_repeats(graph)):
            name = graph.initializer.pop(place).name
            declared = [n for n, value in enumerate(graph.input) if value.name == name]
            if len(declared) > 1:  # before IR version 4, each initializer is an input too
                del graph.input[declared[-1]]
    return copy


def _named_defaults(model: onnx.ModelProto) -> Iterator[Any]:
    imports = [entry for owner in (model, *model.functions) for entry in owner.opset_import]
    return (item for item in (*imports, *model.functions, *nodes_in(model)) if item.domain == "ai.onnx")


def _repeats(graph: onnx.GraphProto | onnx.FunctionProto) -> list[int]:
    """The places of the initializers that equal an earlier one of their name."""
    first: dict[str, onnx.TensorProto] = {}
    places = []
    for place, tensor in enumerate(getattr(graph, "initializer", ())):
        if tensor.name in first and _are_equal(tensor, first[tensor.name]):
            places.append(place)
        first.setdefault(tensor.name, tensor)
    return places


def _are_equal(one: onnx.TensorProto, other: onnx.TensorProto) -> bool:
    """Whether two tensors have the same elements, whichever fields hold them."""
    try:
        return bool(onnx.numpy_helper.from_array(array_of(one)) == onnx.numpy_helper.from_array(array_of(other)))
    except ModelError:
        return False
