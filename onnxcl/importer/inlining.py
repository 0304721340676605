"""Inlining a model's local functions."""

from collections.abc import Iterable

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from onnxcl.errors import ModelError
from onnxcl.importer.protos import graphs_of, nodes_in, outline, tensors_in
from onnxcl.importer.validation import MOST_NESTING

_Key = tuple[str, str, str]  # a function's domain, name and overload
MOST_INLINED = 2**18  # nodes that come from functions, since each level of calls can double them
_NODE_BYTES = 2**11  # a larger node counts as several
_LATER = "\0"  # a prefix that hides a nested call from ONNX's inliner until the next round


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
    """ONNX's inliner ignores the defaults of attributes. So each level of calls is given them, and then inlined."""
    library = onnx.ModelProto(functions=model.functions)
    functions = _functions(library)
    for node in nodes_in(library):
        if _callee(node) in functions:
            node.op_type = _LATER + node.op_type
    for _ in range(MOST_NESTING):
        del model.functions[:]
        calls = [node for node in nodes_in(model) if _callee(node) in functions]
        if not calls:
            break
        for node in calls:
            given = {item.name for item in node.attribute}
            node.attribute.extend(item for item in functions[_callee(node)].attribute_proto if item.name not in given)
        model.functions.extend(library.functions)
        model = _inline(model)
        for node in nodes_in(model):
            node.op_type = node.op_type.removeprefix(_LATER)
    return model


def _functions(model: onnx.ModelProto) -> dict[_Key, onnx.FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _check_size(model: onnx.ModelProto) -> None:
    """Refuse functions that are recursive, nest too deeply or expand to too many nodes."""
    functions = _functions(model)
    sizes: dict[_Key, int] = {}

    def size(nodes: Iterable[onnx.NodeProto], path: tuple[_Key, ...], depth: int) -> int:
        if depth > 2 * MOST_NESTING or len(path) > MOST_NESTING:
            raise ModelError(f"The model nests functions more than {MOST_NESTING} deep. Export it with fewer levels.")
        total = 0
        for node in nodes:
            inner = sum(size(graph.node, path, depth + 1) for graph in graphs_of(node.attribute))
            key = _callee(node)
            if key not in functions:
                total += inner
                if path:  # inside a function
                    total += 1 + node.ByteSize() // _NODE_BYTES
                elif depth > 0:  # inside a subgraph, which a function may copy
                    total += 1
                continue
            if key in path:
                raise ModelError(f"The model is invalid: its function {node.op_type!r} calls itself.")
            if key not in sizes:
                function, inside = functions[key], (*path, key)
                body = size(function.node, inside, depth + 1)
                defaults = sum(size(graph.node, inside, depth + 1) for graph in graphs_of(function.attribute_proto))
                sizes[key] = min((1 + body) * (1 + defaults), MOST_INLINED + 1)
            total += sizes[key] * (1 + inner)  # each of its nodes may get a copy of the subgraphs that it is given
        return total

    if size(model.graph.node, (), 0) > MOST_INLINED:
        raise ModelError(f"The model's functions expand to more than {MOST_INLINED:,} nodes. Export it without them.")
