"""TensorFlow's operations take more types than ONNX's. A node that lacks its type computes in a wider one."""

from collections.abc import Callable, Collection, Mapping, Sequence

import onnx
from onnx import TensorProto, helper
from onnx.defs import OpSchema

# For a schema and one of its type parameters, the types that it may have, such as "tensor(float)".
Allowed = Callable[[OpSchema, str], Collection[str]]
Substitutes = Mapping[int, Sequence[int]]

# Each holds every value of its key, and integers wrap on the way back just as they would have in their own type.
WIDER: Substitutes = {
    TensorProto.BOOL: (TensorProto.UINT8, TensorProto.INT32),
    TensorProto.INT8: (TensorProto.INT32, TensorProto.INT64),
    TensorProto.INT16: (TensorProto.INT32, TensorProto.INT64),
    TensorProto.UINT8: (TensorProto.INT32, TensorProto.INT64),
    TensorProto.UINT16: (TensorProto.INT32, TensorProto.INT64),
    TensorProto.INT32: (TensorProto.INT64,),
    TensorProto.UINT32: (TensorProto.INT64,),
    TensorProto.FLOAT16: (TensorProto.FLOAT,),
    TensorProto.BFLOAT16: (TensorProto.FLOAT,),
}


def allowed_by_onnx(schema: OpSchema, parameter: str) -> Collection[str]:
    return next((x.allowed_type_strs for x in schema.type_constraints if x.type_param_str == parameter), [parameter])


def widen(
    model: onnx.ModelProto, allowed: Allowed = allowed_by_onnx, substitutes: Substitutes = WIDER
) -> dict[str, int]:
    """Returns the names of the nodes that no substitute serves, with the type that each lacks."""
    unserved: dict[str, int] = {}
    opset = next(entry.version for entry in model.opset_import if not entry.domain)

    def substitute(node: onnx.NodeProto, schema: OpSchema, parameter: str, code: int) -> int:
        for candidate in (code, *substitutes.get(code, ())):
            if _type_name(candidate) in allowed(schema, parameter):
                return candidate
        if code != TensorProto.UNDEFINED:
            unserved[node.name] = code
        return code

    def widen_graph(graph: onnx.GraphProto, typed: onnx.GraphProto, outer: Mapping[str, int]) -> None:
        types = {**outer, **_types(typed)}
        nodes = []
        for node, typed_node in zip(graph.node, typed.node, strict=True):
            for attribute, typed_attribute in zip(node.attribute, typed_node.attribute, strict=True):
                if attribute.HasField("g"):
                    widen_graph(attribute.g, typed_attribute.g, types)
            if node.domain or not onnx.defs.has(node.op_type, opset):
                nodes.append(node)
            else:
                nodes += _between_casts(node, onnx.defs.get_schema(node.op_type, opset), types, substitute)
        if len(nodes) > len(graph.node):
            del graph.node[:]
            graph.node.extend(nodes)

    widen_graph(model.graph, onnx.shape_inference.infer_shapes(model).graph, {})
    return unserved


def _between_casts(
    node: onnx.NodeProto, schema: OpSchema, types: Mapping[str, int], substitute: Callable[..., int]
) -> list[onnx.NodeProto]:
    before, after, widened = [], [], {}
    for index, name in enumerate(node.input):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)] if schema.inputs else None
        code = types.get(name, TensorProto.UNDEFINED)
        if formal and formal.is_homogeneous and (wide := substitute(node, schema, formal.type_str, code)) != code:
            widened[formal.type_str] = code
            node.input[index] = f"{node.output[0]}/wide_input_{index}_{wide}"
            before.append(helper.make_node("Cast", [name], [node.input[index]], node.input[index], to=wide))
    for index, name in enumerate(node.output):
        parameter = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        if name and parameter in widened and any(x.type_param_str == parameter for x in schema.type_constraints):
            node.output[index] = f"{name}/wide_{widened[parameter]}"
            after.append(
                helper.make_node("Cast", [node.output[index]], [name], node.output[index], to=widened[parameter])
            )
    return [*before, node, *after]


def _types(graph: onnx.GraphProto) -> dict[str, int]:
    values = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    return values | {tensor.name: tensor.data_type for tensor in graph.initializer}


def _type_name(code: int) -> str:
    return f"tensor({TensorProto.DataType.Name(code).lower()})"
