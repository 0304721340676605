"""Putting a model's own functions in line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from onnxcl.errors import ModelError
from onnxcl.importer.protos import graphs_in, graphs_of, outline, tensors_in
from onnxcl.importer.validation import MOST_NESTING

MOST_INLINED = 2**18  # nodes that come from functions, since each level of calls can double them
_NODE_BYTES = 2**11  # a larger node counts as several
_LATER = "\0"  # before the operator of a call that waits for the next round


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    _check_size(model)
    light, large = outline(model)
    has_defaults = any(function.attribute_proto for function in model.functions)
    result = _inline_by_levels(light) if has_defaults else _inline(light)
    for tensor in tensors_in(result):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            name = tensor.name
            tensor.CopyFrom(large[tensor.external_data[0].value])
            tensor.name = name
    return result


def _inline(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError, ValueError, DecodeError) as error:
        raise ModelError(f"The model's functions are invalid: {str(error)[:300]!r}. Export it again.") from None


def _inline_by_levels(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner ignores the defaults of attributes. So each level of calls is given them, and then put in line."""
    library = onnx.ModelProto(functions=model.functions)
    functions = {(f.domain, f.name, f.overload): f for f in library.functions}
    for node in _nodes(library):
        node.op_type = _LATER * ((node.domain, node.op_type, node.overload) in functions) + node.op_type
    for _ in range(MOST_NESTING):
        del model.functions[:]
        calls = [
            (node, f) for node in _nodes(model) if (f := functions.get((node.domain, node.op_type, node.overload)))
        ]
        if not calls:
            break
        for node, function in calls:
            given = {item.name for item in node.attribute}
            node.attribute.extend(item for item in function.attribute_proto if item.name not in given)
        model.functions.extend(library.functions)
        for node in _nodes(model := _inline(model)):
            node.op_type = node.op_type.removeprefix(_LATER)
    return model


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for graph, _ in graphs_in(model) for node in graph.node)


def _check_size(model: onnx.ModelProto) -> None:
    """That putting the functions in line will end, and soon."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Iterable[onnx.NodeProto], path: tuple[Any, ...], depth: int) -> int:
        if depth > 2 * MOST_NESTING or len(path) > MOST_NESTING:
            raise ModelError(f"The model nests functions more than {MOST_NESTING} deep. Export it with fewer levels.")
        total = 0
        for node in nodes:
            inner = sum(size(graph.node, path, depth + 1) for graph in graphs_of(node.attribute))
            if (key := (node.domain, node.op_type, node.overload)) not in functions:
                total += inner + (1 + node.ByteSize() // _NODE_BYTES if path else bool(depth))
                continue
            if key in path:
                raise ModelError(f"The model is invalid: its function {node.op_type!r} calls itself.")
            if key not in sizes:
                defaults = graphs_of(functions[key].attribute_proto)
                body, *given = (size(x.node, (*path, key), depth + 1) for x in (functions[key], *defaults))
                sizes[key] = min((1 + body) * (1 + sum(given)), MOST_INLINED + 1)
            total += sizes[key] * (1 + inner)  # each of its nodes may get a copy of the subgraphs that it is given
        return total

    if size(model.graph.node, (), 0) > MOST_INLINED:
        raise ModelError(f"The model's functions expand to more than {MOST_INLINED:,} nodes. Export it without them.")
