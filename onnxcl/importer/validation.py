"""What a model must satisfy before anything is done with it, so that a lowering can trust its arguments."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import element
from onnxcl.graph.tensor import Tensor
from onnxcl.importer.operator_sets import is_driven
from onnxcl.importer.protos import graphs_in
from onnxcl.operators.registry import find

MOST_NESTING = 30  # subgraphs in subgraphs, or functions in functions. Protobuf reads little more than that
# Runtimes read other values than 0 and 1 in different ways.
_FLAGS = frozenset(
    {"align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box", "count_include_pad", "exclude_outside"}
    | {"exclusive", "fmod", "input_forget", "interleaved", "inverse", "is_causal", "keepdims", "largest", "layout"}
    | {"noop_with_empty_axes", "onesided", "periodic", "reverse", "select_last_index", "sorted", "storage_order"}
    | {"training_mode", "upper"}
)


class _Form(NamedTuple):
    """What an operator's schema asks of a node. The last input's entries hold for any that follow it."""

    schema: onnx.defs.OpSchema
    is_current: bool  # whether the opset has it. Exporters write later and deprecated operators, which onnxruntime runs
    attributes: dict[str, int]
    is_optional: list[bool]
    kinds: list[frozenset[str]]


def check_structure(model: onnx.ModelProto) -> None:
    """Check names and the depth of nesting. This comes before any code that recurses into subgraphs."""
    _check_names(entry.domain for owner in (model, *model.functions) for entry in owner.opset_import)
    for function in model.functions:
        _check_names([function.name, function.domain, *function.input, *function.output])
    for graph, depth in graphs_in(model):
        if depth > MOST_NESTING:
            raise ModelError(f"The model nests subgraphs more than {MOST_NESTING} deep. Export it with fewer levels.")
        for node in graph.node:
            _check_names([node.op_type, node.domain, *node.input, *node.output, *(x.name for x in node.attribute)])
        if isinstance(graph, onnx.GraphProto):
            ports = [*graph.input, *graph.output]
            _check_names(item.name for item in (*ports, *graph.initializer))
            _check_names(dim.dim_param for port in ports for dim in port.type.tensor_type.shape.dim)
            for items in (graph.input, graph.initializer):
                if twice := _repeated(item.name for item in items):
                    raise ModelError(f"The model is invalid: {twice[0]!r} is defined twice.")


def node_fault(node: onnx.NodeProto, opsets: Mapping[str, int], context: Any) -> str | None:
    """How a node breaks its operator's schema, if it does."""
    if not node.output:
        return "it has no output"
    if (form := _form_of(node, opsets)) is None:
        return None
    has_subgraphs = any(item.HasField("g") or item.graphs for item in node.attribute)
    if form.is_current and not has_subgraphs:  # a subgraph cannot be checked alone
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            return str(error).splitlines()[0]
        except UnicodeDecodeError as error:  # the message quotes a name that is no UTF-8
            return error.object.decode(errors="replace").splitlines()[0]
    elif not (find(node, opsets) or is_driven(node)):
        return None  # onnxruntime has schemas of its own
    return next(_faults(node, form), None)


def check_types(node: onnx.NodeProto, opsets: Mapping[str, int], inputs: Sequence[Tensor | None]) -> None:
    """Check that each input is a float, an integer or a boolean as the schema asks. Any width has kernels."""
    if (form := _form_of(node, opsets)) is not None:
        for place, x in enumerate(inputs):
            formal = min(place, len(form.kinds) - 1)
            if x is not None and element(x.dtype).kind not in form.kinds[formal]:
                raise ModelError(f"its input {form.schema.inputs[formal].name} cannot have the type {x.dtype}")


def _faults(node: onnx.NodeProto, form: _Form) -> Iterator[str]:
    schema = form.schema
    if not schema.min_input <= len(node.input) <= schema.max_input:
        yield f"it cannot have {len(node.input)} input(s)."
    for place, name in enumerate(node.input):
        if not name and not form.is_optional[min(place, len(form.is_optional) - 1)]:
            yield f"its input {place} is left out, but is not optional."
    if twice := _repeated(item.name for item in node.attribute):
        yield f"it has the attribute {twice[0]!r} twice."
    for item in node.attribute:
        wanted = form.attributes.get(item.name)
        if wanted is None:
            if not item.name.startswith("__"):
                yield f"it cannot have an attribute {item.name!r}."
        elif item.type != wanted or item.HasField("g") != (wanted == item.GRAPH):
            yield f"its attribute {item.name!r} must have the type {item.AttributeType.Name(wanted)}."
        elif item.ref_attr_name:
            yield f"its attribute {item.name!r} refers to one of a function, but it is in none."
        elif item.name in _FLAGS and item.i not in (0, 1):
            yield f"its attribute {item.name!r} must be 0 or 1, not {item.i}."


def _form_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> _Form | None:
    return _form(node.op_type, node.domain, opsets.get(node.domain, 0))


@lru_cache(1024)
def _form(op_type: str, domain: str, opset: int) -> _Form | None:
    if not onnx.defs.has(op_type, domain):
        return None
    latest, is_known = onnx.defs.get_schema(op_type, domain), onnx.defs.has(op_type, opset, domain)
    schema = onnx.defs.get_schema(op_type, opset, domain) if is_known else latest
    later = {formal.name: formal.types for formal in latest.inputs}
    return _Form(
        schema,
        is_current=is_known and not schema.deprecated,
        attributes={name: int(cast(int, item.type)) for name, item in schema.attributes.items()},
        is_optional=[formal.option == schema.FormalParameterOption.Optional for formal in schema.inputs],
        kinds=[_kinds({*formal.types, *later.get(formal.name, ())}) for formal in schema.inputs],
    )


def _kinds(types: Iterable[str]) -> frozenset[str]:
    words = {"float": ["float"], "double": ["float"], "int": ["signed", "unsigned"], "bool": ["bool"]}
    return frozenset(kind for name in types for word, kinds in words.items() if word in name for kind in kinds)


def _check_names(names: Iterable[str | bytes]) -> None:
    for name in names:
        # Protobuf hands over bytes for what is no UTF-8. Names of our own begin with a NUL.
        if isinstance(name, bytes) or "\0" in name:
            raise ModelError(f"The model is damaged: the name {name[:80]!r} is not text. Fetch or export it again.")


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
